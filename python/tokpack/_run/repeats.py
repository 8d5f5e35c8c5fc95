"""How often a run goes through each source, going by token totals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError
from .source import Source
from .stage import Phase, unknown_source

# A message names no more sources than this.
MAX_NAMED = 5
# In passes, times the root of the number of documents. It is ten times the spread of a mean over that many.
CHANCE_MARGIN = 10


def limits_by_source(max_repeats: Any, sources: Mapping[str, Source]) -> dict[str, float]:
    """Returns `max_repeats` for each source that has one."""
    limits = dict(max_repeats) if isinstance(max_repeats, Mapping) else dict.fromkeys(sources, max_repeats)
    for name, limit in limits.items():
        if name not in sources:
            raise ArgumentError(f"in max_repeats, {unknown_source(name, sources)}")
        if limit is not None:
            check_limit(limit)
    return {name: limit for name, limit in limits.items() if limit not in (None, math.inf)}


def check_limit(limit: Any) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int | float):
        raise ArgumentTypeError(f"max_repeats must be a number of passes, or a dict of them by source, not {limit!r}")
    if not limit > 0:
        raise ArgumentError(f"max_repeats must be above 0, not {limit!r}. With 1, no token comes twice")


def expected_passes(sources: Mapping[str, Source], batches: Iterable[tuple[Phase, int]]) -> dict[str, Fraction]:
    """Returns the passes that so many batches of each phase take if their rows have no padding. Padding lowers them."""
    passes = dict.fromkeys(sources, Fraction(0))
    for phase, count in batches:
        tokens = count * phase.batch_size * phase.seq_len
        all_weights = sum(phase.weights.values())
        for name, weight in phase.weights.items():
            passes[name] += Fraction(tokens * weight, all_weights * sources[name].usable(phase.seq_len).tokens)
    return passes


def most_passes(sources: Mapping[str, Source], batches: Sequence[tuple[Phase, int]]) -> dict[str, Fraction]:
    """Returns the expected passes, with a margin for what token totals do not tell."""
    passes = expected_passes(sources, batches)
    usable_sizes = defaultdict(set)
    for phase, _ in batches:
        for name in phase.weights:
            usable = sources[name].usable(phase.seq_len).tokens
            usable_sizes[name].add(usable)
            # A source may end a stage a row ahead of its share.
            passes[name] += Fraction(phase.seq_len, usable) if len(phase.weights) > 1 else 0
    for name, sizes in usable_sizes.items():
        # Where the lengths drop different documents, chance decides which of them meet which length.
        passes[name] += Fraction(CHANCE_MARGIN, math.isqrt(len(sources[name].store))) if len(sizes) > 1 else 0
    return passes


def excess(
    passes: Mapping[str, Fraction], limits: Mapping[str, float], sources: Mapping[str, Source], verb: str = "would"
) -> str | None:
    """Describes the sources that would be gone through too often, if there are any."""
    found = []
    for name, limit in limits.items():
        if (beyond := passes[name] - Fraction(str(limit))) > 0:
            tokens = sources[name].tokens
            found.append(
                f"{name!r} {verb} be gone through {math.ceil(passes[name] * 100) / 100:,.2f} times, and max_repeats "
                f"is {limit:g}: it has {tokens:,} tokens, and lacks {math.ceil(beyond * tokens):,} over all passes"
            )
    return listed(found) if found else None


def listed(findings: list[str]) -> str:
    """Joins what was found about several sources."""
    more = len(findings) - MAX_NAMED
    return "; ".join(findings[:MAX_NAMED]) + (f"; and likewise {more:,} more" if more > 0 else "")

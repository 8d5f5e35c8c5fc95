"""The stages of a run, and the phases that its order is made of."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from .._util.arguments import integer
from .._util.counts import row_length, token_count
from .._util.keywords import checked_kwargs
from .._util.text import suggestion
from .._util.weights import integer_weights
from ..errors import ArgumentError, ArgumentTypeError
from ..options import TokenCount

# It keeps a run's rows and tokens within 64 bits.
MAX_TOKENS = 10**17


class Stage:
    """A stretch of a `Run` with one length, batch size and mix. An argument that is left out repeats the stage before.

    >>> tokpack.Stage("10B", seq_len=4096, global_batch_size=256).steps
    9537

    Args:
        tokens: Its budget, padding included, such as `1e9` or `"900B"`. It is rounded up to whole steps.
        seq_len: The length of every row.
        global_batch_size: The rows of one step, on all ranks together.
        weights: Each source's share of the real tokens. A source that is left out gets none. In the first stage they
            are by default the sources' sizes.
    """

    @checked_kwargs()
    def __init__(
        self,
        tokens: TokenCount,
        *,
        seq_len: int | None = None,
        global_batch_size: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.tokens = token_count("tokens", tokens, 1, MAX_TOKENS)
        self.seq_len = None if seq_len is None else row_length(seq_len)
        self.global_batch_size = (
            None if global_batch_size is None else integer("global_batch_size", global_batch_size, 1, 2**31)
        )
        self.weights = None if weights is None else _checked_weights(weights)

    @property
    def steps(self) -> int:
        """The steps that its tokens take. Raises `ValueError` if that depends on the stage before."""
        if self.seq_len is None or self.global_batch_size is None:
            raise ArgumentError("this stage takes its size from the one before. Ask the same stage in run.stages")
        return -(-self.tokens // (self.seq_len * self.global_batch_size))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stage) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Stage({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value is not None)})"


def _checked_weights(weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping) or not all(map(_is_number, weights.values())):
        raise ArgumentTypeError(f"weights must be a dict of numbers by the sources' names, not {weights!r}")
    integer_weights(weights)
    return dict(weights)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def unknown_source(name: Any, names: Collection[str]) -> str:
    return f"there is no source {name!r} in this run{suggestion(str(name), names)}"


class Phase(NamedTuple):
    """A stage with nothing left out, or several in a row that give the same rows as one would."""

    stage: int
    """The number of its first stage."""
    first_step: int
    steps: int
    seq_len: int
    batch_size: int
    weights: dict[str, int]
    """Those that are not 0, as the smallest integers in their proportions."""

    @property
    def end_step(self) -> int:
        return self.first_step + self.steps


def phases_of_stages(stages: Iterable[Stage], sizes: Mapping[str, int]) -> tuple[list[Stage], list[Phase]]:
    """Returns the stages with nothing left out, and a phase for each. `sizes` are the sources' tokens."""
    given = list(stages) if isinstance(stages, Iterable) else []
    if not given or not all(isinstance(stage, Stage) for stage in given):
        raise ArgumentTypeError("stages must be a list of at least one tokpack.Stage")
    seq_len = batch_size = None
    weights: Mapping[str, float] = sizes
    completed: list[Stage] = []
    phases: list[Phase] = []
    for number, own in enumerate(given):
        seq_len = own.seq_len or seq_len
        batch_size = own.global_batch_size or batch_size
        weights = own.weights or weights
        if seq_len is None or batch_size is None:
            raise ArgumentError("the first stage needs seq_len and global_batch_size")
        for name, weight in weights.items():
            if name not in sizes:
                raise ArgumentError(f"in the weights of stage {number}, {unknown_source(name, sizes)}")
            if weight and not sizes[name]:
                raise ArgumentError(f"stage {number} draws on {name!r}, which has no tokens")
        stage = Stage(own.tokens, seq_len=seq_len, global_batch_size=batch_size, weights=weights)
        shares = {name: share for name, share in sorted(integer_weights(weights).items()) if share}
        phases.append(Phase(number, phases[-1].end_step if phases else 0, stage.steps, seq_len, batch_size, shares))
        completed.append(stage)
    return completed, phases


def joined_phases(phases: Iterable[Phase]) -> list[Phase]:
    """Joins neighbours of one form that draw on a single source. Their border would change no row."""
    joined: list[Phase] = []
    for phase in phases:
        if joined and len(phase.weights) == 1 and _form(joined[-1]) == _form(phase):
            joined[-1] = joined[-1]._replace(steps=joined[-1].steps + phase.steps)
        else:
            joined.append(phase)
    return joined


def _form(phase: Phase) -> tuple[Any, ...]:
    return phase.seq_len, phase.batch_size, phase.weights

"""A whole run, planned in tokens."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._store.joining import check_blendable
from .._store.store import TokenStore
from .._util.arguments import integer, random_seed
from .._util.definitions import resolve_options
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError, PlanError, TokenLossWarning
from ..options import RunOptions, StrPath
from . import repeats, run_file
from .forecast import Forecast
from .source import Source, overflow_by_source
from .stage import Stage, joined_phases, phases_of_stages

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A forecast of this many takes about a second.
QUICK_FORECAST_DOCUMENTS = 5_000_000


class Run:
    """Plans a training run in stages. Give it to a `Loader`.

    Each stage's shares are exact to within one row. No token of a source comes again until all of that source has been
    used, across stages and lengths, and each pass is packed afresh.

    >>> web = tokpack.TokenStore.from_tokens([[5, 6, 7, 8]] * 100)
    >>> stages = [tokpack.Stage(64, seq_len=8, global_batch_size=4), tokpack.Stage(64, seq_len=16)]
    >>> run = tokpack.Run({"web": web}, stages)
    >>> [batch["input_ids"].shape for batch in tokpack.Loader(run)]
    [(4, 8), (4, 8), (4, 16)]

    Args:
        sources: Stores, views or paths, by name.
        stages: In their order. They are numbered from 0.
        seed: Decides the order of the documents in each pass, and which of them meet in a row.
        max_repeats: The most passes over any source, or a dict of that by source. With 1, no token comes twice.

    Attributes:
        sources: The stores, by name.
        stages: The stages, with what they left out filled in.
        steps: The steps of all stages.

    Raises:
        PlanError: It would exceed `max_repeats`, or a source cannot be packed as a stage asks.
        MismatchError: The sources differ in their tokenizer.

    Warns:
        TokenLossWarning: Some tokens of a source are in no row at a stage's length.
    """

    @checked_kwargs(RunOptions)
    def __init__(
        self,
        sources: Mapping[str, TokenStore | StrPath],
        stages: Iterable[Stage],
        *,
        seed: int = 0,
        max_repeats: float | Mapping[str, float | None] | None = None,
        **options: "Unpack[RunOptions]",
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise ArgumentTypeError('sources must be a dict of stores, views or paths by name, as in {"web": store}')
        self.seed = random_seed(seed)
        self._options = resolve_options(RunOptions, options)
        overflows = overflow_by_source(self._options["overflow"], sources)
        self._sources = {
            name: Source(name, sources[name], {**options, "overflow": overflows[name]}) for name in sorted(sources)
        }
        self.sources = {name: self._sources[name].store for name in sources}
        check_blendable(self.sources)

        sizes = {name: self._sources[name].tokens for name in sources}
        if not any(sizes.values()):
            raise ArgumentError("the sources have no tokens")
        self.stages, self._stage_phases = phases_of_stages(stages, sizes)
        self._phases = joined_phases(self._stage_phases)
        self.steps = self._phases[-1].end_step
        for name, source in self._sources.items():
            source.decide_overflow({phase.seq_len for phase in self._phases if name in phase.weights})

        self._limits = repeats.limits_by_source(max_repeats, self._sources)
        self._passes = repeats.expected_passes(self._sources, [(phase, phase.steps) for phase in self._phases])
        self._forecast: Forecast | None = None
        # The core has checks of its own, which should not wait for the first batch.
        self._schedule  # noqa: B018
        if excess := self._excess():
            cure = "Lower its weight, shorten the run, add data or raise max_repeats"
            raise PlanError(f"{excess}. {cure}", reason="too_many_repeats")
        self._warn_of_loss()

    @classmethod
    def load(cls, path: StrPath) -> "Run":
        """Reads a run from a YAML file that has the names of `Run` and `Stage`. Paths start from the file's folder.

        Raises `InputError`, with the line, for a fault in the file.
        """
        return cls(**run_file.read(path))

    def _excess(self) -> str | None:
        """Describes the sources that the run takes past `max_repeats`, if there are any."""
        if not self._limits:
            return None
        if by_totals := repeats.excess(self._passes, self._limits, self._sources):
            return by_totals
        most = repeats.most_passes(self._sources, [(phase, phase.steps) for phase in self._phases])
        at_most = repeats.excess(most, self._limits, self._sources, "may")
        documents = sum(passes * len(self.sources[name]) for name, passes in self._passes.items())
        if at_most is None or documents > QUICK_FORECAST_DOCUMENTS:
            return at_most
        return repeats.excess(self.forecast(progress=False)._exact_passes(), self._limits, self._sources)

    def _warn_of_loss(self) -> None:
        uses = dict.fromkeys((name, phase.seq_len) for phase in self._phases for name in phase.weights)
        losses = [
            f"{dropped:,} of the {self._sources[name].tokens:,} tokens of {name!r} in rows of {seq_len:,}"
            for name, seq_len in uses
            if (dropped := self._sources[name].usable(seq_len).dropped)
        ]
        if losses:
            what = "each pass drops tokens that do not fit, or that are in pieces with nothing to learn"
            warn(f"{what}: {repeats.listed(losses)}", TokenLossWarning)

    @functools.cached_property
    def _schedule(self) -> _native.Schedule:
        """The order with no skips. Whatever walks it leaves positions there, from which others start."""
        ends = itertools.accumulate(phase.steps * phase.batch_size for phase in self._phases)
        phases = [
            {"end": end, "seq_len": phase.seq_len, "weights": [phase.weights.get(name, 0) for name in self._sources]}
            for phase, end in zip(self._phases, ends, strict=True)
        ]
        documents = [source.store._native for source in self._sources.values()]
        settings = [source.settings(self._phases[0].seq_len) for source in self._sources.values()]
        return _native.Schedule(documents, settings, phases, self.seed)

    @checked_kwargs()
    def forecast(self, *, progress: bool | None = None) -> Forecast:
        """Returns exactly what each stage will take of each source. It packs the whole run, and reads no tokens.

        `progress` is shown on standard error, by default only in a terminal.
        """
        if self._forecast is None:
            self._forecast = Forecast(self._schedule, self._stage_phases, self._sources, progress)
        return self._forecast

    def stage_at(self, step: int) -> int:
        """Returns the number of the stage that has this step. Raises `IndexError` if there is none."""
        if integer("step", step) >= self.steps:
            raise ArgumentIndexError(f"there is no step {step} among {self.steps}")
        return bisect.bisect([phase.end_step for phase in self._stage_phases], step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_schedule"}

    def __repr__(self) -> str:
        return f"<Run of {self.steps:,} steps in {len(self.stages):,} stages, from {len(self.sources):,} sources>"

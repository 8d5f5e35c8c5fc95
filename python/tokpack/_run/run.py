"""A whole run, planned in tokens."""

import bisect
import copy
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._pack.by_source import overflow_by_source
from .._pack.identity import shared_within_records
from .._state.envelope import RUN
from .._store.joining import check_blendable
from .._store.store import TokenStore
from .._util.arguments import integer, random_seed
from .._util.definitions import resolve_options
from .._util.keywords import checked_kwargs
from .._util.notices import warn
from .._util.text import counted, listed
from ..errors import ArgumentError, ArgumentIndexError, ArgumentTypeError, PlanError, TokenLossWarning
from ..options import Overflow, RunOptions, StrPath
from . import repeats, run_file
from . import state as run_state
from .forecast import Forecast
from .phases import phases_of
from .schedule import schedule_of
from .source import Source
from .stage import Form, Stage, checked_stages, forms_of, joined_phases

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
        max_repeats: The most passes over any document, or a dict of that by source. With 1, no token comes twice.
            The copies of a document count as one, within a view and among the sources.

    Attributes:
        sources: The stores, by name.
        stages: The stages, with what they left out filled in.
        steps: The steps of all stages.

    Raises:
        PlanError: It would exceed `max_repeats`, or a source cannot be packed as a stage asks.
        MismatchError: The sources differ in their tokenizer.
        ValueError: No stage names one of the sources.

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
        self._plan(_checked_sources(sources), checked_stages(stages), seed, max_repeats, options)
        self._refuse_unused(sources)
        self._check()

    def _plan(
        self,
        sources: Mapping[str, TokenStore | StrPath],
        stages: list[Stage],
        seed: int,
        max_repeats: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.seed = random_seed(seed)
        self._given = {"max_repeats": max_repeats, "options": dict(options), "stages": stages}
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
        self._forms = forms_of(stages, sizes, {name: source.distinct_tokens for name, source in self._sources.items()})
        for name, source in self._sources.items():
            if seq_lens := [form.seq_len for form in self._forms if form.mix.get(name)]:
                source.decide_overflow(set(seq_lens))
                source.deal_laps(seq_lens[0], self.seed)

        self._limits = repeats.limits_by_source(max_repeats, self._sources)
        self.stages, self._stage_phases = phases_of(stages, self._forms, self._sources, self._limits, self.seed)
        self._phases = joined_phases(self._stage_phases)
        self.steps = self._phases[-1].end_step
        self._passes = repeats.expected_passes(self._sources, [(phase, phase.steps) for phase in self._phases])
        self._documents = float(sum(passes * len(self.sources[name]) for name, passes in self._passes.items()))
        self._spreads_from: int | None = 0
        """The row from which it has wide windows and laps. A run that began without them never gets them by itself."""
        self._is_a_branch = False
        self._forecast: Forecast | None = None

    def _refuse_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if not any(name in form.mix for form in self._forms):
                raise ArgumentError(
                    f"no stage draws on the source {name!r}. Give it a weight in some stage, or remove it. "
                    "To keep it unused, give it the weight 0"
                )

    def _check(self) -> None:
        # The core has checks of its own, which should not wait for the first batch.
        self._schedule  # noqa: B018
        if excess := self._excess():
            cure = "Lower its weight, shorten the run, add data or raise max_repeats"
            if self._is_a_branch:
                cure += ". To take documents out of a run that has begun, keep its source and call loader.exclude"
            raise PlanError(f"{excess}. {cure}", reason="too_many_repeats")
        self._warn_of_loss()

    @checked_kwargs()
    def branch(
        self,
        state: Mapping[str, Any],
        stages: Iterable[Stage],
        *,
        sources: Mapping[str, TokenStore | StrPath] | None = None,
        max_repeats: float | Mapping[str, float | None] | None = None,
        overflow: Mapping[str, Overflow] | None = None,
    ) -> "Run":
        """Returns a run that has this one's past up to a loader's state, and then those stages. Load the state into it.

        Args:
            stages: What they leave out repeats the stage that the state is in.
            sources: Further ones, by name.
            max_repeats: In place of this run's. Repeats are counted from the start.
            overflow: For the further sources, by name.

        Raises:
            MismatchError: The state is not from this run.
        """
        fields = RUN.decode(state)
        if (twin := self._sharing_as_in(fields)) is not self:
            return twin.branch(state, stages, sources=sources, overflow=overflow, max_repeats=max_repeats)
        past = self._stages_until(sum(stage["steps"] for stage in fields["stages"]))
        added = {} if sources is None else _checked_sources(sources)
        if taken := [name for name in added if name in self.sources and added[name] is not self.sources[name]]:
            raise ArgumentError(
                f"this run already has a source {taken[0]!r}. To take documents out of it, call loader.exclude"
            )
        options = dict(self._given["options"])
        if overflow is not None:
            given = overflow_by_source(overflow, {**self.sources, **added})
            options["overflow"] = given | overflow_by_source(self._options["overflow"], self.sources)
        first, *others = checked_stages(stages)
        branch = object.__new__(Run)
        branch._plan(
            {**self.sources, **added},
            [*past, first if past else _after(self._forms[0], first), *others],
            self.seed,
            self._given["max_repeats"] if max_repeats is None else max_repeats,
            options,
        )
        branch._refuse_unused(added)
        branch._is_a_branch = True
        branch._spreads_from = run_state.spreads_from_in_a_branch(fields)
        run_state.check(branch, fields)
        branch._check()
        return branch

    def _stages_until(self, step: int) -> list[Stage]:
        """Returns the stages before a step, with the last cut short there."""
        return [
            stage if phase.end_step <= step else form.stage((step - phase.first_step) * form.seq_len * form.batch_size)
            for stage, form, phase in zip(self.stages, self._forms, self._stage_phases, strict=True)
            if phase.first_step < step
        ]

    def _sharing_as_in(self, state: Mapping[str, Any]) -> "Run":
        """Returns this run with prefixes shared only within records, if a state's fields have them so."""
        options = self._given["options"]
        if not shared_within_records(state["packing"], {"across_records": options.get("share_prefix") is True}):
            return self
        twin = object.__new__(Run)
        twin._plan(
            self.sources,
            self._given["stages"],
            self.seed,
            self._given["max_repeats"],
            options | {"share_prefix": "record"},
        )
        twin._is_a_branch, twin._spreads_from = self._is_a_branch, self._spreads_from
        return twin

    def _spreading_from(self, row: int | None) -> "Run":
        """Returns this run in the order that a state has."""
        if row == self._spreads_from:
            return self
        twin = copy.copy(self)
        twin._spreads_from = row
        twin._forecast = None
        return twin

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
        if at_most is None or self._documents > QUICK_FORECAST_DOCUMENTS:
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
        return schedule_of(self._sources, self._phases, self.seed, self._spreads_from)

    @checked_kwargs()
    def forecast(self, *, progress: bool | None = None) -> Forecast:
        """Returns exactly what each stage will take of each source. It packs the whole run, and reads no tokens.

        `progress` is shown on standard error, by default only in a terminal.
        """
        if self._forecast is None:
            self._forecast = Forecast(self, progress)
        return self._forecast

    def stage_at(self, step: int) -> int:
        """Returns the number of the stage that has this step. Raises `IndexError` if there is none."""
        if integer("step", step) >= self.steps:
            raise ArgumentIndexError(f"there is no step {step} among {self.steps}")
        return bisect.bisect([phase.end_step for phase in self._stage_phases], step)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_schedule"}

    def __repr__(self) -> str:
        length = f"{counted(self.steps, 'step')} in {counted(len(self.stages), 'stage')}"
        return f"<Run of {length}, from {listed(self.sources)}>"


def _checked_sources(sources: Any) -> Mapping[str, TokenStore | StrPath]:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        raise ArgumentTypeError('sources must be a dict of stores, views or paths by name, as in {"web": store}')
    return sources


def _after(form: Form, stage: Stage) -> Stage:
    """Returns a stage that has what it leaves out from that form."""
    filled = copy.copy(stage)
    filled.seq_len = stage.seq_len or form.seq_len
    filled.global_batch_size = stage.global_batch_size or form.batch_size
    if not stage.passes and not stage.weights:
        setattr(filled, "passes" if form.is_by_passes else "weights", dict(form.mix))
    return filled

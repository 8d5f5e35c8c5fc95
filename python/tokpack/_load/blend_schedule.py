"""Where a blend of datasets stands, and which rows each of its steps has. `docs/format.md` specifies the state."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Final

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.identity import packing_identity
from .._util.arguments import integer, random_seed
from .._util.weights import whole_weights
from ..errors import ArgumentError, MismatchError
from ..options import Auto
from ..results import BatchSizePhase, BlendPhase, LoaderState, SkippedRows, SourceIdentity, SourceState
from .guards import first_difference, source_differences
from .schedule import ENDLESS, Schedule, StepShape, check_kind

FORMAT: Final = "tokpack-loader"
VERSION = 1
UNNAMED = ""
SAMPLED_DOCUMENTS = 128

CUT_SHORT = (
    "torch.distributed.checkpoint drops the later changes from a state that is saved from the loader itself. "
    "Give it loader.stateful() from now on. The checkpoint still has the whole state: convert it with "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and pass the loader's entry to load_state_dict"
)


def identity(dataset: PackedDataset) -> SourceIdentity:
    """Returns what a state must agree in. Other tools' files have no fingerprint at hand, so a sample stands in."""
    packing = {**packing_identity(dataset.plan.options), "separate_documents": dataset.separate_documents}
    of_rows = {"seq_len": dataset.seq_len, "packing": packing, "plan": dataset.plan.fingerprint}
    return dataset.documents._native.identity(SAMPLED_DOCUMENTS, with_groups=False) | of_rows  # type: ignore[return-value]


class BlendSchedule(Schedule):
    """A blend's position. It lists each change of blend and batch size, so that any past step can be traced."""

    def __init__(
        self,
        datasets: dict[str, PackedDataset],
        weights: dict[str, int] | None,
        batch_size: int,
        seed: int | Auto | None,
        epochs: int | Auto | None,
        drop_last: bool,
    ) -> None:
        first = next(iter(datasets.values()))
        self.stores = {name: dataset.documents for name, dataset in datasets.items()}
        self.format = first.format
        self.share_prefix = first.share_prefix
        self.has_boundaries = any(dataset._has_boundaries for dataset in datasets.values())
        self.shapes = [StepShape(0, first.seq_len, batch_size)]
        self.has_own_epochs = epochs != "auto"
        self.epochs = 1 if epochs == "auto" else epochs
        sizes = {name: len(dataset) for name, dataset in datasets.items()}
        self.epoch_rows = sum(sizes.values())
        self._has_own_weights = weights is not None
        weights = weights or whole_weights(sizes)
        all_weights = sum(weights.values())
        self.repeats = {name: weights[name] * self.epoch_rows / (all_weights * sizes[name]) for name in sizes}

        self._datasets = datasets
        self._weights = weights
        self._batch_size = batch_size
        self._has_own_seed = seed != "auto"
        self._has_seed_of_a_state = False
        self._seed = 0 if seed == "auto" else seed
        self._drop_last = drop_last
        self._identities: dict[str, SourceIdentity] = {}
        self._streams = {name: int(_native.fingerprint(name.encode())[:8], 16) for name in datasets}
        self._batch_sizes = [BatchSizePhase(step=0, row=0, size=batch_size)]
        self._blends = [BlendPhase(row=0, weights=weights, starts=dict.fromkeys(datasets, 0))]
        # The rows that were passed over just before a step, by that step.
        self._skips: dict[int, int] = {}
        # The last blend that was looked into, with its order and its sources' names.
        self._traced: tuple[BlendPhase, _native.Order, list[str]] | None = None
        self.step = 0
        self.row = 0
        if drop_last and self._end_row < batch_size:
            raise ArgumentError(
                f"the run has {self._end_row} rows, too few for one batch. "
                "Lower global_batch_size, or leave out drop_last=True"
            )

    @property
    def _end_row(self) -> int:
        return ENDLESS if self.epochs is None else self.epochs * self.epoch_rows

    def take_trainer_settings(self, epochs: int | None, seed: int) -> None:
        if not self.has_own_epochs:
            self.epochs = epochs
        if not self._has_own_seed and not self._has_seed_of_a_state:
            self._seed = random_seed(seed)
            self._traced = None

    def end_after(self, steps: int) -> None:
        if not self.has_own_epochs:
            self.epochs = max(-(-(self.row + steps * self._batch_size) // self.epoch_rows), 1)

    @property
    def steps(self) -> int | None:
        if self.epochs is None:
            return None
        steps = self.step + self._batches_in(self._end_row - self.row)
        for step in sorted(step for step in self._skips if step > self.step):
            if step < steps:
                steps = step + self._batches_in(self._end_row - self._start_of(step)[0])
        return steps

    def _batches_in(self, rows: int) -> int:
        full_steps, rest = divmod(max(rows, 0), self._batch_size)
        return full_steps + (1 if rest and not self._drop_last else 0)

    def _start_of(self, step: int) -> tuple[int, int]:
        """Returns the position of a step's first row, and its batch size."""
        if step < (first_known := self._batch_sizes[0]["step"]):
            raise MismatchError(
                f"the steps before {first_known:,} are unknown, since the state lacked a change of batch size. "
                + CUT_SHORT,
                reason="damaged",
            )
        phase = next(phase for phase in reversed(self._batch_sizes) if phase["step"] <= step)
        skipped = sum(rows for before, rows in self._skips.items() if phase["step"] < before <= step)
        return phase["row"] + (step - phase["step"]) * phase["size"] + skipped, phase["size"]

    def shape_at(self, step: int) -> StepShape:
        shape = self.shapes[0]
        return shape if step >= self.step else shape._replace(batch_size=self._start_of(step)[1])

    def rows_at(self, step: int) -> range:
        first, size = self._start_of(step)
        if step >= self.step:
            return range(first, min(first + size, self._end_row))
        # A short last step ended where the next began.
        next_start = min(self._start_of(step + 1)[0], self.row) - self._skips.get(step + 1, 0)
        return range(first, min(first + size, next_start))

    def end_row(self, steps: int) -> int:
        # The size of the step before this one may be unknown.
        return self.row - self._skips.get(steps, 0) if steps == self.step else super().end_row(steps)

    def skipped_rows(self) -> list[range]:
        ends = {step: self._start_of(step)[0] for step in sorted(self._skips)}
        return [range(end - self._skips[step], end) for step, end in ends.items()]

    def _blend_phase(self, row: int) -> BlendPhase:
        return next(blend for blend in reversed(self._blends) if blend["row"] <= row)

    def _native_blend(self, blend: BlendPhase) -> tuple[_native.Blend, list[str]]:
        names = sorted(blend["weights"])
        sources = [
            {
                "rows": self._datasets[name].plan.stats.packs,
                "weight": blend["weights"][name],
                "start": blend["starts"][name],
                "stream": self._streams[name],
            }
            for name in names
        ]
        return _native.Blend(sources, self._seed), names

    def _order_of(self, blend: BlendPhase) -> tuple[_native.Order, list[str]]:
        native, names = self._native_blend(blend)
        return native.order(blend["row"], [self._datasets[name]._native for name in names]), names

    def order(self) -> tuple[_native.Order, list[str]]:
        return self._order_of(self._blend_phase(self.row))

    def stretch(self, rows: range) -> tuple[_native.Stretch, list[str]]:
        blend = self._blend_phase(rows.start)
        if self._traced is None or self._traced[0] is not blend:
            self._traced = blend, *self._order_of(blend)
        _, order, names = self._traced
        return order.stretch(rows.start, len(rows)), names

    def _positions(self, row: int) -> dict[str, int]:
        """Returns how many rows each source has given before that row of the run."""
        blend = self._blend_phase(row)
        native, names = self._native_blend(blend)
        return dict.fromkeys(self._datasets, 0) | dict(zip(names, native.positions(row - blend["row"]), strict=True))

    def advance(self) -> None:
        self.step += 1
        self.row = min(self.row + self._batch_size + self._skips.get(self.step, 0), self._end_row)

    def seek(self, step: int) -> None:
        if step != self.step:
            self._go_on_from(step, min(self._start_of(step)[0], self._end_row))

    def skip(self, batches: int) -> None:
        left = self._batches_in(self._end_row - self.row)
        if batches > left:
            raise ArgumentError(f"the run has only {left:,} batches left, so {batches:,} cannot be skipped")
        row = min(self.row + batches * self._batch_size, self._end_row)
        self._skips = self._skips | {self.step: self._skips.get(self.step, 0) + row - self.row}
        self._go_on_from(self.step, row)

    def skipped_before(self, step: int) -> int:
        return self._skips.get(step, 0)

    def _go_on_from(self, step: int, row: int) -> None:
        """Goes on from there with this loader's own batch size and weights."""
        self.step = step
        self.row = row
        self._batch_sizes = [phase for phase in self._batch_sizes if phase["step"] < step]
        if not self._batch_sizes or self._start_of(step) != (row, self._batch_size):
            self._batch_sizes.append({"step": step, "row": row, "size": self._batch_size})
        starts = self._positions(row)
        self._blends = [blend for blend in self._blends if blend["row"] < row]
        weights = self._weights_from(starts)
        if not self._blends or self._blends[-1]["weights"] != weights:
            self._blends.append({"row": row, "weights": weights, "starts": starts})

    def _weights_from(self, starts: dict[str, int]) -> dict[str, int]:
        """Returns the weights to go on with. If none were given, each source is to end its epochs with the run."""
        if self._has_own_weights or not self._blends or self._blends[-1]["weights"] == self._weights:
            return self._weights
        last = self._blends[-1]
        has_caught_up_since = last["weights"] == self._shares_of_the_rest(last["starts"])
        return last["weights"] if has_caught_up_since else self._shares_of_the_rest(starts)

    def _shares_of_the_rest(self, starts: dict[str, int]) -> dict[str, int]:
        """Returns weights by the rows that each source has yet to give, as after one has been added."""
        rows = {name: (self.epochs or 0) * len(dataset) for name, dataset in self._datasets.items()}
        left = {name: max(rows[name] - starts.get(name, 0), 0) for name in rows}
        return whole_weights(left) if any(left.values()) else self._weights

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traced": None}

    def _identity(self, name: str) -> SourceIdentity:
        if name not in self._identities:
            self._identities[name] = identity(self._datasets[name])
        return self._identities[name]

    def state(self) -> LoaderState:
        positions = self._positions(self.row)
        sources: dict[str, SourceState] = {
            name: {"position": positions[name], "stream": self._streams[name], **self._identity(name)}
            for name in self._datasets
        }
        state = LoaderState(
            format=FORMAT,
            version=VERSION,
            step=self.step,
            row=self.row,
            seed=self._seed,
            sources=sources,
            batch_sizes=self._batch_sizes,
            blends=self._blends,
        )
        if self._skips:
            state["skips"] = [SkippedRows(step=step, rows=rows) for step, rows in sorted(self._skips.items())]
        return copy.deepcopy(state)

    def restored(self, state: Mapping[str, Any]) -> "BlendSchedule":
        check_kind(state, FORMAT, VERSION)
        try:
            names = self._current_names(state)
            seeded = self._with_seed_of(state)
            seeded._check(state, names)
            return seeded._restored(copy.deepcopy(dict(state)), names)
        except (KeyError, TypeError, ValueError, AttributeError, StopIteration, OverflowError) as error:
            raise MismatchError(
                f"the loader's state is damaged ({error!r}). Load an earlier checkpoint", reason="damaged"
            ) from None

    def _with_seed_of(self, state: Mapping[str, Any]) -> "BlendSchedule":
        """Returns this schedule with the state's seed, if it has none of its own and the state is shuffled."""
        is_fresh = (state["step"], state["seed"]) == (0, self._seed)
        if self._has_own_seed or state["seed"] is None or is_fresh:
            return self
        seeded = copy.copy(self)
        seeded._seed = random_seed(state["seed"])
        seeded._has_seed_of_a_state = True
        seeded._traced = None
        return seeded

    def _current_names(self, state: Mapping[str, Any]) -> dict[str, str]:
        """Returns each saved source's name in this run. A lone dataset may have become one source of a blend."""
        names = {name: name for name in state["sources"]}
        if UNNAMED in names and UNNAMED not in self._datasets:
            saved = state["sources"][UNNAMED]
            matching = (name for name in self._datasets if not first_difference(saved, self._identity(name)))
            names[UNNAMED] = next(matching, UNNAMED)
        return names

    def _check(self, state: Mapping[str, Any], names: dict[str, str]) -> None:
        """Raises `MismatchError` unless the state is from this run."""
        in_sources = []
        for saved_name, name in names.items():
            if name in self._datasets:
                saved = state["sources"][saved_name]
                in_sources += source_differences(name, saved, self._identity(name), self.stores[name])
            elif saved_name == UNNAMED:
                in_sources.append("its dataset is none of these")
            else:
                in_sources.append(f"the source {saved_name!r} is missing; to stop drawing on it, give it the weight 0")
        in_order = []
        if state["seed"] != self._seed:
            in_order.append(f"the order was {_order(state['seed'])} and is now {_order(self._seed)}")
        if in_order or in_sources:
            found = in_order + in_sources
            raise MismatchError(
                f"the state is from another run: {'; '.join(found)}. Use that run's data, or start anew",
                reason="other_data" if in_sources else "other_options",
            )

    def _restored(self, state: dict[str, Any], names: dict[str, str]) -> "BlendSchedule":
        def renamed(by_source: dict[str, int]) -> dict[str, int]:
            return {names[saved_name]: value for saved_name, value in by_source.items()}

        def of_each_source(key: str) -> dict[str, int]:
            return renamed({saved_name: source[key] for saved_name, source in state["sources"].items()})

        restored = copy.copy(self)
        restored._streams = self._streams | of_each_source("stream")
        restored._batch_sizes = state["batch_sizes"]
        restored._blends = [
            BlendPhase(row=blend["row"], weights=renamed(blend["weights"]), starts=renamed(blend["starts"]))
            for blend in state["blends"]
        ]
        restored._skips = {
            integer("step", each["step"]): integer("rows", each["rows"]) for each in state.get("skips", [])
        }
        step = integer("step", state["step"])
        row = integer("row", state["row"])
        saved_positions = of_each_source("position")
        if sum(saved_positions.values()) > row:
            raise ValueError("its sources have given more rows than the run has")
        if not restored._leads_to(step, row, saved_positions):
            # What is to come follows from the row alone, so only the account of the past steps is lost.
            restored._batch_sizes = []
            restored._skips = {}
        restored._go_on_from(step, row)
        positions = restored._positions(row)
        if any(positions[name] != position for name, position in saved_positions.items()):
            raise MismatchError(
                f"the loader's state lacks a change of weights or sources, or else is damaged. {CUT_SHORT}",
                reason="damaged",
            )
        return restored

    def _leads_to(self, step: int, row: int, source_names: Iterable[str]) -> bool:
        """Returns whether that many steps of the listed batch sizes end at that row."""
        expected, size = self._start_of(step)
        epoch_rows = sum(len(self._datasets[name]) for name in source_names)
        ended_in_a_short_step = expected - size < row < expected and row % epoch_rows == 0
        return row == expected or ended_in_a_short_step


def _order(seed: int | None) -> str:
    return "not shuffled" if seed is None else f"shuffled by the seed {seed}"

"""The order of a blend of datasets, and its state."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.guards import first_difference, source_differences
from .._pack.identity import packing_identity
from .._pack.packing import check_rows_of_groups
from .._state.envelope import BLEND
from .._store.joining import check_blendable
from .._store.store import TokenStore
from .._util.arguments import integer, random_seed
from .._util.weights import integer_weights
from ..errors import ArgumentError, ArgumentTypeError, MismatchError
from ..options import Auto
from ..results import LoaderState
from .exclusions import Exclusion, Exclusions
from .order import Order, StageShape
from .timeline import Span, Timeline

UNNAMED = ""
SAMPLED_DOCUMENTS = 128


class Blend(NamedTuple):
    """Some weights, the position from which they hold, and how many rows each source had given there."""

    row: int
    weights: dict[str, int]
    starts: dict[str, int]


def named_datasets(data: PackedDataset | Mapping[str, PackedDataset]) -> dict[str, PackedDataset]:
    """Returns the datasets by name, in the order of their names. Raises unless they can be blended."""
    datasets = dict(data) if isinstance(data, Mapping) else {UNNAMED: data}
    are_named_datasets = (isinstance(name, str) and isinstance(each, PackedDataset) for name, each in datasets.items())
    if not datasets or not all(are_named_datasets):
        has_store = any(isinstance(each, TokenStore) for each in datasets.values())
        advice = ". Pack a store first, as in PackedDataset(store, seq_len=4096)" if has_store else ""
        raise ArgumentTypeError(f"data must be a PackedDataset, a dict of them by name, or a Run{advice}")
    forms = {(dataset.seq_len, dataset.format) for dataset in datasets.values()}
    if len(forms) > 1:
        raise ArgumentError(f"the datasets of a blend must have one seq_len and format, not {sorted(forms)}")
    if any(dataset.share_prefix for dataset in datasets.values()):
        for dataset in datasets.values():
            check_rows_of_groups(
                False, True, {"format": dataset.format, "separate_documents": dataset.separate_documents}
            )
    check_blendable({name: dataset.documents for name, dataset in datasets.items()})
    if empty := [name for name, dataset in datasets.items() if not len(dataset)]:
        name = f" {empty[0]!r}" if empty[0] else ""
        raise ArgumentError(f"the dataset{name} has no rows. Check that its filter or split has left some documents")
    return dict(sorted(datasets.items()))


class BlendOrder(Order):
    """Interleaves datasets by weight. It lists each change of weights, so that any past step can be traced."""

    def __init__(
        self,
        datasets: dict[str, PackedDataset],
        weights: Mapping[str, float] | None,
        batch_size: int,
        seed: int | Auto | None,
        epochs: int | Auto | None,
        drop_last: bool,
    ) -> None:
        if weights is not None and (not isinstance(weights, Mapping) or set(weights) != set(datasets)):
            raise ArgumentError(f"weights must be a dict with a weight for each of the named datasets, not {weights!r}")
        first = next(iter(datasets.values()))
        limits = [each.plan.options["max_documents"] if each.separate_documents else 1 for each in datasets.values()]
        self.stores = {name: dataset.documents for name, dataset in datasets.items()}
        self.format = first.format
        self.share_prefix = any(dataset.share_prefix for dataset in datasets.values())
        self.max_documents = None if None in limits else max(limits)
        self.stages = [StageShape(0, first.seq_len, batch_size)]
        self.drop_last = drop_last
        self.has_own_epochs = epochs != "auto"
        self.epochs = 1 if epochs == "auto" else epochs
        self.exclusions = Exclusions(self.stores)

        self._own_weights = None if weights is None else integer_weights({name: weights[name] for name in datasets})
        self._set_datasets(datasets)
        self._has_own_seed = seed != "auto"
        self._has_seed_of_a_state = False
        self.seed = 0 if seed == "auto" else seed
        self._streams = {name: int(_native.fingerprint(name.encode())[:8], 16) for name in datasets}
        self._blends = [Blend(0, self._weights, dict.fromkeys(datasets, 0))]
        if drop_last and self.end_row < batch_size:
            raise ArgumentError(
                f"the run has {self.end_row} rows, too few for one batch. "
                "Lower global_batch_size, or leave out drop_last=True"
            )

    def _set_datasets(self, datasets: dict[str, PackedDataset]) -> None:
        sizes = {name: len(dataset) for name, dataset in datasets.items()}
        self.datasets = datasets
        self.epoch_rows = sum(sizes.values())
        self._weights = self._own_weights or integer_weights(sizes)
        all_weights = sum(self._weights.values())
        self.repeats = {name: self._weights[name] * self.epoch_rows / (all_weights * sizes[name]) for name in sizes}
        self._identities: dict[str, dict[str, Any]] = {}
        self._built: _native.Order | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": None}

    def set_default_seed(self, seed: int) -> None:
        if not self._has_own_seed and not self._has_seed_of_a_state:
            self.seed = random_seed(seed)
            self._built = None

    def _blend_at(self, row: int) -> Blend:
        return next(blend for blend in reversed(self._blends) if blend.row <= row)

    def _native_blend(self, blend: Blend) -> tuple[_native.Blend, list[str]]:
        """Returns the core's form of a blend, and the names of its sources."""
        names = sorted(blend.weights)
        sources = [
            {
                "rows": self.datasets[name].plan.stats.packs,
                "weight": blend.weights[name],
                "start": blend.starts[name],
                "stream": self._streams[name],
            }
            for name in names
        ]
        return _native.Blend(sources, self.seed), names

    def native_from(self, row: int) -> _native.Order:
        if self._built is None:
            numbers = {name: number for number, name in enumerate(self.datasets)}
            blends = []
            for blend in self._blends:
                native, names = self._native_blend(blend)
                blends.append((blend.row, native, [numbers[name] for name in names]))
            self._built = _native.Order.of_blends(blends, [dataset._native for dataset in self.datasets.values()])
        return self._built

    native_at = native_from

    def sources_from(self, step: int) -> list[str]:
        return [name for name, weight in self._blends[-1].weights.items() if weight]

    def _positions(self, row: int) -> dict[str, int]:
        """Returns how many rows each source has given before that row of the run."""
        blend = self._blend_at(row)
        native, names = self._native_blend(blend)
        return dict.fromkeys(self.datasets, 0) | dict(zip(names, native.positions(row - blend.row), strict=True))

    def skip(self, timeline: Timeline, batches: int) -> int:
        size = self.stages[0].batch_size
        rows_left = max(self.end_row - timeline.row, 0)
        left = rows_left // size if self.drop_last else math.ceil(rows_left / size)
        if batches > left:
            raise ArgumentError(f"the run has only {left:,} batches left, so {batches:,} cannot be skipped")
        return min(batches * size, rows_left)

    def go_on_from(self, group: range) -> None:
        row = group.stop
        self._built = None
        starts = self._positions(row)
        self._blends = [blend for blend in self._blends if blend.row < row]
        weights = self._weights_from(starts)
        if not self._blends or self._blends[-1].weights != weights:
            self._blends.append(Blend(row, weights, starts))

    def _weights_from(self, starts: dict[str, int]) -> dict[str, int]:
        """Returns the weights to go on with. If none were given, each source is to end its epochs with the run."""
        if self._own_weights or not self._blends or self._blends[-1].weights == self._weights:
            return self._weights
        last = self._blends[-1]
        has_caught_up_since = last.weights == self._shares_of_the_rest(last.starts)
        return last.weights if has_caught_up_since else self._shares_of_the_rest(starts)

    def _shares_of_the_rest(self, starts: dict[str, int]) -> dict[str, int]:
        """Returns weights by the rows that each source has yet to give, as after one has been added."""
        rows = {name: (self.epochs or 0) * len(dataset) for name, dataset in self.datasets.items()}
        left = {name: max(rows[name] - starts.get(name, 0), 0) for name in rows}
        return integer_weights(left) if any(left.values()) else self._weights

    def identity(self, name: str) -> dict[str, Any]:
        if name not in self._identities:
            dataset = self.datasets[name]
            packing = packing_identity(dataset.plan.options) | {"separate_documents": dataset.separate_documents}
            of_rows = {"seq_len": dataset.seq_len, "packing": packing, "plan": dataset.plan.fingerprint}
            self._identities[name] = dataset.documents._native.identity(SAMPLED_DOCUMENTS, with_groups=False) | of_rows
        return self._identities[name]

    def state(self, timeline: Timeline) -> LoaderState:
        positions = self._positions(timeline.row)
        state = BLEND.encode(
            step=timeline.step,
            row=timeline.row,
            seed=self.seed,
            batch_sizes=[span._asdict() for span in timeline.spans],
            blends=[blend._asdict() for blend in self._blends],
            skips=[{"step": step, "rows": rows} for step, rows in sorted(timeline.skips.items())],
            sources={
                name: {"position": positions[name], "stream": self._streams[name], **self.identity(name)}
                for name in self.datasets
            },
            **timeline.delivery_fields(),
        )
        return cast(LoaderState, state)

    def restore(self, state: Mapping[str, Any], balance: int | None) -> Timeline:
        saved = BLEND.decode(state)
        try:
            return copy.copy(self)._go_on_from_state(saved, balance)
        except (KeyError, TypeError, ValueError, AttributeError, StopIteration, OverflowError) as error:
            raise MismatchError(
                f"the loader's state is damaged ({error!r}). Load an earlier checkpoint", reason="damaged"
            ) from None

    def _go_on_from_state(self, saved: dict[str, Any], balance: int | None) -> Timeline:
        """Takes over a state's seed and past weights, and returns a timeline that stands where the state does."""
        is_fresh = (saved["step"], saved["seed"]) == (0, self.seed)
        if not self._has_own_seed and saved["seed"] is not None and not is_fresh:
            self.seed = random_seed(saved["seed"])
            self._has_seed_of_a_state = True
        self._pack_as_in(saved["sources"])
        names = self._current_names(saved["sources"])
        self._check(saved, names)

        def renamed(by_source: dict[str, Any]) -> dict[str, Any]:
            return {names[saved_name]: value for saved_name, value in by_source.items()}

        sources = renamed(saved["sources"])
        self._streams = self._streams | {name: source["stream"] for name, source in sources.items()}
        self._blends = [
            Blend(each["row"], renamed(each["weights"]), renamed(each["starts"])) for each in saved["blends"]
        ]
        skips = {integer("step", each["step"]): integer("rows", each["rows"]) for each in saved["skips"]}
        exclusions = (Exclusion(**each) for each in saved["exclusions"])
        self.exclusions = Exclusions(self.stores, [each._replace(source=names[each.source]) for each in exclusions])
        timeline = Timeline(self, balance, skips, (Span(**span) for span in saved["batch_sizes"]))
        timeline.go_on_from_state(saved)
        positions = self._positions(timeline.row)
        if any(positions[name] != source["position"] for name, source in sources.items()):
            raise ValueError("its weights do not lead to its sources' positions")
        return timeline

    def _pack_as_in(self, sources: Mapping[str, Any]) -> None:
        """Packs a dataset again if the state has it as an earlier release packed it."""
        datasets = dict(self.datasets)
        for name in datasets.keys() & sources.keys():
            datasets[name] = datasets[name]._for_a_state_with(sources[name].get("packing", {}))
        if any(datasets[name] is not self.datasets[name] for name in datasets):
            self._set_datasets(datasets)

    def _current_names(self, sources: Mapping[str, Any]) -> dict[str, str]:
        """Returns each saved source's name in this run. A lone dataset may have become one source of a blend."""
        names = {name: name for name in sources}
        if UNNAMED in names and UNNAMED not in self.datasets:
            matching = (name for name in self.datasets if not first_difference(sources[UNNAMED], self.identity(name)))
            names[UNNAMED] = next(matching, UNNAMED)
        return names

    def _check(self, saved: Mapping[str, Any], names: dict[str, str]) -> None:
        """Raises `MismatchError` unless the state has this seed and these sources."""
        in_sources = []
        for saved_name, name in names.items():
            if name in self.datasets:
                in_sources += source_differences(
                    name, saved["sources"][saved_name], self.identity(name), self.stores[name]
                )
            elif saved_name == UNNAMED:
                in_sources.append("its dataset is none of these")
            else:
                in_sources.append(f"the source {saved_name!r} is missing; to stop drawing on it, give it the weight 0")
        in_order = []
        if saved["seed"] != self.seed:
            in_order.append(f"the order was {_describe_seed(saved['seed'])} and is now {_describe_seed(self.seed)}")
        if found := in_order + in_sources:
            raise MismatchError(
                f"the state is from another run: {'; '.join(found)}. Use that run's data, or start anew",
                reason="other_data" if in_sources else "other_options",
            )


def _describe_seed(seed: int | None) -> str:
    return "not shuffled" if seed is None else f"shuffled by the seed {seed}"

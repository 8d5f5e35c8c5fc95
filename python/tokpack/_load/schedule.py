"""Where a run stands, and which rows each of its steps has. `docs/format.md` specifies the state."""

import copy
import json
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Final

import numpy as np

from .. import _native
from .._pack.dataset import PackedDataset
from .._pack.identity import differences, packing_identity
from .._util.arguments import integer
from ..errors import ArgumentError, MismatchError
from ..results import BatchSizePhase, BlendPhase, LoaderState, SourceIdentity, SourceState

FORMAT: Final = "tokpack-loader"
VERSION = 1
UNNAMED = ""
SAMPLED_DOCUMENTS = 128
MAX_WEIGHT = 2**62
# What a state must agree in, and the word for each.
GUARDS = {
    "seq_len": "seq_len",
    "documents": "the number of documents",
    "tokens": "the number of tokens",
    "content": "the content fingerprint",
    "selection": "the fingerprint of the view",
    "sample": "the fingerprint of a sample of the documents",
    "packing": "the packing",
    "plan": "the plan's fingerprint",
}
OLDER_RULES = (
    "if an earlier release saved it, the cause is that the rules for chats have changed, "
    "and a JsonlDataset follows the new ones"
)

CUT_SHORT = (
    "torch.distributed.checkpoint drops the later changes from a state that is saved from the loader itself. "
    "Give it loader.stateful() from now on. The checkpoint still has the whole state: convert it with "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and pass the loader's entry to load_state_dict"
)


def whole_weights(weights: Mapping[str, Any]) -> dict[str, int]:
    """Returns the smallest integers in these proportions, so that 0.3 and 0.7 give exactly 3 rows of each 10."""
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ArgumentError(f"weights must be numbers from 0 up, and not all 0: {dict(weights)}")
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values())
    shares = {name: weight / total for name, weight in exact.items()}
    if _common_denominator(shares.values()) > 2**48:
        shares = {name: share.limit_denominator(2**24) or share for name, share in shares.items()}
    scale = _common_denominator(shares.values())
    return {name: math.ceil(share * scale) for name, share in shares.items()}


def _common_denominator(shares: Iterable[Fraction]) -> int:
    """Returns the least one, or `MAX_WEIGHT` if that is less."""
    common = 1
    for share in shares:
        common = math.lcm(common, share.denominator)
        if common > MAX_WEIGHT:
            return MAX_WEIGHT
    return common


def identity(dataset: PackedDataset) -> SourceIdentity:
    """Returns what a state must agree in. Other tools' files have no fingerprint at hand, so a sample stands in."""
    store = dataset.documents
    plan = dataset.plan
    sampled = range(0, len(store), len(store) // SAMPLED_DOCUMENTS + 1)
    return {
        "seq_len": dataset.seq_len,
        "documents": len(store),
        "tokens": plan.stats.tokens_in,
        "content": store._native.known_fingerprint,
        "selection": store._native.selection_fingerprint,
        "sample": store._native.select(np.array(sampled, np.int64)).fingerprint(),
        "packing": {**packing_identity(plan.options), "separate_documents": dataset.separate_documents},
        "plan": plan.fingerprint,
    }


class Schedule:
    """A run's position. It lists each change of blend and batch size, so that any past step can be traced."""

    def __init__(
        self, datasets: dict[str, PackedDataset], weights: dict[str, int], batch_size: int, seed: int | None
    ) -> None:
        self._datasets = datasets
        self._weights = weights
        self._batch_size = batch_size
        self._seed = seed
        self._identities: dict[str, SourceIdentity] = {}
        self._streams = {name: int(_native.fingerprint(name.encode())[:8], 16) for name in datasets}
        self._batch_sizes = [BatchSizePhase(step=0, row=0, size=batch_size)]
        self._blends = [BlendPhase(row=0, weights=weights, starts=dict.fromkeys(datasets, 0))]
        self.step = 0
        self.row = 0

    def advance(self, row_count: int) -> None:
        """Moves past one step."""
        self.step += 1
        self.row += row_count

    def rows_of(self, step: int) -> tuple[int, int]:
        """Returns a step's first row in the run, and its number of rows."""
        if step < (first_known := self._batch_sizes[0]["step"]):
            raise MismatchError(
                f"the steps before {first_known:,} are unknown, since the state lacked a change of batch size. "
                + CUT_SHORT,
                reason="damaged",
            )
        phase = next(phase for phase in reversed(self._batch_sizes) if phase["step"] <= step)
        return phase["row"] + (step - phase["step"]) * phase["size"], phase["size"]

    def frozen(self) -> "Schedule":
        """Returns a copy that stays where this one is now. `seek` makes new lists, so the two can share them."""
        return copy.copy(self)

    def _blend_phase(self, row: int) -> BlendPhase:
        return next(blend for blend in reversed(self._blends) if blend["row"] <= row)

    def blend_start(self, row: int) -> int:
        """Returns the row at which the blend of this row began."""
        return self._blend_phase(row)["row"]

    def blend_at(self, row: int) -> tuple[_native.Blend, list[str], int]:
        """Returns the blend that a row of the run is from, its sources' names, and the row at which it began."""
        blend = self._blend_phase(row)
        names = sorted(blend["weights"])
        sources = [
            {
                "rows": len(self._datasets[name]),
                "weight": blend["weights"][name],
                "start": blend["starts"][name],
                "stream": self._streams[name],
            }
            for name in names
        ]
        return _native.Blend(json.dumps(sources), self._seed), names, blend["row"]

    def positions(self, row: int) -> dict[str, int]:
        """Returns how many rows each source has given before that row of the run."""
        blend, names, first = self.blend_at(row)
        return dict.fromkeys(self._datasets, 0) | dict(zip(names, blend.positions(row - first), strict=True))

    def seek(self, step: int, row: int) -> None:
        """Goes on from there with this loader's own batch size and weights."""
        self.step = step
        self.row = row
        self._batch_sizes = [phase for phase in self._batch_sizes if phase["step"] < step]
        if not self._batch_sizes or self.rows_of(step) != (row, self._batch_size):
            self._batch_sizes.append({"step": step, "row": row, "size": self._batch_size})
        starts = self.positions(row)
        self._blends = [blend for blend in self._blends if blend["row"] < row]
        if not self._blends or self._blends[-1]["weights"] != self._weights:
            self._blends.append({"row": row, "weights": self._weights, "starts": starts})

    def _identity(self, name: str) -> SourceIdentity:
        if name not in self._identities:
            self._identities[name] = identity(self._datasets[name])
        return self._identities[name]

    def state(self) -> LoaderState:
        positions = self.positions(self.row)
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
        return copy.deepcopy(state)

    def restored(self, state: Mapping[str, Any]) -> "Schedule":
        """Returns a schedule that goes on from a saved state. This one is left as it is."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise MismatchError(
                "this is not the state of a tokpack Loader. Pass what its state_dict() returned", reason="unsupported"
            )
        if state.get("version") != VERSION:
            raise MismatchError(
                f"the state has format version {state.get('version')}, not {VERSION}. Upgrade tokpack",
                reason="newer_format",
            )
        try:
            names = self._current_names(state)
            self._check(state, names)
            return self._restored(copy.deepcopy(dict(state)), names)
        except (KeyError, TypeError, ValueError, AttributeError, StopIteration, OverflowError) as error:
            raise MismatchError(
                f"the loader's state is damaged ({error!r}). Load an earlier checkpoint", reason="damaged"
            ) from None

    def _current_names(self, state: Mapping[str, Any]) -> dict[str, str]:
        """Returns each saved source's name in this run. A lone dataset may have become one source of a blend."""
        names = {name: name for name in state["sources"]}
        if UNNAMED in names and UNNAMED not in self._datasets:
            saved = state["sources"][UNNAMED]
            matching = (name for name in self._datasets if not _differences(saved, self._identity(name)))
            names[UNNAMED] = next(matching, UNNAMED)
        return names

    def _check(self, state: Mapping[str, Any], names: dict[str, str]) -> None:
        """Raises `MismatchError` unless the state is from this run."""
        in_sources = []
        for saved_name, name in names.items():
            if name in self._datasets:
                found = _differences(state["sources"][saved_name], self._identity(name))
                if found and self._may_differ_by_chat_rules(state["sources"][saved_name], name):
                    found.append(OLDER_RULES)
                if found and self._datasets[name].documents._native.has_appended_shards:
                    found.append(_advice_after_an_append(state["sources"][saved_name], self._datasets[name]))
                in_sources += [f"in {name!r}, {each}" if name else each for each in found]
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

    def _may_differ_by_chat_rules(self, saved: Mapping[str, Any], name: str) -> bool:
        now: Mapping[str, Any] = self._identity(name)
        has_other_documents = any(saved[guard] != now[guard] for guard in ("documents", "tokens", "content", "sample"))
        return has_other_documents and self._datasets[name].documents._native.has_chats_made_on_demand

    def _restored(self, state: dict[str, Any], names: dict[str, str]) -> "Schedule":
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
        step = integer("step", state["step"])
        row = integer("row", state["row"])
        saved_positions = of_each_source("position")
        if sum(saved_positions.values()) > row:
            raise ValueError("its sources have given more rows than the run has")
        if not restored._leads_to(step, row, saved_positions):
            # What is to come follows from the row alone, so only the account of the past steps is lost.
            restored._batch_sizes = []
        restored.seek(step, row)
        positions = restored.positions(row)
        if any(positions[name] != position for name, position in saved_positions.items()):
            raise MismatchError(
                f"the loader's state lacks a change of weights or sources, or else is damaged. {CUT_SHORT}",
                reason="damaged",
            )
        return restored

    def _leads_to(self, step: int, row: int, source_names: Iterable[str]) -> bool:
        """Returns whether that many steps of the listed batch sizes end at that row."""
        expected, size = self.rows_of(step)
        epoch_rows = sum(len(self._datasets[name]) for name in source_names)
        ended_in_a_short_step = expected - size < row < expected and row % epoch_rows == 0
        return row == expected or ended_in_a_short_step


def _advice_after_an_append(saved: Mapping[str, Any], dataset: PackedDataset) -> str:
    for number, revision in enumerate(dataset.documents.revisions[:-1]):
        if revision._native.known_fingerprint == saved["content"]:
            return f"the store has been appended to since, and the state loads on store.revisions[{number}]"
    return "the store has been appended to, and a state from before that loads on data made of store.revisions[k]"


def _order(seed: int | None) -> str:
    return "not shuffled" if seed is None else f"shuffled by the seed {seed}"


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes the first of the guards that differs, as the later ones follow from it."""
    for name, words in GUARDS.items():
        if saved[name] != now[name] and None not in (saved[name], now[name]):
            if name == "packing":
                return differences(saved[name], now[name], repr)
            return [f"{words} was {saved[name]} and is now {now[name]}"]
    return []

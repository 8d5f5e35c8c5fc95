"""Where a run stands, and which rows each of its steps has. `docs/format.md` specifies the state."""

import copy
import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from . import _native
from ._arguments import integer
from ._dataset import PackedDataset
from ._identity import differences, packing_identity
from .errors import MismatchError

FORMAT, VERSION = "tokpack-loader", 1
UNNAMED = ""
SAMPLED_DOCUMENTS = 128
MOST_WEIGHT = 2**62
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


def whole_weights(weights: Mapping[str, Any]) -> dict[str, int]:
    """The smallest integers in these proportions, so that 0.3 and 0.7 give exactly 3 rows of each 10."""
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"weights must be numbers from 0 up, and not all 0: {dict(weights)}")
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}
    if math.lcm(*(share.denominator for share in shares.values())) > 2**48:
        shares = {name: share.limit_denominator(2**24) or share for name, share in shares.items()}
    scale = min(math.lcm(*(share.denominator for share in shares.values())), MOST_WEIGHT)
    return {name: math.ceil(share * scale) for name, share in shares.items()}


def identity(dataset: PackedDataset) -> dict[str, Any]:
    """Other tools' files have no fingerprint at hand, so a sample of the documents stands in for it."""
    store, plan = dataset.documents, dataset.plan
    sampled = range(0, len(store), len(store) // SAMPLED_DOCUMENTS + 1)
    return {
        "seq_len": dataset.seq_len,
        "documents": len(store),
        "tokens": plan.stats.tokens_in,
        "content": store._native.known_fingerprint,
        "selection": store._native.selection_fingerprint,
        "sample": store.select(sampled).fingerprint,
        "packing": {**packing_identity(plan.options), "separate_documents": dataset.separate_documents},
        "plan": plan.fingerprint,
    }


class Schedule:
    """`blends` and `batch_sizes` list each change since the run began, so that any past step can be traced."""

    def __init__(
        self, datasets: dict[str, PackedDataset], weights: dict[str, int], batch_size: int, seed: int | None
    ) -> None:
        self._datasets, self._weights, self._batch_size = datasets, weights, batch_size
        self._seed = seed
        self._identities: dict[str, Any] = {}
        self._streams = {name: int(_native.fingerprint(name.encode())[:8], 16) for name in datasets}
        self.step = self.row = 0
        self._batch_sizes: list[dict[str, int]] = [{"step": 0, "row": 0, "size": batch_size}]
        self._blends: list[dict[str, Any]] = [{"row": 0, "weights": weights, "starts": dict.fromkeys(datasets, 0)}]

    def rows_of(self, step: int) -> tuple[int, int]:
        """A step's first row in the run, and its number of rows."""
        phase = next(phase for phase in reversed(self._batch_sizes) if phase["step"] <= step)
        return phase["row"] + (step - phase["step"]) * phase["size"], phase["size"]

    def blend_at(self, row: int) -> tuple[_native.Blend, list[str], int]:
        """The blend that a row of the run is from, its sources' names, and the row at which it began."""
        blend = next(blend for blend in reversed(self._blends) if blend["row"] <= row)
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
        """How many rows each source has given before that row of the run."""
        blend, names, first = self.blend_at(row)
        return dict.fromkeys(self._datasets, 0) | dict(zip(names, blend.positions(row - first), strict=True))

    def seek(self, step: int, row: int) -> None:
        """Goes on from there with this loader's own batch size and weights."""
        self.step, self.row = step, row
        self._batch_sizes = [phase for phase in self._batch_sizes if phase["step"] < step]
        if not self._batch_sizes or self.rows_of(step) != (row, self._batch_size):
            self._batch_sizes.append({"step": step, "row": row, "size": self._batch_size})
        starts = self.positions(row)
        self._blends = [blend for blend in self._blends if blend["row"] < row]
        if not self._blends or self._blends[-1]["weights"] != self._weights:
            self._blends.append({"row": row, "weights": self._weights, "starts": starts})

    def _identity(self, name: str) -> dict[str, Any]:
        if name not in self._identities:
            self._identities[name] = identity(self._datasets[name])
        return dict(self._identities[name])

    def state(self) -> dict[str, Any]:
        positions = self.positions(self.row)
        sources = {
            name: {"position": positions[name], "stream": self._streams[name], **self._identity(name)}
            for name in self._datasets
        }
        history = {"batch_sizes": self._batch_sizes, "blends": self._blends}
        head = {"format": FORMAT, "version": VERSION, "step": self.step, "row": self.row, "seed": self._seed}
        return copy.deepcopy({**head, "sources": sources, **history})

    def restored(self, state: Mapping[str, Any]) -> "Schedule":
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise MismatchError("this is not the state of a tokpack Loader. Pass what its state_dict() returned")
        if state.get("version") != VERSION:
            raise MismatchError(f"the state has format version {state.get('version')}, not {VERSION}. Upgrade tokpack")
        try:
            return self._restored(copy.deepcopy(dict(state)))
        except (KeyError, TypeError, ValueError, AttributeError, StopIteration, OverflowError) as error:
            raise MismatchError(f"the loader's state is damaged ({error!r}). Load an earlier checkpoint") from None

    def _restored(self, state: dict[str, Any]) -> "Schedule":
        names = {name: name for name in state["sources"]}
        if UNNAMED in names and UNNAMED not in self._datasets:
            # A lone dataset has become one source of a blend.
            saved = state["sources"][UNNAMED]
            names[UNNAMED] = next(
                (name for name in self._datasets if not _differences(saved, self._identity(name))), UNNAMED
            )
        found = (
            []
            if state["seed"] == self._seed
            else [f"the order was {_order(state['seed'])} and is now {_order(self._seed)}"]
        )
        for old, name in names.items():
            if name not in self._datasets:
                found.append(
                    f"the source {old!r} is missing; to stop drawing on it, give it the weight 0"
                    if old
                    else "its dataset is none of these"
                )
            else:
                found += [
                    f"in {name!r}, {each}" if name else each
                    for each in _differences(state["sources"][old], self._identity(name))
                ]
        if found:
            raise MismatchError(
                f"the state is from another run: {'; '.join(found)}. Use that run's data, or start anew"
            )

        restored = copy.copy(self)
        restored._streams = self._streams | {name: state["sources"][old]["stream"] for old, name in names.items()}
        restored._batch_sizes = state["batch_sizes"]
        restored._blends = [
            {
                "row": blend["row"],
                **{part: {names[old]: each for old, each in blend[part].items()} for part in ("weights", "starts")},
            }
            for blend in state["blends"]
        ]
        restored.seek(integer("step", state["step"]), integer("row", state["row"]))
        positions = restored.positions(restored.row)
        if any(positions[name] != state["sources"][old]["position"] for old, name in names.items()):
            raise ValueError("its sources' positions do not follow from its row")
        return restored


def _order(seed: int | None) -> str:
    return "not shuffled" if seed is None else f"shuffled by the seed {seed}"


def _differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The first of the guards that differs, as the later ones follow from it."""
    for name, words in GUARDS.items():
        if saved[name] != now[name] and None not in (saved[name], now[name]):
            if name == "packing":
                return differences(saved[name], now[name], repr)
            return [f"{words} was {saved[name]} and is now {now[name]}"]
    return []

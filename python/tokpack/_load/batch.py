"""One rank's rows for one step, as a model takes them."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._pack.batch_rows import BOUNDARY_FIELDS, WEIGHT_POWERS, BatchRows, BatchStyle
from .._pack.deferred_mask import DeferredMask, DictWithDeferredMask
from .._pack.formats import IGNORE_INDEX, KEYS, Mask, shift_left
from .._pack.segments import Segments
from .._pack.trees import Branches, block_mask, starts_a_branch, subtree_ends
from .._store.columns import Column
from .._util.arguments import choice, integer
from .._util.arrays import Int64Array
from .._util.keywords import checked_kwargs
from .._util.tensors import as_array, as_tensors, extended, is_tensor, sums_by_group, to_device_of
from .._util.text import aligned
from ..errors import ArgumentError
from ..options import ContextLayout, LossWeighting
from . import slicing
from .step import Step


class Batch(dict[str, Any]):
    """One rank's rows for one step, as a dict to pass to the model. Get one from a `Loader`.

    In the `hf` format it has `use_cache=False`, and the fields that keep flash attention and recurrent layers within
    documents. Under `share_prefix` it has a 4D `attention_mask` in place of those fields, which is built only if
    something reads it. A prepared model does not.

    A segment is one piece of one document in a row. They are numbered from 0 through the batch. A shared prefix is
    part of the first segment that has it.

    >>> store = tokpack.TokenStore.from_tokens([[5, 6, 7], [8, 9]])
    >>> batch = next(iter(tokpack.Loader(tokpack.PackedDataset(store, 6), global_batch_size=1)))
    >>> batch.segment_ids.tolist(), batch.documents.tolist()
    ([[0, 0, 0, 1, 1, -1]], [0, 1])
    >>> batch.loss_weights("sample").tolist()
    [[0.0, 0.25, 0.25, 0.0, 0.5, 0.0]]
    """

    step: int
    """Its number in the run, from 0."""
    rows: BatchRows
    """Its rows with their padding, whatever the format. Changes to its fields may not show there."""
    style: BatchStyle
    _accounts: Step
    _first_row: int
    """Where a micro-batch starts among its rank's rows."""

    @classmethod
    def _of(cls, rows: BatchRows, style: BatchStyle, step: int, accounts: Step, first_row: int = 0) -> "Batch":
        batch = _BatchOfTrees() if style.tree_mask == "dense" else Batch()
        batch.step = step
        batch.rows = rows
        batch.style = style
        batch._accounts = accounts
        batch._first_row = first_row
        fields = batch._shown_rows().fields(style, batch.is_token)
        batch.update(as_tensors(fields) if style.return_tensors == "pt" else fields)
        return batch

    def __repr__(self) -> str:
        """Returns the type and the shape of each field. `dict(batch)` shows their values."""
        # A library that rebuilds a dict by its type leaves the attributes behind.
        title = f"<Batch of step {self.step:,}" if "step" in vars(self) else "<Batch"
        fields = [["", str(name), _described(value)] for name, value in dict.items(self)]
        return "\n".join([title, aligned(fields, left=[1, 2])]).rstrip() + ">"

    def add_mask(self) -> None:
        """Adds the mask that shared prefixes need, for a batch from `Feed.batches(masks=False)`."""
        position_ids = self.rows.arrays[2]
        if self.style.tree_mask == "dense":
            mask = DeferredMask(position_ids)
            ids = self.get("input_ids")
            self["attention_mask"] = mask.as_tensor().to(ids.device) if ids is not None and is_tensor(ids) else mask
        elif self.style.tree_mask == "flex":
            self["attention_mask"] = block_mask(subtree_ends(position_ids))

    def with_fields(self, fields: Mapping[str, Any]) -> "Batch":
        """Returns a batch of these same rows that has other fields, such as these on another device."""
        batch = type(self)(dict.items(fields) if isinstance(fields, dict) else fields)
        vars(batch).update(vars(self))
        return batch

    def _shown_rows(self) -> BatchRows:
        return self.rows.without_padding() if self.style.padding_free else self.rows

    def _segments(self) -> Segments:
        return self._accounts.own_segments.of_rows(self._first_row, len(self.rows.ends))

    def _segment_ids(self) -> Int64Array:
        ids = self._segments().ids(*self.rows.shape)
        return self.rows.joined(ids) if self.style.padding_free else ids

    def is_token(self) -> Mask:
        """Returns a NumPy mask, shaped like the ids, that is false on padding."""
        return self._segment_ids() >= 0

    def _to_device_of_ids(self, values: Any) -> Any:
        """Returns an array as a tensor on the device of the ids, if those are tensors."""
        return to_device_of(self.get(KEYS[self.style.format].ids, next(iter(self.values()), None)), values)

    @property
    def global_targets(self) -> int:
        """The trained tokens of this step, on all ranks together. It is worked out here, with no communication.

        It counts the labels as the loader made them.
        """
        return self._accounts.targets

    @property
    def dp_world_size(self) -> int:
        """The data-parallel ranks that share this step. DDP and FSDP divide the gradients by that."""
        return self._accounts.ranks

    @property
    def preference_shape(self) -> str | None:
        """`"preference"` if its segments are pairs, `"unpaired"` if they have a `label`, and otherwise None."""
        return self._accounts.preference_shape

    @property
    def global_segments(self) -> int:
        """The segments of this step, on all ranks together."""
        return len(self._accounts.segment_targets)

    @property
    def global_segment_targets(self) -> Int64Array:
        """The trained tokens of each segment of this step, on all ranks together."""
        return self._accounts.segment_targets.copy()

    @property
    def columns(self) -> list[str]:
        """The names that `column` takes."""
        return list(self._accounts.column_names)

    @property
    def pairs(self) -> Any:
        """The segment numbers of each pair, as `[n, 2]` with the chosen first. Raises `ValueError` for other data."""
        self._require_pairs()
        return self._to_device_of_ids(np.arange(len(self._segments().rows)).reshape(-1, 2))

    @property
    def global_pairs(self) -> int:
        """The pairs of this step, on all ranks together. Raises `ValueError` for other data."""
        self._require_pairs()
        return self.global_segments // 2

    def _require_pairs(self) -> None:
        if self.preference_shape != "preference":
            raise ArgumentError('these documents are not pairs. Tokenize them with shape="preference"')

    @property
    def segment_ids(self) -> Any:
        """The number of each token's segment, shaped like the ids. It is -1 on padding."""
        return self._to_device_of_ids(self._segment_ids())

    @property
    def sources(self) -> list[str | None]:
        """The name of each segment's source, or None if the loader has a single dataset with no name."""
        return [self._accounts.source_names[source] or None for source in self._segments().sources.tolist()]

    @property
    def documents(self) -> Int64Array:
        """The index of each segment's document in its source."""
        return self._segments().documents.copy()

    def column(self, name: str) -> Column:
        """Returns a kept field's value for each segment, masked where it is null or its source has no such column.

        Raises `ValueError` if no source has it.
        """
        first = self._accounts.own_segments.rows.searchsorted(self._first_row)
        values: Column = self._accounts.own_column(name)[first : first + len(self._segments().rows)].copy()
        return values

    @checked_kwargs()
    def token_column(self, name: str, *, shifted: bool = False) -> Any:
        """Returns a token column's values, shaped and aligned like the labels, with 0 on padding.

        A value that is a vector adds its axes. With `shifted`, each stands one place earlier even in the `hf` format,
        at the logits that predict its token, as `shift_labels` do. Raises `ValueError` if there is no such column.
        """
        own = self._accounts.own_segments
        first = int(own.lengths[: own.rows.searchsorted(self._first_row)].sum())
        is_token = self.is_token()
        found = self._accounts.own_token_column(name)[first : first + np.count_nonzero(is_token)]
        values = np.zeros((*is_token.shape, *found.shape[1:]), found.dtype)
        values[is_token] = found
        if shifted or KEYS[self.style.format].is_shifted:
            values = np.concatenate([values[:, 1:], np.zeros_like(values[:, :1])], axis=1)
        return self._to_device_of_ids(values)

    def unpack(self, values: Any) -> list[Any]:
        """Returns an array for each segment, from `values` that are shaped and aligned like the labels.

        Each has a value for each of the segment's tokens, so a whole document's suits `with_token_column`. A prefix
        that an earlier segment holds gets zeros. A tensor keeps its gradients. Raises `ValueError` for another shape.
        """
        is_token = self.is_token()
        if tuple(np.shape(values))[:2] != is_token.shape:
            raise ArgumentError(
                f"values must be shaped like the labels, {is_token.shape}, not {tuple(np.shape(values))}"
            )
        segments = self._segments()
        shared = segments.positions if self.style.tree_mask else np.zeros_like(segments.positions)
        is_shifted = KEYS[self.style.format].is_shifted
        # In the rows taken one after another, the first token of a row has no shifted label.
        places = np.flatnonzero(is_token)
        is_held = places % is_token.shape[1] >= is_shifted
        targets = (np.arange(len(places)) + shared.cumsum().repeat(segments.lengths))[is_held]

        lengths = shared + segments.lengths
        values = values if is_tensor(values) else np.asarray(values)
        flat = values.reshape(-1, *values.shape[2:])
        shape = (int(lengths.sum()), *flat.shape[1:])
        whole: Any = flat.new_zeros(shape) if is_tensor(flat) else np.zeros(shape, flat.dtype)
        whole[to_device_of(flat, targets)] = flat[to_device_of(flat, places[is_held] - is_shifted)]
        return list(whole.split(lengths.tolist()) if is_tensor(whole) else np.split(whole, lengths.cumsum())[:-1])

    @property
    def branches(self) -> Branches:
        """What a variable-length kernel needs for shared prefixes: the keys to gather, and both sets of bounds."""
        rows = self._shown_rows()
        position_ids = rows.arrays[2]
        is_branch = starts_a_branch(position_ids).ravel()[rows.bounds[:-1]]
        return Branches._make(map(self._to_device_of_ids, Branches.of(position_ids.ravel(), rows.bounds, is_branch)))

    def _targets(self) -> tuple[Mask, Int64Array]:
        """Returns whether each label is trained as the batch is now, and the segment of the token that it names."""
        keys = KEYS[self.style.format]
        segment_ids = self._segment_ids()
        if keys.is_shifted:
            segment_ids = shift_left(segment_ids, -1)
        # A loop may have popped the labels, to keep them from the model.
        fields = self if keys.trained in self else self._shown_rows().fields(self.style, self.is_token)
        is_trained = as_array(fields[keys.trained]) != keys.untrained_value
        return is_trained & (segment_ids >= 0), segment_ids

    def sum_by_segment(self, values: Any) -> Any:
        """Returns the sum of `values` over each segment's trained tokens. A tensor keeps its gradients.

        `values` are shaped and aligned like the labels. In the `hf` format those are not shifted, so the loss of a
        token stands at that token's own place. Raises `ValueError` for another shape.
        """
        is_trained, segment_ids = self._targets()
        if tuple(np.shape(values)) != is_trained.shape:
            raise ArgumentError(
                f"values must be shaped like the labels, {is_trained.shape}, not {tuple(np.shape(values))}. "
                "Losses against labels[:, 1:] need a first column of zeros"
            )
        return sums_by_group(values, is_trained, segment_ids, len(self._segments().rows))

    def last_by_segment(self, values: Any) -> Any:
        """Returns `values` at each segment's last token, where a reward model scores it. A tensor keeps its gradients.

        Raises `ValueError` unless the first two axes of `values` are those of the ids.
        """
        segment_ids = self._segment_ids()
        if tuple(np.shape(values))[:2] != segment_ids.shape:
            raise ArgumentError(
                f"values must be shaped like the ids, {segment_ids.shape}, not {tuple(np.shape(values))}"
            )
        return values[to_device_of(values, (segment_ids >= 0) & (segment_ids != shift_left(segment_ids, -1)))]

    @checked_kwargs()
    def loss_weights(self, by: LossWeighting = "token") -> Any:
        """Returns a weight for each label. Over all ranks and micro-batches of the step they add up to 1.

        Each target of a segment that has n of them counts 1 by `"token"`, 1/n by `"sample"` and 1/√n by `"sqrt"`.
        DDP averages the ranks' gradients, so there multiply the loss by the world size.

        Raises `ValueError` if other tokens are trained than the loader made, since no rank knows the others' changes.
        """
        power = WEIGHT_POWERS[choice("by", by, LossWeighting)]
        is_trained, segment_ids = self._targets()
        own_counts = self._segments().targets
        if not np.array_equal(np.bincount(segment_ids[is_trained], minlength=len(own_counts)), own_counts):
            raise ArgumentError(
                "the labels have been changed to train other tokens, so the weights would not add up to 1. "
                "Take the weights first, or count with sum_by_segment and add up the ranks' counts"
            )
        all_counts = self._accounts.segment_targets
        total = (all_counts[all_counts > 0] ** (1 - power)).sum()
        weights = np.zeros(is_trained.shape, np.float32)
        weights[is_trained] = own_counts[segment_ids[is_trained]] ** -power / total
        return self._to_device_of_ids(weights)

    @checked_kwargs()
    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Returns a batch of these rows whose fields are tensors on `device`."""
        fields = as_tensors(self)
        for name, value in fields.items():
            if hasattr(value, "to"):
                fields[name] = value.to(device, non_blocking=non_blocking)
        return self.with_fields(fields)

    def micro_batches(self, size: int) -> list["Batch"]:
        """Returns batches of `size` rows each.

        Fields that were added or replaced are divided too, if they have a value for each token, row or segment.
        Raises `ValueError` for any other, and unless `size` divides this rank's rows.
        """
        count = len(self.rows.ends)
        if count % integer("size", size, minimum=1):
            raise ArgumentError(f"size {size} must divide this rank's {count} rows")
        shown = self._shown_rows()
        built = shown.fields(self.style, self.is_token)
        slicing.refuse_changed_boundaries(self, built)
        has_own_fields = not self.keys() <= built.keys()
        segment_rows = self._segments().rows if has_own_fields else np.zeros(0, np.int64)
        sizes = slicing.Sizes(shown.shape, count, len(segment_rows))

        micro_batches = []
        for first in range(0, count, size):
            micro = Batch._of(
                self.rows.part(first, size), self.style, self.step, self._accounts, self._first_row + first
            )
            rows = slice(first, first + size)
            segments = slice(*segment_rows.searchsorted([rows.start, rows.stop]))
            micro._take_fields(self, sizes, slicing.Part(self._tokens_of(rows), rows, segments))
            micro_batches.append(micro)
        return micro_batches

    def _tokens_of(self, rows: slice) -> tuple[slice, slice]:
        """Returns where these rows lie in a field that is shaped like the ids."""
        if not self.style.padding_free:
            return rows, slice(None)
        ends = self.rows.ends
        return slice(None), slice(int(ends[: rows.start].sum()), int(ends[: rows.stop].sum()))

    def _take_fields(self, whole: "Batch", sizes: slicing.Sizes, part: slicing.Part) -> None:
        """Replaces this micro-batch's fields, which are newly built, by its part of those that `whole` has now."""
        built = dict(self)
        self.clear()
        for name, value in dict.items(whole):
            if name in BOUNDARY_FIELDS and name in built:
                self[name] = to_device_of(value, as_array(built[name])) if hasattr(value, "shape") else built[name]
                continue
            self[name] = slicing.part_of(name, value, sizes, part)
            is_only_padding = self.style.padding_free and not self.rows.ends.any()
            if is_only_padding and slicing.shape_of(value)[:2] == sizes.tokens:
                own = as_array(built[name]) if name in built else None
                self[name] = slicing.padded(self[name], own, self._shown_rows().seq_len)

    @checked_kwargs()
    def context_slice(self, rank: int, size: int, layout: ContextLayout = "contiguous") -> dict[str, Any]:
        """Returns one of `size` parts of every row, for context parallelism.

        A slice cannot shift its own labels, so in the `hf` format it also has `shift_labels`. The segment lengths
        stay those of the whole rows. Fields that were added or replaced are cut too, if they are shaped like the ids.

        `"zigzag"` is Megatron's layout, which evens out the work of causal attention: of `2 * size` parts, a rank
        gets one from each end. `"zigzag-documents"` does so within each document, as Megatron's packed fine-tuning
        does. It needs rows packed with `align=2 * size`.

        Raises `ValueError` if a row or a field cannot be cut into equal parts.
        """
        if self.style.tree_mask:
            raise ArgumentError("context_slice would part replies from their shared prefix. Pack without share_prefix")
        size = integer("size", size, minimum=1)
        rank = integer("rank", rank, maximum=size - 1)
        choice("layout", layout, ContextLayout)
        part_count = slicing.count_parts(size, layout)

        rows = self._shown_rows()
        fields = dict(self)
        token_fields = [name for name, value in self.items() if slicing.has_token_values(name, value, rows.shape)]
        if self.style.padding_free and rows.seq_len % part_count:
            slicing.refuse_changed_boundaries(self, rows.fields(self.style, self.is_token))
            rows = rows.padded_to_multiple(part_count)
            built = rows.fields(self.style, self.is_token)
            for name in token_fields:
                fields[name] = slicing.padded(self[name], built.get(name), rows.seq_len)
            for name in (self.keys() & built.keys()).difference(token_fields):
                fields[name] = to_device_of(self[name], built[name])
        if self.style.format == "hf" and "shift_labels" not in fields:
            labels = fields.get("labels", self._to_device_of_ids(rows.arrays[1]))
            fields["shift_labels"] = extended(labels[:, 1:], np.full((len(labels), 1), IGNORE_INDEX))
            token_fields.append("shift_labels")

        columns = slicing.context_columns(rows, rank, size, layout)
        return fields | {name: slicing.at_columns(fields[name], columns) for name in token_fields}


def _described(value: Any) -> str:
    """Returns a field in a few words, and does not build a deferred mask."""
    if not hasattr(value, "shape"):
        return reprlib.repr(value)
    kind = getattr(value, "dtype", "mask")
    device = f" on {value.device}" if is_tensor(value) else ""
    return f"{kind} {tuple(value.shape)}{device}"


class _BatchOfTrees(DictWithDeferredMask, Batch):
    """A batch whose `attention_mask` is built when it is read."""

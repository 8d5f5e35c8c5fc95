"""Makes a transformers model take packed rows exactly, at the cost of their documents alone."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._load.rows import BOUNDARY_FIELDS
from .._util.arguments import require
from .._util.keywords import takes
from .._util.notices import warn
from .._util.tensors import as_array, is_tensor, like
from ..errors import ArgumentTypeError
from . import joined_call, models
from .joined_call import JoinedCall, Parts
from .layout import Layout, looks_like_padding, starts_a_document
from .proof import Verdict, prove
from .separation import ONE_IN_A_ROW, mismatch

ATTRIBUTE = "_tokpack_preparation"
CACHES = ("cache", "past_key_values", "cache_params")

Model = TypeVar("Model")


@takes()
def prepare(model: Model) -> Model:
    """Makes a transformers model take packed rows exactly, at the cost of their documents alone, and returns it.

    Attention then stays within each document and needs no mask. Convolutions and recurrent layers start anew at each
    document. Padding is left out, so it takes no time and has no part in an expert model's auxiliary loss.

    At its first packed call, the model is compared with itself on a few small documents. If it cannot be made to agree,
    it runs as it did, with a warning that says why. If its documents would then be wrong, that call raises
    `MismatchError`. Any other call, as for generation or on a padded batch, runs the model's own code.

    `hf.Trainer`, `hf.loss`, `hf.log_probs` and `hf.rewards` call this for you. Calling it again changes nothing.

    Args:
        model: One of transformers' models, perhaps within PEFT, DDP, FSDP or `torch.compile`. Any other module is
            returned as it is.
    """
    if not isinstance(model, require("torch", "torch").nn.Module):
        raise ArgumentTypeError(f"model must be a PyTorch module, as from from_pretrained, not {type(model).__name__}")
    nested = models.nested_models(model)
    if not nested:
        return model
    preparation = of_model(model) or Preparation()
    backbones = [each for each in nested[:-1] if not _has_head(each)] + nested[-1:]
    # PEFT calls its model's `forward` directly, past any hook on that model.
    adapters = [module for module in model.modules() if hasattr(type(module), "get_base_model")]
    for module in [*adapters, *nested]:
        if ATTRIBUTE in vars(module):
            continue
        setattr(module, ATTRIBUTE, preparation)
        if module in backbones:
            module.forward = _BackboneForward(module, preparation)
        else:
            module.register_forward_pre_hook(preparation.before_outer_call, with_kwargs=True)
            module.register_forward_hook(preparation.after_outer_call, always_call=True)
    return model


def _has_head(model: Any) -> bool:
    return model.get_output_embeddings() is not None or "For" in type(model).__name__


def of_model(model: Any) -> "Preparation | None":
    """Returns the preparation of a model, if it has one."""
    return next((vars(module)[ATTRIBUTE] for module in model.modules() if ATTRIBUTE in vars(module)), None)


class PackedRows(NamedTuple):
    """What is known of the rows of a call."""

    layout: Layout
    must_separate: bool
    """Whether to refuse a model that would get documents wrong which share a row."""


class Preparation:
    """What the modules of one prepared model share. A copy of the model has its own."""

    def __init__(self) -> None:
        self.parts = Parts()
        self.refuses_leaks = True
        self.is_in_backbone = False
        self.verdicts: dict[tuple[Any, ...], Verdict] = {}
        # The rows as a caller has described them, and as the labels of the outermost model's call show them.
        self._given: PackedRows | None = None
        self._seen: PackedRows | None = None

    @contextlib.contextmanager
    def expecting(self, rows: PackedRows) -> Iterator[None]:
        """Describes the rows of the call to come, for a caller that knows their padding."""
        with models.replaced(self, "_given", rows):
            yield

    def before_outer_call(self, module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Finds the padding, since the backbone will not get the labels. Some do not even get the positions."""
        self._seen = None
        if keywords.get("position_ids") is None or not _may_be_packed(keywords):
            return None
        self._seen = self._given or _rows_in({"input_ids": arguments[0]} | keywords if arguments else keywords)
        if self._seen is None:
            return None
        # An auxiliary loss would count by that mask, which no longer fits.
        return arguments, {name: value for name, value in keywords.items() if name != "attention_mask"}

    def after_outer_call(self, module: Any, arguments: Any, outputs: Any) -> None:
        self._seen = None

    def may_have_rows(self, keywords: Mapping[str, Any]) -> bool:
        """Returns whether a call of the backbone is worth a closer look. This much `torch.compile` can trace."""
        has_positions = keywords.get("position_ids") is not None or self._given is not None or self._seen is not None
        return has_positions and not self.is_in_backbone and _may_be_packed(keywords)

    def rows_of(self, inputs: Mapping[str, Any]) -> PackedRows | None:
        """Returns the packed rows of a call of the backbone, or None if it is any other call."""
        known = self._given or self._seen
        tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        if known is not None and tokens.shape[:2] == known.layout.shape and _has_only_text(inputs, known.layout.shape):
            return known
        return _rows_in(inputs)


def _may_be_packed(keywords: Mapping[str, Any]) -> bool:
    """Returns false for generation, for a mask of the caller's own making, and where attention's weights are wanted."""
    mask = keywords.get("attention_mask")
    has_own_mask = mask is not None and getattr(mask, "ndim", None) != 2
    has_cache = any(keywords.get(name) is not None for name in CACHES)
    return not (has_own_mask or has_cache or keywords.get("output_attentions"))


def _has_only_text(inputs: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Returns whether a call has no images or the like, and no mask that hides a token."""
    mask = inputs.get("attention_mask")
    arrays = [value for value in inputs.values() if is_tensor(value) and value.ndim > 1]
    return all(value.shape[:2] == shape for value in arrays) and (mask is None or bool((mask == 1).all()))


@models.uncompiled
def _rows_in(inputs: Mapping[str, Any]) -> PackedRows | None:
    """Returns the packed rows that a model's arguments show, or None if they show none."""
    position_ids = inputs.get("position_ids")
    if position_ids is None or position_ids.ndim != 2 or not _has_only_text(inputs, position_ids.shape):
        return None
    positions = as_array(position_ids)
    starts = starts_a_document(positions)
    if "cu_seq_lens_q" not in inputs and not starts[:, 1:].any():
        return None
    labels = inputs.get("labels")
    is_padding = looks_like_padding(inputs.get("input_ids"), positions, labels)
    # Without labels that is a guess, too weak to leave any token out.
    is_token = np.ones_like(is_padding) if labels is None else ~is_padding
    shares_rows = bool((starts & ~is_padding)[:, 1:].any())
    return PackedRows(Layout(positions, is_token, position_ids.device), shares_rows)


class _BackboneForward:
    """Stands in for the `forward` of a model's backbone, which is all of it but the head."""

    def __init__(self, backbone: Any, preparation: Preparation) -> None:
        self.__wrapped__: Callable[..., Any] = backbone.forward
        self._backbone = backbone
        self._preparation = preparation

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        planned = self._plan(arguments, keywords) if self._preparation.may_have_rows(keywords) else None
        if planned is None:
            return self.__wrapped__(*arguments, **keywords)
        call, inputs = planned
        with models.replaced(self._preparation, "is_in_backbone", True):
            return self.__wrapped__(**inputs) if call is None else call.run(self.__wrapped__, inputs)

    @models.uncompiled
    def _plan(self, arguments: Any, keywords: dict[str, Any]) -> tuple[JoinedCall | None, dict[str, Any]] | None:
        """Returns how to run a packed call, and its arguments by name. Raises `MismatchError` if it would be wrong."""
        inputs = dict(zip(inspect.signature(self.__wrapped__).parameters, arguments, strict=False)) | keywords
        rows = self._preparation.rows_of(inputs) if _may_be_packed(inputs) else None
        if rows is None:
            return None
        verdict = self._verdict(rows)
        if verdict.strategy is not None:
            return JoinedCall(self._backbone, self._preparation.parts, rows.layout, verdict.strategy), inputs

        inputs |= {"use_cache": False, "attention_mask": None}
        if verdict.own_fault and rows.must_separate and self._preparation.refuses_leaks:
            raise mismatch(
                verdict.own_fault,
                f"tokpack.hf.prepare cannot change that for {type(self._backbone).__name__}, since on a joined row "
                f"{verdict.obstacle}. So {ONE_IN_A_ROW}",
            )
        if rows.layout.shares_rows:
            return None, inputs
        # With one document in each row it is a padded batch, which any model takes.
        inputs = {name: value for name, value in inputs.items() if name not in {*BOUNDARY_FIELDS, "position_ids"}}
        is_kept = like(rows.layout.tensor("bounds", rows.layout.device), rows.layout.is_kept)
        return None, inputs | {"attention_mask": is_kept.long()}

    def _verdict(self, rows: PackedRows) -> Verdict:
        """Proves the model once for each device, type and attention that it is used with."""
        preparation = self._preparation
        backbone = self._backbone
        weight = next(weight for weight in backbone.parameters() if weight.is_floating_point())
        setting = (
            rows.layout.device.type,
            models.computing_dtype(weight),
            models.config_of(backbone)._attn_implementation,
        )
        known = preparation.verdicts.get(setting)
        if known is not None and known.strategy is None:
            return known
        # A library of kernels may have replaced some layers' `forward` since.
        if preparation.parts.wrap(backbone):
            preparation.verdicts.clear()
        if setting in preparation.verdicts:
            return preparation.verdicts[setting]

        with models.replaced(preparation, "is_in_backbone", True):
            verdict = prove(backbone, self.__wrapped__, preparation.parts, rows.layout.device)
        preparation.verdicts[setting] = verdict
        if verdict.strategy is None:
            joined_call.unwrap(backbone)
        if verdict.obstacle and not verdict.own_fault:
            warn(
                f"tokpack.hf.prepare leaves the attention of {type(backbone).__name__} as it is, since without its "
                f"mask {verdict.obstacle}. The results are exact, but a micro-batch may cost the square of its tokens"
            )
        return verdict

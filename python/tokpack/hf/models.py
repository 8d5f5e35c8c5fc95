"""What a transformers model is made of, and how to run it on a batch, under any wrapper such as DDP."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from .._pack.formats import Mask
from .._util.arguments import require
from .._util.tensors import as_tensors, is_tensor, like
from ..errors import ArgumentError


def accepts(model: Any, keyword: str) -> bool:
    """Returns whether the model's `forward` takes that keyword."""
    while hasattr(model, "module"):
        model = model.module
    parameters = inspect.signature(model.forward).parameters
    return keyword in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values())


def has_convolutions(model: Any) -> bool:
    """Returns whether the model mixes neighbouring tokens outside attention, as all recurrent hybrids do."""
    return any(isinstance(module, require("torch", "torch").nn.Conv1d) for module in model.modules())


def config_of(model: Any) -> Any:
    """Returns the configuration of a transformers model's text part, or None."""
    configs: Iterator[Any] = (getattr(module, "config", None) for module in model.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)


def inputs_for(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the batch on the model's device and without its labels. It asks for no cache, unless the batch does."""
    weight = next(model.parameters())
    inputs = {
        name: value.to(weight.device) if hasattr(value, "to") else value
        for name, value in as_tensors(batch).items()
        if name not in ("labels", "shift_labels")
    }
    if config_of(model) is not None and accepts(model, "use_cache"):
        inputs.setdefault("use_cache", False)
    return with_mask_in_type_of(model, inputs)


def with_mask_in_type_of(model: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Gives an additive mask the type of the model's weights, which attention kernels insist on."""
    mask = fields.get("attention_mask")
    if mask is None or not is_tensor(mask) or not mask.is_floating_point():
        return fields
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    return fields | {"attention_mask": mask.to(dtype)}


def without_ddp(model: Any) -> Any:
    is_wrapped = isinstance(model, require("torch", "torch").nn.parallel.DistributedDataParallel)
    return model.module if is_wrapped else model


def token_outputs(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Runs the model, and returns its logits for each token, or else its hidden states."""
    return _around_the_score_head(model, inputs)[0]


def token_scores(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Runs a sequence classifier, and returns a score for each token, where it would give one for each row."""
    return _around_the_score_head(model, inputs)[1]


def _around_the_score_head(model: Any, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns what goes into a sequence classifier's head and what comes out, or any other model's output twice."""
    classifiers = [each for each in model.modules() if type(each).__name__.endswith("ForSequenceClassification")]
    if not classifiers:
        states = scores = _main_output(model(**inputs))
    elif hasattr(classifiers[-1], "score"):
        seen = []
        hook = classifiers[-1].score.register_forward_hook(lambda head, given, made: seen.append((given[0], made)))
        with hook, _with_a_pad_id(config_of(model)):
            model(**inputs)
        [(states, scores)] = seen
    else:
        raise ArgumentError("only a decoder with a `score` head can score packed rows. For others, use store.to_hf()")
    if states.ndim != 3 or states.shape[:2] != inputs["input_ids"].shape:
        raise ArgumentError(f"the model must return logits or hidden states for each token, not {tuple(states.shape)}")
    return states, scores


@contextlib.contextmanager
def _with_a_pad_id(config: Any) -> Iterator[None]:
    """Without one, a classifier refuses several rows, for the sake of a result that is not used here."""
    own = config.pad_token_id
    config.pad_token_id = -1 if own is None else own
    try:
        yield
    finally:
        config.pad_token_id = own


def logits_at(model: Any, inputs: Mapping[str, Any], is_wanted: Mask) -> Any:
    """Runs a language model, and returns the logits of the wanted tokens, as `[tokens, vocabulary]`.

    A transformers model's head gets only those tokens, since the others' logits would take most of the memory.
    """
    heads = (each.get_output_embeddings() for each in model.modules() if hasattr(each, "get_output_embeddings"))
    head = next((head for head in heads if head is not None), None)
    if head is None and config_of(model) is not None:
        raise ArgumentError("this model has no language-model head. Load it with AutoModelForCausalLM")
    if head is None:
        outputs = token_outputs(model, inputs)
        return outputs[like(outputs, is_wanted)]

    def select(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        states, *others = arguments
        return states[like(states, is_wanted)][None], *others

    with head.register_forward_pre_hook(select):
        logits = _main_output(model(**inputs))
    # Some models use the head's weights without calling it.
    return logits[like(logits, is_wanted)] if logits.shape[:2] == is_wanted.shape else logits[0]


def _main_output(result: Any) -> Any:
    if is_tensor(result):
        return result
    return result["logits"] if isinstance(result, Mapping) and "logits" in result else result[0]

"""What `hf.Trainer` saves in a checkpoint and loads from it, beyond what transformers does."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._util.arguments import require
from .._util.notices import warn
from ..adapters import Feed
from ..errors import MismatchError

STATE_FILE = "tokpack_loader.json"
TRAINER_STATE_FILE = "trainer_state.json"


def save_state(state: Mapping[str, Any], checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / STATE_FILE).write_text(json.dumps(state))


def load_state(feed: Feed, checkpoint: Path) -> None:
    """Raises `MismatchError` if the checkpoint has no state, or one from other data."""
    path = checkpoint / STATE_FILE
    try:
        feed.resume(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise MismatchError(
            f"{checkpoint} has no {STATE_FILE}, so tokpack.hf.Trainer did not save it. "
            "To go on from its weights with the loader where it stands, set ignore_data_skip=True",
            path=path,
            reason="other_data",
        ) from None
    except ValueError as error:
        raise MismatchError(
            f"{path} is damaged ({error}). Load an earlier checkpoint", path=path, reason="damaged"
        ) from None
    except MismatchError as error:
        raise MismatchError(f"{checkpoint}: {error}", path=path, reason=error.reason) from None


def trained_steps(checkpoint: Path) -> int:
    """Raises `MismatchError` if the checkpoint was not finished. transformers writes this file of it last."""
    try:
        return int(json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())["global_step"])
    except (FileNotFoundError, ValueError):
        raise MismatchError(
            f"{checkpoint} has no whole {TRAINER_STATE_FILE}, as when a job is killed while it saves. "
            "Resume from an earlier checkpoint or, if there is none, train without resume_from_checkpoint",
            path=checkpoint,
            reason="damaged",
        ) from None


def last_finished(output_dir: Path) -> str | None:
    """Returns the latest checkpoint that was saved to its end. Raises `MismatchError` if there are only others."""
    numbered = [path for path in output_dir.glob("checkpoint-*/") if path.name.partition("-")[2].isdecimal()]
    latest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    for checkpoint in latest_first:
        try:
            trained_steps(checkpoint)
        except MismatchError:
            if checkpoint == latest_first[-1]:
                raise
            warn(f"{checkpoint} was not saved to its end, so training resumes from an earlier checkpoint")
        else:
            return str(checkpoint)
    return None


def load_converted_weights(model: Any, checkpoint: Path) -> bool:
    """Loads a checkpoint whose weights have other names than the model's. Returns false, and loads nothing, otherwise.

    transformers saves such weights as an expert model's in their publisher's form, and only `from_pretrained` turns
    them back. Its `Trainer` does not, and would go on with the experts that the run began with.
    """
    if not isinstance(model, require("transformers", "trainer").PreTrainedModel):
        return False
    saved_names = set()
    for file in checkpoint.glob("model*.safetensors"):
        with require("safetensors", "trainer").safe_open(file, "pt") as weights:
            saved_names.update(weights.keys())
    if saved_names <= model.state_dict().keys():
        return False
    saved = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(saved.state_dict())
    return True

"""Loads a tokenizer, and the settings that lie beside its `tokenizer.json`."""

import json
import os
from pathlib import Path
from typing import Any

from . import _hub, _native
from ._arguments import StrPath, integer
from .errors import TokenizerError

MAIN_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
SIDE_FILES = [
    CONFIG_FILE,
    "special_tokens_map.json",
    "config.json",
    TEMPLATE_FILE,
    "additional_chat_templates/*.jinja",
]


class Tokenizer:
    """`source` is a Hub name, a folder, a `tokenizer.json` or a loaded tokenizer object."""

    def __init__(self, source: Any) -> None:
        is_place = isinstance(source, str | os.PathLike)
        self.name = os.fspath(source) if is_place else getattr(source, "name_or_path", "") or type(source).__name__
        self.files = _read_place(source) if is_place else _serialize(source)
        self.fingerprint = _native.fingerprint(self.files[MAIN_FILE])
        try:
            self.native = _native.Tokenizer(self.files[MAIN_FILE])
        except TokenizerError as error:
            raise TokenizerError(f"{self.name}: {error}. Pass a tokenizer.json that Hugging Face can load") from None
        self.config = self._settings(CONFIG_FILE)
        if "added_tokens_decoder" not in self.config:
            self.config |= self._settings("special_tokens_map.json")

    def _settings(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get(file, "{}")))
        except (ValueError, TypeError) as error:
            raise TokenizerError(f"{self.name}: {file} is not a JSON object ({error}). Fetch it again") from None

    @property
    def special_tokens(self) -> dict[str, str]:
        """By their names in the config, such as `eos_token`."""
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _special_id(self, role: str) -> int | None:
        if (token := self.special_tokens.get(f"{role}_token")) is not None:
            return self.native.token_id(token)
        listed = self._settings("config.json").get(f"{role}_token_id")
        first = listed[0] if isinstance(listed, list) and listed else listed
        return first if isinstance(first, int) and 0 <= first < self.native.vocab_size else None

    def chat_templates(self, chosen: StrPath | None) -> dict[str, str]:
        """Templates by name. `chosen`, which is a name, a file's path or a template's text, is then the only one."""
        files = {path: text for path, text in self.files.items() if path.endswith(".jinja")}
        listed = self.config.get("chat_template") or []
        if files:
            own = {
                "default" if path == TEMPLATE_FILE else Path(path).stem: _template_text(path, text)
                for path, text in files.items()
            }
        else:
            own = (
                {"default": listed} if isinstance(listed, str) else {each["name"]: each["template"] for each in listed}
            )
        if chosen is None:
            return {name: own[name] for name in sorted(own)}
        if isinstance(chosen, str) and (chosen in own or "{{" in chosen or "{%" in chosen):
            return {"default": own.get(chosen, chosen)}
        try:
            return {"default": _template_text(chosen, Path(chosen).expanduser().read_bytes())}
        except OSError as error:
            raise TokenizerError(
                f"the chat template {os.fspath(chosen)!r} cannot be read ({error.strerror}). "
                f"Pass a file, a template's text, or one of the tokenizer's own: {sorted(own)}"
            ) from None

    def vocabulary(self, eos: bool | str | int) -> dict[str, Any]:
        """What a store records of the ids. `eos` may name the EOS token or give its id."""
        if isinstance(eos, bool):
            eos_id = self._special_id("eos")
        elif not isinstance(eos, str):
            eos_id = integer("eos", eos, most=self.native.vocab_size - 1)
        elif (eos_id := self.native.token_id(eos)) is None:
            raise TokenizerError(f"{self.name} has no token {eos!r}. Spell `eos` as in its tokenizer.json")
        size, pad_id = self.native.vocab_size, self._special_id("pad")
        return {"size": size, "eos_id": eos_id, "pad_id": pad_id, "tokenizer": self.fingerprint}


def _template_text(path: StrPath, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise TokenizerError(f"the chat template {os.fspath(path)} is not UTF-8. Save it as UTF-8") from None


def read_folder(folder: Path) -> dict[str, bytes]:
    paths = [folder / MAIN_FILE, *(path for pattern in SIDE_FILES for path in sorted(folder.glob(pattern)))]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _read_place(place: str | os.PathLike[str]) -> dict[str, bytes]:
    path = Path(os.path.expanduser(place))
    if not path.exists():
        if not isinstance(place, str) or place.startswith((".", "/", "~")) or place.endswith(".json"):
            raise TokenizerError(f"the tokenizer {path} does not exist. Check the path")
        path = _hub.tokenizer_folder(place, [MAIN_FILE, *SIDE_FILES])
    try:
        if path.is_dir():
            return read_folder(path)
        return read_folder(path.parent) if path.name == MAIN_FILE else {MAIN_FILE: path.read_bytes()}
    except FileNotFoundError as error:
        cure = "Make one with transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        raise TokenizerError(f"{place} has no {Path(error.filename).name}. {cure}") from None
    except OSError as error:
        raise TokenizerError(f"the tokenizer {place} cannot be read: {error}") from None


def _serialize(loaded: Any) -> dict[str, bytes]:
    backend = getattr(loaded, "backend_tokenizer", loaded)
    if not hasattr(backend, "to_str"):
        raise TypeError(
            "tokenizer must be a Hub name, a folder, a tokenizer.json, a tokenizers.Tokenizer or a transformers "
            f"tokenizer that is backed by one, not {type(loaded).__name__}"
        )
    named = getattr(loaded, "special_tokens_map", {})
    config: dict[str, Any] = {name: str(token) for name, token in named.items() if name.endswith("_token")}
    if template := getattr(loaded, "chat_template", None):
        is_one = isinstance(template, str)
        config["chat_template"] = template if is_one else [{"name": k, "template": v} for k, v in template.items()]
    # Calling a transformers tokenizer leaves that call's truncation and padding in its backend.
    definition = json.loads(backend.to_str())
    definition |= {setting: None for setting in ("truncation", "padding") if setting in definition}
    return {
        MAIN_FILE: json.dumps(definition, ensure_ascii=False).encode(),
        CONFIG_FILE: json.dumps(config, indent=2, sort_keys=True).encode(),
    }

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

    def __init__(self, source: Any, files: dict[str, bytes] | None = None) -> None:
        is_place = isinstance(source, str | os.PathLike)
        self.name = os.fspath(source) if is_place else getattr(source, "name_or_path", "") or type(source).__name__
        self.files = files or (_read_place(source) if is_place else _serialize(source))
        self._is_place = is_place and not files
        self.fingerprint = _native.fingerprint(self.files[MAIN_FILE])
        try:
            self.native = _native.Tokenizer(self.files[MAIN_FILE])
        except TokenizerError as error:
            raise TokenizerError(f"{self.name}: {error}. Pass a tokenizer.json that Hugging Face can load") from None
        self.config = self._settings(CONFIG_FILE)
        if "added_tokens_decoder" not in self.config:
            self.config |= self._settings("special_tokens_map.json")

    @classmethod
    def of(cls, source: Any) -> "Tokenizer":
        return source if isinstance(source, cls) else cls(source)

    def __reduce__(self) -> tuple[Any, ...]:
        place = os.path.abspath(self.name) if os.path.exists(self.name) else self.name
        return Tokenizer, (place, None if self._is_place else self.files)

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
        own: dict[str, Any]
        if files:
            own = {
                "default" if path == TEMPLATE_FILE else Path(path).stem: _template_text(path, text)
                for path, text in files.items()
            }
        elif isinstance(listed, list):
            own = {str(each.get("name")): each.get("template") for each in listed if isinstance(each, dict)}
        else:
            own = listed if isinstance(listed, dict) else {"default": listed}
        own = {name: source for name, source in own.items() if isinstance(source, str)}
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

    def template_tokens(self, eos: bool | str | int) -> dict[str, str]:
        """The special tokens as templates see them. Some tokenizers give BOS and EOS only as ids in `config.json`."""
        ids = {"bos_token": self._special_id("bos"), "eos_token": self.vocabulary(eos)["eos_id"]}
        known = {name: self.native.decode([id]) for name, id in ids.items() if id is not None}
        # A null in the tokenizer's own config means that there is none.
        tokens = {name: text for name, text in known.items() if name not in self.config} | self.special_tokens
        return tokens if isinstance(eos, bool) else tokens | {"eos_token": known["eos_token"]}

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
    definition = backend.to_str()
    if getattr(backend, "truncation", None) or getattr(backend, "padding", None):
        definition = json.dumps(
            json.loads(definition) | {"truncation": None, "padding": None}, ensure_ascii=False, separators=(",", ":")
        )
    return {
        MAIN_FILE: definition.encode(),
        CONFIG_FILE: json.dumps(config, indent=2, sort_keys=True).encode(),
    }

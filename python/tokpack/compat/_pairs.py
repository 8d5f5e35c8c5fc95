"""Runs one input through the pipeline, and writes a Megatron pair for each key."""

import contextlib
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from .. import _hub, _native, _opening
from .._arguments import require
from .._export import write_pair
from .._store import TokenStore
from .._tokenize import run_job
from .._tokenizer import Tokenizer
from ..errors import InputError, TokenizerError, TokenLossWarning

# What the originals change without counting it.
CHANGES = {
    "truncated": "texts were cut to max_sequence_length",
    "emptied_arguments": "tool calls had arguments that were no JSON object, and now have none",
    "null_contents": "messages had reasoning and no content, which is left empty",
    "replaced_surrogates": "lone surrogates became U+FFFD",
}
# What ModelOpt passes over. It stops at any other fault, and Megatron at all.
SKIPPED_BY_MODELOPT = ("invalid_json", "template_error", "bad_chat")


def load_tokenizer(name: str, needs_eod: bool) -> tuple[Any, Tokenizer]:
    """With transformers, as the originals do: its classes can change ids."""
    try:
        auto = require("transformers", "hf").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise TokenizerError(f"the tokenizer {name!r} cannot be loaded: {str(error).splitlines()[0]}") from error
    if needs_eod and auto.eos_token_id is None:
        raise TokenizerError(f"{name} has no EOS token to end documents with. Leave out append_eod")
    return auto, Tokenizer.of(auto)


def write_pairs(inputs: Any, prefixes: list[str], dtype: str, sequences: dict[str, Any], **options: Any) -> int:
    """Returns the tokens of all keys. Pairs that this same call wrote before, from the same files, are kept."""
    marker = _hub.cache_home() / "tokpack/compat" / _native.fingerprint(os.fsencode(os.path.abspath(prefixes[0])))
    files = [f"{prefix}.{extension}" for prefix in prefixes for extension in ("bin", "idx")]
    settings = [
        _native.VERSION,
        dtype,
        sequences,
        {**options, "tokenizer": options["tokenizer"].files, "threads": None},
    ]
    has_template = bool(options["tokenizer"].chat_templates(None))
    is_files = isinstance(inputs, list)

    def evidence() -> str:
        stats = map(os.stat, files + inputs)
        stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        return _native.fingerprint(json.dumps([settings, stamps], default=_native.fingerprint).encode())

    with contextlib.suppress(OSError, ValueError):
        made_from, tokens = marker.read_text().split()
        if is_files and made_from == evidence():
            print(f"{prefixes[0]} is up to date")
            return int(tokens)
    if any(map(os.path.exists, files)):
        print(f"{prefixes[0]} may be from other input or options, so it is written again")
    # It stays if the job is stopped, so that the same call goes on from there.
    scratch = Path(prefixes[0]).with_name(f".{Path(prefixes[0]).name}.tokpack")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TokenLossWarning)
        try:
            run_job(inputs, scratch, eos=False, drop_shorter_than=0, overwrite=True, _sequences=sequences, **options)
        except InputError as error:
            if "template_error" in str(error) and not has_template:
                raise TokenizerError("the records are chats, and the tokenizer has no chat template") from None
            raise
    store = _opening.open(scratch)
    _report(store, has_template)
    # An empty document ends each key's sequences.
    is_end = store.lengths == 0
    documents, keys = np.divmod(is_end.cumsum() - is_end, len(prefixes))
    for key, prefix in enumerate(prefixes):
        own = np.flatnonzero((keys == key) & ~is_end)
        write_pair(store.select(own), Path(prefix), dtype, documents[own].searchsorted(np.arange(documents[-1] + 2)))
    shutil.rmtree(scratch)
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text(f"{evidence()} {store.counts['tokens']}" if is_files else "")
    return int(store.counts["tokens"])


def _report(store: TokenStore, has_template: bool) -> None:
    skipped, counts = store.skipped(), store.counts
    for path, line, reason in skipped:
        if reason not in SKIPPED_BY_MODELOPT:
            raise InputError(f"{path}, line {line}: the record is unusable ({reason}). Check json_keys, or mend it")
        if reason == "template_error" and not has_template:
            raise TokenizerError(f"{path}, line {line} is a chat, and the tokenizer has no chat template")
    losses = [f"{counts[name]:,} {what}" for name, what in CHANGES.items() if name in counts]
    if skipped:
        places = ", ".join(f"{path}, line {line} ({reason})" for path, line, reason in skipped[:10])
        losses.append(f"{len(skipped):,} of {counts['records']:,} records were left out: {places}")
    if losses:
        warnings.warn("; ".join(losses), TokenLossWarning, stacklevel=4)

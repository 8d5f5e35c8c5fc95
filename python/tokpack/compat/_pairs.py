"""Runs one input through the pipeline, and writes a Megatron pair for each key."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from .. import _native
from .._export.places import Place
from .._export.writers import write_pair
from .._store import opening
from .._store.store import TokenStore
from .._tokenize.running import run_job
from .._tokenize.tokenizer import Tokenizer
from .._util.arguments import require
from .._util.atomic import atomic_write
from .._util.notices import warn
from .._util.storage import cache_folder
from ..errors import InputError, RecordReason, TokenizerError, TokenLossWarning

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
    """Loads a tokenizer with transformers, as the originals do: its classes can change ids."""
    try:
        auto = require("transformers", "hf").AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise TokenizerError(
            f"the tokenizer {name!r} cannot be loaded: {str(error).splitlines()[0]}", path=name, reason="not_found"
        ) from error
    if needs_eod and auto.eos_token_id is None:
        raise TokenizerError(
            f"{name} has no EOS token to end documents with. Leave out append_eod", path=name, reason="needs_option"
        )
    return auto, Tokenizer.of(auto)


def write_pairs(inputs: Any, prefixes: list[str], dtype: str, sequences: dict[str, Any], **options: Any) -> int:
    """Writes a `.bin` and `.idx` at each prefix, unless they are up to date, and returns how many tokens they hold."""
    marker = cache_folder() / "compat" / _native.fingerprint(os.fsencode(os.path.abspath(prefixes[0])))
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
        run_job(inputs, scratch, eos=False, drop_shorter_than=0, overwrite=True, drop_in=sequences, **options)
    store = opening.open(scratch)
    _report(store, has_template)
    # An empty document ends each key's sequences.
    is_end = store.lengths == 0
    documents, keys = np.divmod(is_end.cumsum() - is_end, len(prefixes))
    for key, prefix in enumerate(prefixes):
        own = np.flatnonzero((keys == key) & ~is_end)
        marks = documents[own].searchsorted(np.arange(documents[-1] + 2))
        write_pair(store.select(own), Place(Path(prefix), replaces=True), dtype, marks)
        # The originals write over a prefix whatever lies beside it.
        if Path(prefix, "cache").exists():
            warn(f"Megatron would reuse the indices in {Path(prefix, 'cache')} for the new tokens. Delete them")
    shutil.rmtree(scratch)
    with contextlib.suppress(OSError), atomic_write(marker) as draft:
        draft.write_text(f"{evidence()} {store.counts['tokens']}" if is_files else "")
    return store.counts["tokens"]


def _report(store: TokenStore, has_template: bool) -> None:
    """Raises for a record at which the original would stop, and warns of all that was changed or left out."""
    skipped = store.skipped()
    counts: Mapping[str, Any] = store.counts
    for path, line, reason in skipped:
        if reason not in SKIPPED_BY_MODELOPT:
            raise InputError(
                f"{path}, line {line}: the record is unusable ({reason}). Check json_keys, or fix it",
                path=path,
                line=line,
                reason=cast(RecordReason, reason),
            )
        if reason == "template_error" and not has_template:
            raise TokenizerError(
                f"{path}, line {line} is a chat, and the tokenizer has no chat template",
                path=path,
                line=line,
                reason="no_chat_template",
            )
    losses = [f"{counts[name]:,} {what}" for name, what in CHANGES.items() if name in counts]
    if skipped:
        examples = ", ".join(f"{path}, line {line} ({reason})" for path, line, reason in skipped[:10])
        losses.append(f"{len(skipped):,} of {counts['records']:,} records were left out: {examples}")
    if losses:
        warn("; ".join(losses), TokenLossWarning)

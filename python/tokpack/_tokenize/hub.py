"""A tokenizer's folder from its name on the Hugging Face Hub."""

import contextlib
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from .. import _native
from .._util.atomic import atomic_write
from .._util.notices import log
from .._util.storage import cache_folder, cache_home
from ..errors import TokenizerError

TIMEOUT_SECONDS = 10
DECISIVE_FILES = ("tokenizer_config.json", "chat_template.jinja")


def tokenizer_folder(name: str, revision: str | None, main_files: Sequence[str], side_files: Sequence[str]) -> Path:
    """Returns the folder of one commit in the Hub's cache, which is named after that commit.

    It has the first of `main_files` that the repository has, and all that match `side_files`. The Hub is not asked
    if it has already told tokpack which those are: importing its client would take longer than most jobs.
    """
    cached = _cached_snapshot(name, revision)
    request = _native.fingerprint("\n".join([*main_files, *side_files]).encode())
    with contextlib.suppress(OSError, ValueError):
        if cached and all((cached / file).exists() for file in _listing(cached, request).read_text().splitlines()):
            return cached
    try:
        files = _files_on_hub(name, revision)
    except Exception as error:  # The client raises its own errors, its HTTP library's and ValueError.
        if not cached or not any((cached / file).exists() for file in main_files):
            raise _unavailable(name, revision, error) from error
        if not _is_known_to_be_whole(cached):
            if _is_busy(error):
                raise TokenizerError(
                    f"the Hugging Face Hub is busy ({_cause(error)}), and the cached copy of {name} may lack its "
                    "special tokens and chat template. Run again later",
                    path=name,
                    reason="unreadable",
                ) from error
            log(f"the Hub does not answer, and the cached copy of {name} may lack its special tokens and chat template")
        # It is not remembered, since the cache may hold only some of the files.
        return cached
    main = next((file for file in main_files if file in files), None)
    if main is None:
        raise TokenizerError(
            f"{name} on the Hugging Face Hub has no tokenizer: none of {', '.join(main_files)}",
            path=name,
            reason="not_found",
        )
    wanted = [main, *(file for pattern in side_files for file in fnmatch.filter(files, pattern) if file != main)]
    folder = _download(name, revision, wanted)
    # Ranks start together, and none may read half a list.
    with contextlib.suppress(OSError), atomic_write(_listing(folder, request)) as draft:
        draft.write_text("\n".join(wanted))
    return folder


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    home = os.environ.get("HF_HOME") or cache_home() / "huggingface"
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    cache = Path(named or Path(home, "hub")).expanduser()
    repository = cache / ("models--" + name.replace("/", "--"))
    commit = revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text()
    return repository / "snapshots" / commit if commit.isalnum() else None


def _is_known_to_be_whole(snapshot: Path) -> bool:
    """Whether the cache has each file that decides special tokens and chats, or knows that the commit has none."""
    absent = snapshot.parent.parent / ".no_exist" / snapshot.name
    return all((snapshot / name).exists() or (absent / name).exists() for name in DECISIVE_FILES)


def _is_busy(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 429 or status >= 500


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _listing(snapshot: Path, request: str) -> Path:
    """Returns the file that lists what a commit has of the files that are asked for."""
    return cache_folder() / "hub-files" / f"{snapshot.name}-{request}"


def _files_on_hub(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import model_info

    return [file.rfilename for file in model_info(name, revision=revision, timeout=TIMEOUT_SECONDS).siblings or []]


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(name, files[0], revision=revision)).parent
        # The folder is named after its commit, so all files are of that one, even if the branch moves meanwhile.
        for file in files[1:]:
            hf_hub_download(name, file, revision=folder.name)
    except Exception as error:  # As above.
        raise _unavailable(name, revision, error) from error
    return folder


def _unavailable(name: str, revision: str | None, error: Exception) -> TokenizerError:
    cure = "Run again later" if _is_busy(error) else "Check the name; for a gated model, run `hf auth login`"
    at_revision = f" at the revision {revision!r}" if revision else ""
    return TokenizerError(
        f"the tokenizer {name!r} is not a file or folder, and cannot be fetched from the Hugging Face Hub{at_revision} "
        f"({_cause(error)}). {cure}",
        path=name,
        reason="not_found",
    )

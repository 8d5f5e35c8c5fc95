"""A tokenizer's folder from its name on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path

from .errors import TokenizerError


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def tokenizer_folder(name: str, patterns: list[str]) -> Path:
    """Downloads the files, unless tokpack has done so before for the revision in the Hub's cache.

    Importing the Hub's client and asking for updates would take longer than most jobs.
    """
    home = os.environ.get("HF_HOME") or cache_home() / "huggingface"
    repository = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"), "models--" + name.replace("/", "--"))
    with contextlib.suppress(OSError, ValueError):
        folder = repository.expanduser() / "snapshots" / (repository.expanduser() / "refs/main").read_text()
        if all((folder / file).exists() for file in _listing(folder).read_text().splitlines()):
            return folder
    folder = _download(name, patterns)
    files = [str(file.relative_to(folder)) for pattern in patterns for file in folder.glob(pattern)]
    with contextlib.suppress(OSError):
        _listing(folder).parent.mkdir(parents=True, exist_ok=True)
        _listing(folder).write_text("\n".join(["tokenizer.json", *files]))
    return folder


def _listing(snapshot: Path) -> Path:
    return cache_home() / "tokpack/hub" / snapshot.name


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Silent(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Silent))
    except Exception as error:  # The client raises its own errors, its HTTP library's and ValueError.
        cause = str(error).strip().partition("\n")[0]
        raise TokenizerError(
            f"the tokenizer {name!r} is not a file or folder, and cannot be fetched from the Hugging Face Hub "
            f"({cause}). Check the name; for a gated model, run `hf auth login`"
        ) from error

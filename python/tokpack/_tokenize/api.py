"""The public `tokenize`."""

from typing import TYPE_CHECKING, Any, overload

from .._util.keywords import checked_kwargs
from ..options import StrPath, TokenizeOptions
from .running import run_job

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._store.store import TokenStore


@overload
def tokenize(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: object = None,
    tokenizer_revision: str | None = None,
    task: None = None,
    **options: "Unpack[TokenizeOptions]",
) -> "TokenStore": ...


@overload
def tokenize(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: object = None,
    tokenizer_revision: str | None = None,
    task: tuple[int, int],
    **options: "Unpack[TokenizeOptions]",
) -> None: ...


@checked_kwargs(TokenizeOptions)
def tokenize(
    inputs: Any,
    output: StrPath,
    *,
    tokenizer: object = None,
    tokenizer_revision: str | None = None,
    task: tuple[int, int] | None = None,
    **options: "Unpack[TokenizeOptions]",
) -> "TokenStore | None":
    """Tokenizes `inputs` into the store `output`, and opens it.

    The same call again finishes an unfinished store, and reuses a finished one. With `append=True` it adds
    the inputs that a finished one does not have.

    >>> store = tokpack.tokenize([{"text": "Hello world"}], "out/hello", tokenizer="openai-community/gpt2")
    >>> store[0].tolist(), store.decode(0)
    ([15496, 995, 50256], 'Hello world<|endoftext|>')

    Args:
        inputs: A path, folder, glob or URL, or a list of them; `"-"` for standard input; a `datasets` object;
            a `HubDataset`; or an iterable of records.
        output: A new or empty folder, or a store. It may be an `s3://` or `gs://` URL.
        tokenizer: A Hub name, a folder, a file (`tokenizer.json`, `tokenizer.model` or `tekken.json`), or a loaded
            tokenizer from tokenizers, transformers, tiktoken or sentencepiece. Only `shape="tokens"` needs none.
        tokenizer_revision: For a Hub name: a branch, tag or commit. The store records the commit.
        task: `(i, n)` does share `i`, from 0, of `n`. The same call without it finishes the store.

    Returns:
        The store, or None for a `task`.

    Raises:
        InputError: An input is missing or damaged, a record is bad or needs an option, or no document is left.
        TokenizerError: The tokenizer or its chat template cannot be loaded, or does not suit the records.
        MismatchError: `output` was made from other inputs or options, and `overwrite` is false; or an
            append is given an old input that has changed.
        StoreError: `output` holds something else than a store, or a damaged one.
        FileError: `output` cannot be written.
    """
    run_job(inputs, output, tokenizer=tokenizer, tokenizer_revision=tokenizer_revision, task=task, **options)
    if task is not None:
        return None
    from .._store.opening import open_without_notices

    return open_without_notices(output, {})

"""Finds the documents that share a run of words with the texts of evaluations."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._tokenize.files import find_data_files
from .._tokenize.folders import DATA_FILE
from .._util.arguments import integer
from .._util.arrays import Int64Array
from .._util.notices import warn
from .._util.progress import progress_bar
from .._util.storage import URL, Url, locate, size_of
from ..errors import ArgumentError, ArgumentTypeError
from ..options import StrPath
from .comparing import with_their_groups

if TYPE_CHECKING:
    from .store import TokenStore

Texts: TypeAlias = "TokenStore | StrPath | Iterable[StrPath]"
Fields: TypeAlias = str | Sequence[str]

FEWEST_WORDS = 5
UNNAMED = None


class Evaluations:
    """The texts of some evaluations, indexed. Raises `ValueError` if there is nothing to look for."""

    def __init__(self, named: Mapping[Any, Any], words: int, field: Fields | Mapping[str, Fields] | None) -> None:
        self._needles = _native.Needles(integer("words", words, minimum=1))
        self._too_short = f"fewer than {min(words, FEWEST_WORDS)} words"
        if isinstance(field, Mapping):
            if unknown := [name for name in field if name not in named]:
                raise ArgumentError(f"field names the evaluation {unknown[0]!r}, which the texts do not have")
            for name, texts in named.items():
                _check_fields(field.get(name), [self._add(name, texts, field.get(name))])
        else:
            _check_fields(field, [self._add(name, texts, field) for name, texts in named.items()])

        used, left_out = self._needles.counts()
        if not used and not left_out:
            raise ArgumentError("there are no texts to look for")
        if not used:
            raise ArgumentError(
                f"all {left_out:,} texts have {self._too_short}, so nothing could be found. Check that they are the "
                "right ones, or lower `words` to their length"
            )
        if left_out:
            warn(
                f"{left_out:,} of {used + left_out:,} texts have {self._too_short}, and are left out, "
                "as they match by chance"
            )
        if empty := [name for name, count in zip(named, self._needles.sizes(), strict=True) if not count]:
            raise ArgumentError(
                f"{empty[0]!r} has no texts, or only such of {self._too_short}, so none of it could be found. "
                "Check that it is the right one, or leave it out"
            )

    def _add(self, name: Any, texts: Any, field: Fields | None) -> list[str] | None:
        """Adds one evaluation. Returns the fields that its files have, or None if it has no files."""
        files: list[StrPath] = []
        try:
            texts = _opened(texts)
            if hasattr(texts, "has_loss_masks"):
                _add_store(self._needles, texts)
            else:
                files = _add_strings(self._needles, [texts] if _is_a_path(texts) or _is_a_name(texts) else texts)
        except (ArgumentError, ArgumentTypeError) as error:
            raise error if name is UNNAMED else type(error)(f"in {name!r}, {error}") from None
        found = self._needles.add_files(find_data_files(files, takes_held_out=True), _listed(field))
        self._needles.end_evaluation()
        return found if files else None

    def find_in(self, store: "TokenStore", progress: bool | None) -> list[Int64Array]:
        """Returns the documents that overlap each evaluation, with the others of their records."""
        with progress_bar("finding overlaps", progress):
            found = self._needles.find_in(store._native, store._tokenizer.native)
        return with_their_groups(store._native, found)


def mask_of(count: int, *found: Int64Array) -> NDArray[np.bool_]:
    """Returns a mask of `count` documents that is true for all that were found."""
    mask = np.zeros(count, bool)
    for indices in found:
        mask[indices] = True
    return mask


def overlaps(
    store: "TokenStore", texts: Any, words: int, field: Fields | Mapping[str, Fields] | None, progress: bool | None
) -> NDArray[np.bool_] | dict[str, NDArray[np.bool_]]:
    """Does the work of `TokenStore.overlaps`."""
    named = texts if isinstance(texts, Mapping) else {UNNAMED: texts}
    found = Evaluations(named, words, field).find_in(store, progress)
    masks = [mask_of(len(store), indices) for indices in found]
    return dict(zip(texts, masks, strict=True)) if isinstance(texts, Mapping) else masks[0]


def _listed(field: Fields | None) -> list[str]:
    return [field] if isinstance(field, str) else list(field or [])


def _check_fields(field: Fields | None, found: list[list[str] | None]) -> None:
    """Raises `ValueError` unless each field is among those that were found in some evaluation's files."""
    for name in _listed(field):
        if all(own is None for own in found):
            raise ArgumentError("field names a part of each record in a data file, and these texts are no files")
        if not any(name in (own or []) for own in found):
            raise ArgumentError(f'no record of the texts has the field "{name}"')


def _opened(texts: Any) -> Any:
    """Returns the store that a path names, and any other texts as they are."""
    from .opening import open

    is_a_place = _is_a_path(texts) or _is_a_name(texts) or (isinstance(texts, str) and URL.match(texts))
    return open(texts) if is_a_place and size_of(locate(f"{texts}/manifest.json")) is not None else texts


def _is_a_path(text: Any) -> bool:
    """Whether it is a path object, or a string that names a data file or a folder."""
    if not isinstance(text, str) or isinstance(text, Url):
        return isinstance(text, os.PathLike | Url)
    if DATA_FILE.search(text):
        return len(text.split()) == 1 or os.path.exists(text)
    if os.sep not in text.strip(os.sep + "."):
        return False
    # A mistyped name in a real folder must be an error, and not a text that matches nothing.
    return os.path.exists(text) or (len(text.split()) == 1 and os.path.isdir(os.path.dirname(text).rstrip(os.sep)))


def _is_a_name(text: Any) -> bool:
    """Whether it names something in the current folder. Among real texts, that may be chance."""
    return isinstance(text, str) and bool(text.strip(os.sep + ".")) and os.path.exists(text)


def _add_strings(needles: _native.Needles, texts: Any) -> list[StrPath]:
    """Adds the texts, and returns the paths among them."""
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise ArgumentTypeError(f"texts must be a store, or a list of strings or of data files, not {texts!r:.60}")
    # Going through a data frame would give the names of its columns.
    if getattr(texts, "ndim", 1) > 1 or hasattr(texts, "columns"):
        raise ArgumentTypeError('these texts are a table. Pass one of its columns, such as table["question"]')
    paths = []
    names = []
    has_texts = False
    for number, text in enumerate(texts):
        if _is_a_path(text):
            paths.append(text)
        elif not has_texts and _is_a_name(text):
            names.append(text)
        elif isinstance(text, str):
            needles.add(text)
            has_texts = True
        else:
            raise ArgumentTypeError(
                f'text {number} is a {type(text).__name__}. Pass strings, such as the column dataset["question"]'
            )
    if not has_texts:
        return paths + names
    for name in names:
        needles.add(name)
    return paths


def _add_store(needles: _native.Needles, texts: "TokenStore") -> None:
    if texts.has_loss_masks:
        raise ArgumentError(
            "these texts are a store of chats, in which the template's own words would match every other chat. "
            "Pass the data files of those chats, or their messages as strings"
        )
    needles.add_documents(texts._native, texts._tokenizer.native)

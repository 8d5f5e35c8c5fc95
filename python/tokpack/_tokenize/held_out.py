"""Refuses to read a test or validation split together with the training data, unless its files were named."""

import glob
import itertools
import re
from collections.abc import Iterable, Sequence

from ..errors import InputError

HELD_OUT_WORDS = "devtest(ing|s)?|test(ing|s)?|val|valid(ation)?|eval(uation)?s?|dev|h[eo]ld[-_ ]?out"
TRAINING_WORDS = "train(ing)?"
MAX_FILES_SHOWN = 3


def _first_word(name: str, words: str) -> str | None:
    """Returns the first word of `name` that the pattern `words` matches, as it is spelled there."""
    found = re.search(f"(?<![a-z])({words})(set|data|split)?(?![a-z])", name, re.IGNORECASE)
    return found[0] if found else None


def refuse_held_out_splits(splits: Iterable[str], owner: str, argument: str) -> None:
    """Raises `InputError` if only some of a data set's splits are held out. `argument` is a format for choosing one."""
    names = list(dict.fromkeys(splits))
    held_out = [name for name in names if _first_word(name, HELD_OUT_WORDS)]
    if 0 < len(held_out) < len(names):
        choices = " or ".join(argument.format(name) for name in names)
        raise InputError(
            f"{owner} has the splits {names}, of which {held_out} must not be trained on. Choose one: {choices}",
            reason="needs_option",
        )


def refuse_held_out_files(files: Sequence[str], given: str, are_documents: bool = False) -> None:
    """Raises `InputError` if some, but not all, of the files that a folder or glob stands for are held out."""
    folder = common_folder(files)
    names = [file.removeprefix(f"{folder}/") for file in files]
    # One quick search passes most folders, however many files they have.
    if not re.search(HELD_OUT_WORDS, "\n".join(names).casefold()):
        return
    has_training_files = any(_first_word(name, TRAINING_WORDS) for name in names)
    by_split: dict[str | None, list[str]] = {}
    for name in names:
        word = _first_word(name, HELD_OUT_WORDS)
        # A text file is one document, and its name may well be a title such as "blood-test".
        is_a_title = (
            (are_documents or ".txt" in name.lower()) and not has_training_files and word not in re.split("[/.]", name)
        )
        by_split.setdefault(None if is_a_title else word, []).append(name)
    if None in by_split and len(by_split) > 1:
        choices = "; ".join(_choice(word, own, names, folder) for word, own in by_split.items())
        raise InputError(
            f"{given} holds test or validation data beside the training data. Pass one split: {choices}. "
            "To take them together, name each",
            path=given,
            reason="needs_option",
        )


def common_folder(files: Sequence[str]) -> str:
    """Returns the deepest folder that has them all. `os.path.commonpath` would take the slashes out of a URL."""
    # What the first and the last in order have in common, all have.
    levels = zip(*(end(files, default="").split("/")[:-1] for end in (min, max)), strict=False)
    return "/".join(first for first, _ in itertools.takewhile(lambda names: names[0] == names[1], levels))


def _choice(word: str | None, own: list[str], names: list[str], folder: str) -> str:
    """Says how to name one split's files: by a pattern, if one matches them and no others."""
    in_name = word or _first_word(own[0], TRAINING_WORDS)
    if len(own) > 1 and in_name and own == [name for name in names if in_name in name]:
        return f"for {in_name}, {f'{glob.escape(folder)}/**/*{in_name}*'!r}"
    shown = ", ".join(repr(f"{folder}/{name}") for name in own[:MAX_FILES_SHOWN])
    return f"for {in_name or 'training'}, {shown}" + (" and the others" if len(own) > MAX_FILES_SHOWN else "")

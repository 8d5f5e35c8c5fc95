"""`TokenStore.overlaps` in plain Python, for the tests and the benchmark to compare with."""

import unicodedata

import regex

UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3000-\u312f\u31f0-\ua4cf\uf900-\ufaff\U00020000-\U0003ffff"
LETTER = r"[\p{L}\p{N}]"
WORD = regex.compile(rf"[{LETTER}&&[{UNSPACED}]]\p{{M}}*|(?:[{LETTER}--[{UNSPACED}]]\p{{M}}*)+", regex.V1)


def words_of(text):
    return tuple(word.upper().lower().replace("ς", "σ") for word in WORD.findall(unicodedata.normalize("NFKD", text)))


def runs_of(words, length):
    return (words[start : start + length] for start in range(len(words) - length + 1))


def overlaps(documents, texts, words=13):
    long_enough = [text for text in map(words_of, texts) if len(text) >= min(words, 5)]
    runs = {run for text in long_enough for run in runs_of(text, min(words, len(text)))}
    lengths = set(map(len, runs))
    return [any(not runs.isdisjoint(runs_of(own, length)) for length in lengths) for own in map(words_of, documents)]

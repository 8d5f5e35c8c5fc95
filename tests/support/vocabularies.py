"""Small tokenizers of each family, trained here under the family's exact pattern."""

import functools
import itertools
import json
import random
import re
from collections import Counter, defaultdict

from common import mixed_texts, write

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
OPENER = r"[^\r\n\p{L}\p{N}]?"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def cased_words(without="", suffix=""):
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    return f"{OPENER}{upper}*{lower}+{suffix}|{OPENER}{upper}+{lower}*{suffix}"


O200K = cased_words(suffix=CONTRACTION + "?") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
PATTERNS = {
    "o200k": [O200K],
    "tekken": [cased_words() + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS],
    "kimi": [
        r"[\p{Han}]+|"
        + cased_words(r"&&[^\p{Han}]", CONTRACTION + "?")
        + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
        + BLANKS
    ],
    "qwen3.5": [CONTRACTION + "|" + OPENER + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + BLANKS],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
        "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}

SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
SENTENCEPIECE_STEPS = {
    "mistral": {"pre_tokenizer": METASPACE},
    "llama2": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}},
    "gemma": {
        "normalizer": SPACES,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
    },
}
FAMILIES = [*PATTERNS, *SENTENCEPIECE_STEPS]

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
STAND_INS = {byte: 256 + at for at, byte in enumerate(sorted({*range(256)} - {*VISIBLE_BYTES}))}
BYTE_ALPHABET = [chr(STAND_INS.get(byte, byte)) for byte in range(256)]
CONTROL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def spelled(text):
    return text.encode().decode("latin1").translate(STAND_INS)


def train(words, count):
    """The merges of plain BPE, most frequent pair first."""
    frequency = Counter(words)
    symbols = {word: list(word) for word in frequency}
    pairs, homes, merges = Counter(), defaultdict(set), []

    def tally(word, sign):
        for pair in itertools.pairwise(symbols[word]):
            pairs[pair] += sign * frequency[word]
            homes[pair].add(word)

    for word in frequency:
        tally(word, 1)
    while len(merges) < count and (best := max(pairs, key=lambda pair: (pairs[pair], pair))) and pairs[best] > 0:
        merges.append(best)
        for word in homes.pop(best):
            tally(word, -1)
            joined = []
            for symbol in symbols[word]:
                if joined and (joined[-1], symbol) == best:
                    joined[-1] += symbol
                else:
                    joined.append(symbol)
            symbols[word] = joined
            tally(word, 1)
    return merges


def added_token(id, content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": id, "content": content, **plain, "special": True, **flags}


def split_step(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def definition(tokens, merges, model, **steps):
    tokens = dict.fromkeys([*tokens, *map("".join, merges)])
    vocabulary = {token: id for id, token in enumerate(tokens)}
    fresh_ids = itertools.count(len(vocabulary))
    added = [added_token(vocabulary[name] if name in vocabulary else next(fresh_ids), name) for name in CONTROL_TOKENS]
    return {
        "version": "1.0",
        "added_tokens": added,
        **dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"]),
        **steps,
        "model": {"type": "BPE", **model, "vocab": vocabulary, "merges": [list(merge) for merge in merges]},
    }


def byte_level(steps, merges, **model):
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*steps, BYTE_LEVEL]}
    return definition(BYTE_ALPHABET, merges, model, pre_tokenizer=pre_tokenizer, decoder=BYTE_LEVEL)


@functools.cache
def every_byte_pair():
    """Merges that join any two bytes of UTF-8, so that a piece which starts in the wrong place shows in the ids."""
    merges = list(itertools.product(BYTE_ALPHABET[:0xF5], repeat=2))
    random.Random(0).shuffle(merges)
    return merges


def cut_by(patterns, text):
    import regex

    pieces = [text]
    for pattern in patterns:
        pieces = [part for piece in pieces for part in regex.split(f"({pattern})", piece, flags=regex.V1) if part]
    return pieces


@functools.cache
def trained_merges(name, count):
    texts = [re.sub("<.*?>", "", text) for text in mixed_texts(150, seed=7)]
    if name in PATTERNS:
        return train([spelled(piece) for text in texts for piece in cut_by(PATTERNS[name], text)], count)
    # Some characters are left to byte fallback. As in Gemma 4, a piece may go on across a space.
    words = [word for text in texts for word in re.findall("(?:>? )? *[^ \n\0😀京]*", text) if word]
    return train([word.replace(" ", "▁") for word in [*words, *["> </"] * 50]], count)


def family(name, count=500):
    """A tokenizer.json of that family, as a dict."""
    merges = trained_merges(name, count)
    if name in PATTERNS:
        made = byte_level(map(split_step, PATTERNS[name]), merges, ignore_merges=name in ("o200k", "tekken", "kimi"))
        return made | {"normalizer": {"type": "NFC"} if name == "qwen3.5" else None}
    characters = sorted({character for merge in merges for character in "".join(merge)})
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *characters]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    decoder = {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}]}
    model = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return definition(tokens, merges, model, decoder=decoder, **SENTENCEPIECE_STEPS[name])


def saved(folder, made, **config):
    """Writes a tokenizer's folder."""
    write(folder / "tokenizer.json", json.dumps(made, ensure_ascii=False).encode())
    write(folder / "tokenizer_config.json", json.dumps({"eos_token": "</s>", **config}).encode())
    return folder

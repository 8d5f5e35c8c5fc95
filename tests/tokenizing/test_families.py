"""Today's families of tokenizer run on the kernel, and give Hugging Face's ids."""

import json
import logging
import random

import pytest
import tokenizers
import tokpack
import vocabularies
from common import as_records, documents, mixed_texts, run_cli, write
from small_chats import chat, marked
from test_ids import expected
from tokpack._tokenize.tokenizer import Tokenizer
from vocabularies import BYTE_LEVEL, FAMILIES, METASPACE, O200K, PATTERNS, added_token, family, saved, split_step

SPLITTERS = {"o200k": "o200k", "tekken": "Tekken", "kimi": "Kimi", "qwen3.5": "Qwen 3.5", "deepseek": "DeepSeek"}
RARE_FRAGMENTS = [
    *[" ", "  ", "\n", ".", "/", ".\n/", "a", "B", "'s", "1", "〇", "⺀", "中", "・", "\u0301", "\ufe0f", "\u200d"],
    *["▁", "> </", "<s>", "</s>", "<|im_end|>", "<unk>", "<0x41>", "😀", "\t", "\u0958", "\u1100\u1161"],
]


def awkward_texts(count, seed=0):
    generator = random.Random(seed)
    alphabets = (generator.sample(RARE_FRAGMENTS, generator.randrange(1, 7)) for _ in range(count))
    return ["".join(generator.choices(alphabet, k=generator.randrange(1, 20))) for alphabet in alphabets]


@pytest.fixture
def check(tokenize, tmp_path):
    """Compares the ids of some texts with Hugging Face's, and returns the engine that ran."""

    def run(made, texts=None, **options):
        texts = texts or [*mixed_texts(300), *awkward_texts(2000)]
        folder = saved(tmp_path / "tokenizer", made)
        options = {"special_tokens": "match", **options}
        store = tokenize(as_records(texts), tokenizer=folder, drop_shorter_than=0, **options)
        as_text = options.get("special_tokens") == "text"
        assert documents(store) == expected(store, texts, encode_special_tokens=as_text)
        return store._native.summary["engine"]

    return run


@pytest.mark.parametrize("special_tokens", ["match", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(check, name, special_tokens):
    engine = check(family(name), special_tokens=special_tokens)
    assert engine == f"tokpack, with the {SPLITTERS.get(name, 'SentencePiece')} splitter"


@pytest.mark.parametrize("name", PATTERNS)
def test_every_code_point(check, name):
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    groups = (characters[at : at + 256] for at in range(0, len(characters), 256))
    texts = ["".join(f"a{c}1{c} {c}A..{c}'s\n" for c in group) for group in groups]
    made = vocabularies.byte_level(map(split_step, PATTERNS[name]), vocabularies.every_byte_pair())
    assert SPLITTERS[name] in check(made | {"normalizer": family(name)["normalizer"]}, texts)


@pytest.mark.parametrize("name", FAMILIES)
def test_texts_that_are_cut_into_slices_windows_and_shares(check, name):
    generator = random.Random(0)
    texts = [
        " " * 300_000 + "x",
        "".join(generator.choices("中文東タワー", k=100_000)),
        "".join(generator.choices("thequick", k=200_000)),
        "".join(awkward_texts(150_000)).replace("<", ""),
    ]
    assert len(texts[-1].encode()) > 2 << 20
    check(family(name), texts, threads=3)


def with_bos(made):
    [bos] = [token["id"] for token in made["added_tokens"] if token["content"] == "<s>"]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos], "tokens": ["<s>"]}},
    }
    return made | {"post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, template]}}


def with_flags(made, **flags):
    return made | {"added_tokens": [token | flags for token in made["added_tokens"]]}


def with_model(made, **changes):
    return made | {"model": made["model"] | changes}


def with_steps(made, *steps):
    return made | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


def with_blank_tokens(made):
    """Gemma 3 adds runs of `▁` and of line feeds, and matches them in the raw text."""
    next_id = max(token["id"] for token in made["added_tokens"]) + 1
    runs = [added_token(made["model"]["vocab"]["▁▁"], "▁▁"), added_token(next_id, "\n\n")]
    return made | {"added_tokens": made["added_tokens"] + [token | {"special": False} for token in runs]}


def as_saved_by_tokenizers_1(made):
    return json.loads(tokenizers.Tokenizer.from_str(json.dumps(made)).to_str())


PUBLISHED_FORMS = {
    "BOS and ByteLevel post-processors": lambda: with_bos(family("o200k")),
    "Phi-4's inverted split": lambda: with_steps(family("o200k"), split_step(O200K, "Removed", True), BYTE_LEVEL),
    "a respelled pattern": lambda: with_steps(
        family("o200k"), split_step(O200K.replace(r"\r\n", "\n\r").replace(r"\p{N}{", r"[\p{N}]{")), BYTE_LEVEL
    ),
    "nested sequences": lambda: with_steps(
        family("deepseek"), {"type": "Sequence", "pretokenizers": [*map(split_step, PATTERNS["deepseek"])]}, BYTE_LEVEL
    ),
    "no decoder": lambda: family("tekken") | {"decoder": None},
    "merges as strings": lambda: with_model(family("kimi"), merges=[*map(" ".join, family("kimi")["model"]["merges"])]),
    "empty affixes": lambda: with_model(family("qwen3.5"), continuing_subword_prefix="", end_of_word_suffix=""),
    "NFKC": lambda: family("qwen3.5") | {"normalizer": {"type": "NFKC"}},
    "a prefix space": lambda: with_steps(family("o200k"), BYTE_LEVEL | {"use_regex": True, "add_prefix_space": True}),
    "Llama 2 with BOS": lambda: with_bos(family("llama2")),
    "Llama 2 with normalized tokens": lambda: with_flags(family("llama2"), normalized=True),
    "Phi-3's tokens that strip": lambda: with_flags(family("llama2"), rstrip=True),
    "normalized tokens that strip": lambda: with_flags(family("gemma"), normalized=True, lstrip=True, rstrip=True),
    "Metaspace and tokens that strip": lambda: with_flags(family("mistral"), lstrip=True, rstrip=True),
    "Metaspace and normalized tokens": lambda: with_flags(family("mistral"), normalized=True, lstrip=True),
    "Metaspace always": lambda: with_steps(family("mistral"), METASPACE | {"prepend_scheme": "always"}),
    "Metaspace never": lambda: with_steps(family("mistral"), METASPACE | {"prepend_scheme": "never"}),
    "Metaspace that splits": lambda: with_steps(family("mistral"), METASPACE | {"split": True}),
    "Gemma 2": lambda: family("gemma") | {"pre_tokenizer": None},
    "Gemma 3": lambda: with_blank_tokens(family("gemma")),
    "no byte fallback": lambda: with_model(family("llama2"), byte_fallback=False),
    **{f"{name} from tokenizers 1": lambda name=name: as_saved_by_tokenizers_1(family(name)) for name in FAMILIES},
}


@pytest.mark.parametrize("form", PUBLISHED_FORMS)
def test_publishers_forms_stay_on_a_vector_splitter(check, form):
    engine = check(PUBLISHED_FORMS[form]())
    assert engine.startswith("tokpack") and engine.endswith("splitter")


DIGITS = {"type": "Digits", "individual_digits": False}
LINES = {"type": "Split", "pattern": {"String": "\n"}, "behavior": "MergedWithPrevious", "invert": False}


@pytest.mark.parametrize(
    ("steps", "engine"),
    [
        ([split_step(r" ?\p{Lu}?\p{Ll}+|\p{N}{1,2}|[^\S\n]+(?!\S)|\n+|[\p{P}\p{S}]{1,4}")], "a regex automaton"),
        ([split_step(r"\w+|[^\w\s]++|\s+$|\p{N}{1,3}+")], "a regex automaton"),
        ([DIGITS, LINES, split_step(O200K)], "a regex automaton"),
        ([split_step(r"\s+", "Removed"), split_step(r"\p{P}", "MergedWithNext")], "a regex automaton"),
        ([split_step(r"\p{L}", "Contiguous", True)], "a regex automaton"),
        ([], "a regex automaton"),
        ([split_step(r"\d{1,3}(?=(?:\d{3})*\b)"), split_step(O200K)], "a backtracking regex"),
    ],
)
def test_any_other_split_runs_in_front_of_the_kernel(check, steps, engine):
    assert check(vocabularies.byte_level(steps, vocabularies.every_byte_pair())) == f"tokpack, with {engine}"


def test_byte_fallback_keeps_the_marker_of_a_words_end(check):
    assert check(with_model(family("llama2"), end_of_word_suffix="</w>"), ["a\0", "\0 b"]) == "tokenizers 0.23.2"


@pytest.mark.parametrize("normalizer", [None, {"type": "Lowercase"}], ids=["kernel", "library"])
def test_a_blank_that_a_header_strips_does_not_train_it(tokenize, tmp_path, normalizer):
    made = with_flags(family("o200k"), lstrip=True, rstrip=True) | {"normalizer": normalizer}
    template = (
        "{% for m in messages %}<|im_start|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<s>{% endfor %}"
    )
    store = tokenize([chat("hi", " \nyo ")], tokenizer=saved(tmp_path, made), chat_template=template)
    assert marked(store) == ["<|im_start|>hi<s><|im_start|>[yo<s>]"]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", ["llama2", "mistral", "gemma", "o200k"])
def test_decoding_equals_the_librarys(tokenize, tmp_path, name, normalized):
    texts = mixed_texts(200)
    folder = saved(tmp_path, with_flags(family(name), normalized=normalized))
    store = tokenize(as_records(texts), tokenizer=folder, special_tokens="match")
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile()
    assert [*map(store.decode, range(200))] == [
        library.decode(ids, skip_special_tokens=False) for ids in documents(store)
    ]


def test_only_a_slow_engine_is_mentioned_and_info_names_any(tmp_path):
    source = write(tmp_path / "in.jsonl", [text.replace("<", "(") for text in mixed_texts(50)])
    made = {"fast": family("tekken"), "slow": family("tekken") | {"normalizer": {"type": "Lowercase"}}}
    said, shown = {}, {}
    for name, definition in made.items():
        folder, out = saved(tmp_path / name, definition), tmp_path / f"{name}-store"
        said[name] = run_cli("tokenize", source, "-t", folder, "-o", out, "--unit-bytes", 1000).stderr.decode()
        shown[name] = json.loads(run_cli("info", out, "--json").stdout)
    assert "slow engine" not in said["fast"]
    assert said["slow"].count("slow engine") == 1 and "its normalizer has a Lowercase step" in said["slow"]
    assert [each["engine"] for each in shown.values()] == ["tokpack, with the Tekken splitter", "tokenizers 1.0.0-rc.3"]
    assert shown["fast"]["recipe"]["engine"] == shown["slow"]["recipe"]["engine"]


def test_eleven_million_spaces(tokenize, tmp_path):
    tokenizer = saved(tmp_path, family("qwen3.5"))
    store = tokenize(as_records([" " * 11_000_000]), tokenizer=tokenizer, eos=False)
    assert store.decode(0) == " " * 11_000_000
    # Hugging Face gives up on so many, and its ids for fewer show what the run is made of.
    assert {*store[0][:-8].tolist()} == {expected(store, [" " * 10_000])[0][0]}


@pytest.mark.parametrize("normalizer", [None, {"type": "Lowercase"}], ids=["kernel", "library"])
def test_an_engine_that_gives_up_is_a_located_error_or_a_counted_skip(tmp_path, capfd, caplog, normalizer):
    made = vocabularies.byte_level([split_step(r"\s*[\r\n]+|\s+(?<=\s)(?!\S)|.")], []) | {"normalizer": normalizer}
    tokenizer, source = saved(tmp_path / "t", made), write(tmp_path / "in.jsonl", ["fine", " " * 11_000_000, "fine"])
    caplog.set_level(logging.ERROR)
    readers = [
        lambda **options: tokpack.tokenize(source, tmp_path / "out", tokenizer=tokenizer, **options),
        lambda **options: tokpack.JsonlDataset(source, tokenizer=tokenizer, cache_dir=tmp_path / "cache", **options),
        lambda **options: exhausted(tokpack.StreamingDataset(source, tokenizer=tokenizer, seq_len=16, **options)),
    ]
    for read in readers:
        with pytest.raises(tokpack.InputError, match=r"in.jsonl, line 2: the tokenizer cannot encode"):
            read()
        with pytest.warns(tokpack.TokenLossWarning):
            assert read(on_error="skip").counts["dropped"] == {"unencodable": 1}
    assert "panicked" not in capfd.readouterr().err
    assert Tokenizer(tokenizer).native.engine.startswith("tokenizers") == bool(normalizer)


def exhausted(stream):
    list(stream)
    return stream

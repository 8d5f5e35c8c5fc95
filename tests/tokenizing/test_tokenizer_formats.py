"""`tokenizer.model`, `tekken.json` and `tiktoken.Encoding` give the ids of their own libraries."""

import base64
import io
import json
import pickle
import random
import shutil
from importlib import resources

import pytest
import sentencepiece
import tiktoken
import tokpack
from common import as_records, documents, mixed_texts, write
from llama_models.llama4.tokenizer import Tokenizer as Llama4
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from small_chats import chat, marked
from test_families import awkward_texts
from tiktoken_ext.openai_public import r50k_pat_str
from tokpack._tokenize.tokenizer import Tokenizer
from vocabularies import family, saved

MISTRAL = resources.files("mistral_common") / "data"
MISTRAL_7B = MISTRAL / "tokenizer.model.v1"
TEXTS = [
    *mixed_texts(1000),
    *awkward_texts(3000),
    *(" " * count + "x" + " " * count for count in range(70)),
    *["[REF]", "a[REF] b", " [REF][/REF]", "[INST] a", "<sep>x <sep> y", "ＡＢ ﬁ ｶﾞ\u200b ① \u3000", "q" * 20_000],
]


def ids_of(tokenize, tokenizer, **options):
    options = {"special_tokens": "text", **options}
    return documents(tokenize(as_records(TEXTS), tokenizer=tokenizer, drop_shorter_than=0, **options))


def trained_model(path, **options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 700, "character_coverage": 0.98, "minloglevel": 2, **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(mixed_texts(400, 3)), model_writer=model, **options)
    return write(path / "trained.model", model.getvalue())


def sentencepiece_ids(path):
    return sentencepiece.SentencePieceProcessor(model_file=str(path)).encode(TEXTS, add_eos=True)


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_mistrals_sentencepiece_models(tokenize, name):
    assert ids_of(tokenize, MISTRAL / name) == sentencepiece_ids(MISTRAL / name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"user_defined_symbols": ["<sep>", "ﬁ", "▁▁"], "control_symbols": ["<|im_end|>"]},
        {"byte_fallback": True, "normalization_rule_name": "nmt_nfkc_cf", "remove_extra_whitespaces": False},
        {"byte_fallback": True, "normalization_rule_name": "identity", "add_dummy_prefix": False},
        {"split_by_whitespace": False, "split_by_unicode_script": False, "eos_piece": "<end>"},
    ],
)
def test_sentencepiece_models_of_any_settings(tokenize, tmp_path, options):
    path = trained_model(tmp_path, **options)
    assert ids_of(tokenize, path) == sentencepiece_ids(path)


def test_a_folder_with_only_a_sentencepiece_model(tokenize, tmp_path):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(MISTRAL_7B, folder / "tokenizer.model")
    config = {"add_bos_token": True, "added_tokens_decoder": {"32000": {"content": "<|end|>", "special": True}}}
    write(folder / "tokenizer_config.json", json.dumps(config).encode())
    store = tokenize(as_records(["Hello"]), tokenizer=folder, eos="<|end|>")
    assert (documents(store), store.decode(0), store.vocab_size) == ([[1, 22557, 32000]], "<s> Hello<|end|>", 32001)
    with pytest.raises(tokpack.MismatchError, match="tokenizer_config was"):
        tokenize(as_records(["Hello"]), store.path, tokenizer=MISTRAL_7B)


@pytest.mark.parametrize(
    ("config", "pieces"),
    [({}, "▁a </s> b"), ({"legacy": True}, "▁a </s> ▁b"), ({"add_prefix_space": False}, "a </s> b")],
)
def test_the_config_says_where_sentencepiece_puts_its_space(tokenize, tmp_path, config, pieces):
    model = write(tmp_path / "tokenizer.model", MISTRAL_7B.read_bytes())
    write(tmp_path / "tokenizer_config.json", json.dumps(config).encode())
    store = tokenize(as_records(["a</s>b"]), tokenizer=model, special_tokens="match", eos=False)
    assert documents(store) == [sentencepiece.SentencePieceProcessor(str(model)).piece_to_id(pieces.split())]


def test_control_strings_are_matched_in_chats_and_when_asked(tokenize):
    loaded = sentencepiece.SentencePieceProcessor(model_file=str(MISTRAL_7B))
    store = tokenize(as_records(["a</s>b"]), tokenizer=loaded, special_tokens="match", eos=False)
    assert documents(store) == [[loaded["▁a"], 2, loaded["b"]]]
    template = (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    for tokenizer in (loaded, MISTRAL / "tekken_240718.json"):
        store = tokenize([chat("Hi", "Hello ▁😀", "Two?", "Two.")], tokenizer=tokenizer, chat_template=template)
        trained = store[0][store.loss_mask(0)].tolist()
        assert store[0][0] == 1 and trained.count(2) == 2
        assert marked(store)[0].replace("  ", " ▁").endswith("[/INST][Two.</s>]")
        [ids] = documents(
            tokenize([{"prompt": "<s>Hi", "completion": " Yo</s>"}], tokenizer=tokenizer, special_tokens="match")
        )
        assert (ids[0], ids[-1], len(ids)) in [(1, 2, 4), (1, 2, 5)]


def test_tekken(tokenize, tmp_path):
    early = MISTRAL / "tekken_240718.json"
    file = json.loads(early.read_bytes())
    controls = [{"rank": at, "token_str": name, "is_control": True} for at, name in enumerate(["<s>", "<unk>", "</s>"])]
    file["config"] |= {"version": "v11", "default_vocab_size": 5000, "default_num_special_tokens": 30}
    later = write(tmp_path / "later/tekken.json", json.dumps(file | {"special_tokens": controls}).encode())
    for path, source in [(early, early), (later, later.parent)]:
        library = Tekkenizer.from_file(path)
        assert ids_of(tokenize, source) == [library.encode(text, bos=False, eos=True) for text in TEXTS]


CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


def test_tekken_is_taken_over_a_tokenizer_json_that_splits_otherwise(tokenize, tmp_path):
    tekken = write(tmp_path / "model/tekken.json", (MISTRAL / "tekken_240718.json").read_bytes())
    by_tekken = ids_of(tokenize, tekken, eos=False)
    for name, is_taken in ("o200k", False), ("tekken", True):
        folder = saved(tekken.parent, family(name))
        by_name = ids_of(tokenize, folder / "tokenizer.json", eos=False)
        assert by_name != by_tekken
        assert ids_of(tokenize, folder, eos=False) == (by_name if is_taken else by_tekken)


@pytest.mark.parametrize(
    ("pattern", "engine"),
    [
        (Llama4.O200K_PATTERN, "the o200k splitter"),
        (r50k_pat_str, "the GPT-2 splitter"),
        (CL100K, "a regex automaton"),
        (r"\w+| +$", "a regex automaton"),
    ],
)
def test_tiktoken(tokenize, pattern, engine):
    special = {"<|endoftext|>": 200_005, "<|im_end|>": 200_001}
    ranks = Llama4.get_instance().model._mergeable_ranks
    encoding = tiktoken.Encoding("ours", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    store = tokenize(as_records(TEXTS), tokenizer=encoding, drop_shorter_than=0, special_tokens="match")
    encoded = encoding.encode_batch(TEXTS, allowed_special="all")
    assert documents(store) == [ids if ids[-1:] == [200_005] else [*ids, 200_005] for ids in encoded]
    assert (store._native.summary["engine"], store.vocab_size) == (f"tokpack, with {engine}", 200_006)
    assert store.decode(0) == encoding.decode(store[0].tolist()) and store.verify()["checksums"] == 1
    ordinary = ids_of(tokenize, store.tokenizer_path, special_tokens="text", eos=False)
    assert ordinary == encoding.encode_ordinary_batch(TEXTS)


def test_such_a_store_can_be_saved_reported_and_streamed(tokenize, tmp_path):
    source = write(tmp_path / "in.jsonl", ["one", "two"])
    store = tokenize(source, tokenizer=MISTRAL_7B).select([1, 0]).save(tmp_path / "saved")
    assert store.verify()["checksums"] == 1
    assert store.decode(0) == "two</s>" and store.report(tmp_path / "page.html") == []
    stream = tokpack.StreamingDataset(source, tokenizer=MISTRAL_7B, seq_len=16, shuffle_buffer=0, strategy="concat")
    [row] = pickle.loads(pickle.dumps(stream))
    assert row["input_ids"].tolist()[: store.counts["tokens"]] == [*store[1], *store[0]]


def test_a_file_that_cannot_be_run_exactly_is_refused(tokenize, tmp_path):
    ranks = b"".join(base64.b64encode(bytes([byte])) + b" %d\n" % byte for byte in range(256))
    for path, message in [
        (trained_model(tmp_path / "a", model_type="unigram", vocab_size=200), "another kind than BPE.*tokenizer.json"),
        (trained_model(tmp_path / "b", treat_whitespace_as_suffix=True), "does not mark a space"),
        (write(tmp_path / "c/tokenizer.model", ranks), "not a SentencePiece model.*tiktoken.Encoding"),
        (write(tmp_path / "d/tokenizer.model", MISTRAL_7B.read_bytes()[:9000]), "not a SentencePiece model"),
        (write(tmp_path / "e/tekken.json", b'{"vocab": []}'), "missing field `config`"),
    ]:
        with pytest.raises(tokpack.TokenizerError, match=message):
            tokenize(as_records(["x"]), tokenizer=path)


def test_random_damage_never_panics(tmp_path):
    """A damaged file is refused or, where the damage leaves it a model, encodes any text."""
    model = trained_model(tmp_path, user_defined_symbols=["<sep>"]).read_bytes()
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257}
    encoding = tiktoken.Encoding("tiny", pat_str=CL100K, mergeable_ranks=ranks, special_tokens={"<e>": 258})
    generator, outcomes = random.Random(0), set()
    for name, sound in {"tokenizer.model": model, **Tokenizer(encoding).files}.items():
        for _ in range(300):
            damaged = bytearray(sound)
            for _ in range(generator.randrange(1, 4)):
                # The pieces and the pattern come first, and the normalizer's table is most of the rest.
                at = generator.randrange(generator.choice([200, 9000, len(sound)])) % len(sound)
                damaged[at] = generator.choice([generator.randrange(256), sound[at - 1]])
            try:
                tokenizer = Tokenizer("damaged", {name: bytes(damaged)}).native
            except tokpack.TokenizerError:
                outcomes.add((name, "refused"))
                continue
            assert all(id < tokenizer.vocab_size for ids in tokenizer.encode(TEXTS[:20]) for id in ids)
            outcomes.add((name, "loaded"))
    assert len(outcomes) == 4

"""Every id equals Hugging Face's."""

import json
import random
import shutil

import pytest
import tokenizers
import tokpack
from common import GPT2, as_records, documents, mixed_texts, write
from tokpack import _native
from tokpack._tokenize.tokenizer import Tokenizer

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
BERT = "google-bert/bert-base-uncased"
EOS_TOKENS = {
    GPT2: "<|endoftext|>",
    SMOLLM3: "<|im_end|>",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "<|im_end|>",
    "allenai/OLMo-2-0425-1B-Instruct": "<|endoftext|>",
    "EleutherAI/pythia-70m": "<|endoftext|>",
    "FacebookAI/roberta-base": "</s>",
    "FacebookAI/xlm-roberta-base": "</s>",
    "google-t5/t5-small": "</s>",
    BERT: "[SEP]",
}
KERNEL_TOKENIZERS = list(EOS_TOKENS)[:6]


def hugging_face(store):
    return tokenizers.Tokenizer.from_file(str(store.tokenizer_path / "tokenizer.json")).compile()


def expected(store, texts, **options):
    tokenizer = hugging_face(store)
    frame = list(tokenizer.encode("").ids)
    start = frame[:-1] if frame[-1:] == [store.eos_id] else frame

    def document(text):
        """Returns the library's ids, with one BOS and one EOS even if the text has its own."""
        ids = list(tokenizer.encode(text, **options).ids)
        ids = ids[len(start) : len(ids) - len(frame) + len(start)]
        ids = ids[len(start) :] if ids[: len(start)] == start else ids
        return [*start, *(ids[:-1] if ids[-1:] == [store.eos_id] else ids), store.eos_id]

    return [*map(document, texts)]


@pytest.mark.parametrize("special_tokens", ["match", "text"])
@pytest.mark.parametrize("name", EOS_TOKENS)
def test_mixed_texts(tokenize, name, special_tokens):
    texts = mixed_texts(1500)
    store = tokenize(
        as_records(texts), tokenizer=name, special_tokens=special_tokens, eos="[SEP]" if name == BERT else True
    )
    assert hugging_face(store).decode([store.eos_id], skip_special_tokens=False).strip() == EOS_TOKENS[name]
    assert documents(store) == expected(store, texts, encode_special_tokens=special_tokens == "text")


@pytest.mark.parametrize("name", KERNEL_TOKENIZERS)
@pytest.mark.filterwarnings("ignore:.*bytes have no token")
def test_every_code_point(tokenize, name):
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    texts = ["".join(f"a{c}1 {c}{c}'{c}\n" for c in characters[at : at + 256]) for at in range(0, len(characters), 256)]
    store = tokenize(as_records(texts), tokenizer=name)
    assert Tokenizer(name).native.engine.startswith("tokpack")
    assert documents(store) == expected(store, texts)


@pytest.mark.parametrize("name", [GPT2, SMOLLM3])
def test_the_kernel_equals_the_library_on_text_made_of_tokens(name):
    definition = Tokenizer(name).files["tokenizer.json"]
    kernel, library = _native.Tokenizer(definition), _native.Tokenizer(definition, use_kernel=False)
    generator = random.Random(1)
    texts = [kernel.decode(generator.choices(range(kernel.vocab_size), k=30)) for _ in range(5000)]
    texts += [text.replace(" ", "") for text in texts]
    assert kernel.engine != library.engine
    assert kernel.encode(texts) == library.encode(texts)


@pytest.mark.parametrize("name", [GPT2, SMOLLM3])
def test_huge_texts(tokenize, name):
    texts = [" " * 3_000_000 + "x", "^" * 1_000_000, "ab" * 200_000, "".join(mixed_texts(30_000)).replace("<|", "")]
    store = tokenize(as_records(texts), tokenizer=name, threads=3)
    assert documents(store) == expected(store, texts)


def edited(tmp_path, name, edit):
    definition = json.loads(Tokenizer(name).files["tokenizer.json"])
    edit(definition)
    return write(tmp_path / "edited.json", json.dumps(definition).encode())


def qwen_style(definition):
    split = definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    split["Regex"] = split["Regex"].replace("{1,3}", "")
    definition["normalizer"] = {"type": "NFC"}


@pytest.mark.parametrize(
    ("name", "edit", "is_kernel"),
    [
        (SMOLLM3, qwen_style, True),
        (GPT2, lambda definition: definition["pre_tokenizer"].update(add_prefix_space=True), True),
        (GPT2, lambda definition: definition.update(normalizer={"type": "Lowercase"}), False),
    ],
)
def test_the_kernel_takes_only_what_it_knows_in_full(tokenize, tmp_path, name, edit, is_kernel):
    path, texts = edited(tmp_path, name, edit), mixed_texts(500)
    store = tokenize(as_records(texts), tokenizer=path, eos=EOS_TOKENS[name], special_tokens="match")
    assert Tokenizer(path).native.engine.startswith("tokpack") == is_kernel
    assert documents(store) == expected(store, texts)


@pytest.mark.parametrize(("token", "id"), [("the", 1169), ("Ġinternational", 3230)])
def test_a_token_that_is_listed_twice_has_its_last_id(tokenize, tmp_path, token, id):
    path = edited(tmp_path, GPT2, lambda definition: definition.update(added_tokens=[]))
    entry = f"{json.dumps(token)}: {id}"
    path.write_text(path.read_text().replace(entry, f"{entry}, {json.dumps(token)}: 50257"))
    assert documents(tokenize(as_records([token.replace("Ġ", " ")]), tokenizer=path, eos=False)) == [[50257]]


def test_saved_truncation_and_padding_are_off(tokenize, tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path = edited(tmp_path, BERT, lambda definition: definition.update(truncation=truncation))
    assert documents(tokenize(as_records(["a b c d"]), tokenizer=path, eos=False)) == [
        [101, 1037, 1038, 1039, 1040, 102]
    ]


def test_a_name_a_folder_a_file_and_an_object_agree(tokenize, tmp_path):
    texts = [text.replace("<", "(") for text in mixed_texts(50)]
    by_name = tokenize(as_records(texts), tokenizer=GPT2)
    folder = shutil.copytree(by_name.tokenizer_path, tmp_path / "model")
    loaded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for source, eos in [(folder, True), (folder / "tokenizer.json", True), (loaded, "<|endoftext|>")]:
        assert tokenize(as_records(texts), tokenizer=source, eos=eos).fingerprint == by_name.fingerprint
    assert [by_name.decode(index) for index in range(50)] == [text + "<|endoftext|>" for text in texts]


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        (BERT, {}, "names no EOS token.*--eos"),
        (GPT2, {"eos": "<end>"}, "has no token '<end>'"),
        ("./nowhere", {}, "does not exist"),
        ("not a/valid/hub name", {}, "cannot be fetched.*Check the name"),
        (__file__, {}, "Pass a tokenizer.json"),
    ],
)
def test_a_bad_tokenizer_is_named(tokenize, tmp_path, tokenizer, options, message):
    with pytest.raises(tokpack.TokenizerError, match=message):
        tokenize(as_records(["x"]), tmp_path / "out", tokenizer=tokenizer, **options)
    assert not (tmp_path / "out").exists()

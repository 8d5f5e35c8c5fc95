"""tokpack beside transformers' own tokenizers."""

import json
import random
import shutil

import pytest
import tokenizers
import tokpack
import vocabularies
from common import GPT2, as_records, documents, mixed_texts, run_cli, write
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

GRANITE = "ibm-granite/granite-4.0-350m"


def test_a_loaded_tokenizer_brings_its_added_tokens_and_eos(tokenize):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"eos_token": "<stop>", "pad_token": "<pad>"})
    tokenizer("leaves its settings behind", truncation=True, max_length=2, padding="max_length")
    texts = [*mixed_texts(200), "a <stop> b"]
    store = tokenize(as_records(texts), tokenizer=tokenizer, special_tokens="match")
    assert documents(store) == [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    assert store.pad_id == tokenizer.pad_token_id


def test_a_configs_added_tokens_and_flags_win_as_in_transformers(tokenize, tmp_path):
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path / "model")
    added = {
        "50256": {"content": "<|endoftext|>", "special": True, "rstrip": True},
        "50257": {"content": "<plan>", "special": True, "lstrip": True},
        "50300": {"content": "<gap>"},
    }
    config = json.loads((tmp_path / "model/tokenizer_config.json").read_text()) | {"added_tokens_decoder": added}
    write(tmp_path / "model/tokenizer_config.json", json.dumps(config).encode())
    texts = [*mixed_texts(100), "a <plan> b <|endoftext|>  c<gap>"]
    store = tokenize(as_records(texts), tokenizer=tmp_path / "model", eos=False, special_tokens="match")
    assert documents(store) == AutoTokenizer.from_pretrained(tmp_path / "model")(texts)["input_ids"]
    assert 50257 in store[-1]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", GRANITE])
def test_verify_finds_a_class_that_splits_differently(tokenize, tmp_path, name):
    texts = [text.replace("<", "(") for text in mixed_texts(50)]
    if name == GRANITE:
        # Only without the model's config.json does transformers take the class that the tokenizer's config names.
        store = tokenize(as_records(texts), tokenizer=name)
        assert store.verify(against_transformers=True)["transformers"]["compared"] == 50
        name = str(shutil.copytree(store.tokenizer_path, tmp_path / "granite", ignore=lambda *_: ["config.json"]))
    source = write(tmp_path / "in.jsonl", ["Plain words.", "a  1234567 and x.\n\n(y)", *texts])
    said = run_cli("verify", tokenize(source, tokenizer=name).path, "--against-transformers", status=1).stderr.decode()
    assert "in.jsonl, line 2, the store has" in said and f"AutoTokenizer.from_pretrained({name!r})" in said

    # Both fixes that the message gives.
    loaded = AutoTokenizer.from_pretrained(name)
    loaded.save_pretrained(tmp_path / "saved")
    for tokenizer in (loaded, tmp_path / "saved"):
        store = tokenize(source, tokenizer=tokenizer)
        assert (
            b"gives the same ids for 52 source records"
            in run_cli("verify", store.path, "--against-transformers").stdout
        )


def test_verify_decodes_chats_and_documents_whose_source_is_gone(tokenize, tmp_path):
    name, source = "HuggingFaceTB/SmolLM2-135M-Instruct", write(tmp_path / "in.jsonl", ["a  1"])
    text = tokenize(source, tokenizer=name)
    source.unlink()
    chats = [
        {"messages": [{"role": "user", "content": each}, {"role": "assistant", "content": "b"}]}
        for each in ("a", "a  1")
    ]
    for store in (text, tokenize(chats, tokenizer=name)):
        with pytest.raises(tokpack.MismatchError, match=r"other ids for 1 of \d decoded documents"):
            store.verify(against_transformers=True)
    assert tokenize(chats[:1], tokenizer=name).verify(against_transformers=True)["transformers"]["compared"] == 1


def test_verify_judges_what_the_store_holds(tokenize, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = write(tmp_path / "in.jsonl", ["fine", "a longer one  1", "b  2"])
    capped = tokenize(source, tokenizer=name, max_tokens=1)
    assert capped.verify(against_transformers=True)["transformers"]["compared"] == 1
    wrong, right = (tokenize(source, tokenizer=each) for each in (name, AutoTokenizer.from_pretrained(name)))
    write(source, source.read_bytes().replace(b"  ", b" -"))
    for store in (wrong, tokpack.TokenStore.concat([right, wrong]).save(tmp_path / "joined")):
        with pytest.raises(tokpack.MismatchError, match=r"other ids for 2 of \d decoded documents"):
            store.verify(against_transformers=True)


def test_a_loaded_tokenizer_that_splits_special_tokens(tokenize):
    loaded = AutoTokenizer.from_pretrained(GPT2, split_special_tokens=True)
    store = tokenize(as_records(["a<|endoftext|>"]), tokenizer=loaded, eos=False)
    assert documents(store) == [loaded("a<|endoftext|>")["input_ids"]] != [[64, 50256]]


TAGGED = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<|im_start|>{{ m.content }}{{ m.joint }}{% else %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{{ m.joint }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("flags", [{}, {"rstrip": True}, {"lstrip": True, "normalized": True}], ids=str)
@pytest.mark.parametrize("name", vocabularies.FAMILIES)
def test_masks_follow_hugging_faces_offsets_in_every_family(tokenize, tmp_path, name, flags):
    made = vocabularies.family(name)
    made["added_tokens"] = [token | flags for token in made["added_tokens"]]
    folder = vocabularies.saved(tmp_path / "model", made, bos_token="<s>")
    generator = random.Random(0)
    texts = (text.replace("<", "▁") for text in mixed_texts(1200, max_fragments=8))
    joints = ["", " ", "\n", "<s>", "<s> ", "e"]
    chats = [
        [
            {"role": role, "content": next(texts), "joint": generator.choice(joints)}
            for role in ["user", "assistant"] * 2
        ]
        for _ in range(300)
    ]
    store = tokenize(
        [{"messages": each} for each in chats], tokenizer=folder, chat_template=TAGGED, special_tokens="match"
    )
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    control_ids = {token["id"] for token in made["added_tokens"]}
    rendered, spans = render_jinja_template(
        chats, chat_template=TAGGED, return_assistant_tokens_mask=True, bos_token="<s>"
    )
    for index, text in enumerate(rendered):
        encoding = library.encode(text)
        places = list(encoding.offsets)
        for at, (start, end) in enumerate(places):
            if encoding.ids[at] in control_ids:
                # The blanks that it strips are not its own.
                places[at] = text.index("<", start), text.rindex(">", 0, end) + 1
        mask = [any(start < last and first < end for first, last in spans[index]) for start, end in places]
        assert (store[index].tolist(), store.loss_mask(index).tolist()) == (encoding.ids, mask), text

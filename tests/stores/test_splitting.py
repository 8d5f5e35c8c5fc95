"""A split keeps what belongs together on one side, and keeps it there."""

import pickle

import numpy as np
import pytest
import tokpack
from common import documents, write
from small_chats import PLAIN, chat
from tokpack import TokenStore


def numbered(count):
    return TokenStore.from_tokens([[number, 1] for number in range(count)])


def firsts(view):
    return {int(ids[0]) for ids in view}


def reply(text):
    return [{"role": "assistant", "content": text}]


def test_no_document_changes_sides_when_others_come_and_go():
    store = numbered(1000)
    _, held_out = store.split([0.9, 0.1])
    _, after = store.select(range(1, 1000)).split([0.9, 0.1])
    _, grown = numbered(1500).split([0.9, 0.1])
    assert firsts(after) == firsts(held_out) - {0} and firsts(grown) & set(range(1000)) == firsts(held_out)
    assert 70 < len(held_out) < 130


@pytest.mark.parametrize(
    "repeated", [lambda store: store.sample(3.0), lambda store: TokenStore.concat([store, numbered(200)])]
)
def test_equal_documents_stay_together(repeated):
    one, other = repeated(numbered(200)).split([0.5, 0.5])
    assert not firsts(one) & firsts(other) and len(firsts(one) | firsts(other)) == 200


@pytest.mark.parametrize("kind", ["messages", "strings", "unpaired"])
def test_all_answers_to_a_prompt_stay_together(run, kind):
    def record(prompt, answer):
        if kind == "unpaired":
            return chat(prompt, answer, label=answer == "a")
        if kind == "strings":
            return {"prompt": prompt, "chosen": f"It is {answer}", "rejected": "It is not"}
        return {"prompt": chat(prompt)["messages"], "chosen": reply(answer), "rejected": reply("no")}

    options = {"unpaired": {"shape": "unpaired"}, "strings": {"as_chat": False}}.get(kind, {})
    store = run(*(record(f"question {number}?", answer) for number in range(60) for answer in "abc"), **options)
    one, other = ({(side.origin(at)[1] - 1) // 3 for at in range(len(side))} for side in store.split([0.5, 0.5]))
    assert not one & other and min(len(one), len(other)) > 15


def test_pairs_in_memory_go_by_their_common_start():
    pairs = TokenStore.from_tokens(
        [[prompt, 7, answer + side] for prompt in range(50) for answer in (100, 200) for side in (0, 1)], pairs=True
    )
    one, other = pairs.split([0.5, 0.5])
    assert not firsts(one) & firsts(other) and len(one) + len(other) == 200


def test_a_jsonl_dataset_keeps_the_turns_of_a_chat_together(tmp_path, byte_tokenizer):
    file = write(tmp_path / "chats.jsonl", [chat(str(number), "b", "c", "d") for number in range(40)])
    turns = tokpack.JsonlDataset(
        file, tokenizer=byte_tokenizer, chat_template=PLAIN, split_turns=True, cache_dir=tmp_path
    )
    one, other = ({side.origin(at) for at in range(len(side))} for side in turns.split([0.5, 0.5]))
    assert not one & other and len(one | other) == 40


@pytest.mark.parametrize(
    "fractions", [[0.99, 0.01], [0.01, 0.98, 0.01], [0.5, 0, 0.5], [0, 0.001, 0.999], [0.999, 0.001, 0]]
)
def test_each_part_of_a_tiny_store_gets_a_document(fractions):
    for seed in range(30):
        parts = numbered(3).split(fractions, seed)
        assert [len(part) > 0 for part in parts] == [fraction > 0 for fraction in fractions]
        assert sorted(document for part in parts for document in documents(part)) == documents(numbered(3))


def test_too_few_distinct_documents_are_refused():
    store = numbered(1).sample(4.0)
    with pytest.raises(ValueError, match=r'only 1.*by="index"'):
        store.split([0.5, 0.5])
    assert [*map(len, store.split([0.5, 0.5], by="index"))] == [2, 2]


@pytest.mark.parametrize("count", [10, 2000])
def test_a_side_is_split_again_only_with_another_seed(count):
    training, _ = numbered(count).split([0.8, 0.2])
    for side in training, training.filter(training.lengths > 0), pickle.loads(pickle.dumps(training)):
        with pytest.raises(ValueError, match="another seed, as in seed=1"):
            side.split([0.75, 0.25])
    _, quarter = training.split([0.75, 0.25], seed=1)
    assert len(quarter) == pytest.approx(len(training) / 4, rel=0.15, abs=2)


def test_a_saved_side_is_known_by_its_hashes_and_the_whole_may_be_split_again(tmp_path):
    parts = numbered(2000).split([0.8, 0.2])
    for at, part in enumerate(parts):
        with pytest.raises(ValueError, match="one side of a split"):
            part.save(tmp_path / str(at)).split([0.5, 0.5])
    assert [*map(firsts, TokenStore.concat(parts).split([0.8, 0.2]))] == [*map(firsts, parts)]


def test_a_side_of_a_split_by_a_column_is_refused_likewise(tokenize):
    store = tokenize([{"text": str(number), "site": number % 50} for number in range(200)], keep=["site"])
    training, _ = store.split([0.8, 0.2], by="site")
    with pytest.raises(ValueError, match="split by 'site' with the seed 0"):
        training.split([0.5, 0.5], by="site")
    assert all(map(len, training.split([0.5, 0.5])))


def test_an_integer_above_one_is_refused_as_a_ratio_with_both_meanings():
    store = numbered(1000)
    for ratio in 100, np.int64(100):
        with pytest.raises(ValueError, match=r"sample\(100\.0\).*sample\(100 / len\(data\)\)"):
            store.sample(ratio)
    assert [len(store.sample(ratio)) for ratio in (100.0, 100 / len(store), 1, 0)] == [100_000, 100, 1000, 0]

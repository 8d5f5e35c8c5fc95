"""Groups, splits that stay put, duplicates, overlaps, and the accounts of filters."""

import json
import pickle
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import plain_overlaps
import pytest
import tokpack
import xxhash
from common import GPT2, documents, mixed_texts, run_cli, write
from hypothesis import given
from hypothesis import strategies as st
from small_chats import PLAIN
from tokpack import TokenStore, _native

GOLDEN = Path(__file__).parents[1] / "data/format-1/jobs"


def chat(name, turns, opening=None):
    messages = []
    for turn in range(turns):
        topic = opening if opening and not turn else name
        messages += [{"role": "user", "content": f"{topic} {turn}?"}, {"role": "assistant", "content": f"{topic}!"}]
    return {"messages": messages, "id": name}


@pytest.fixture
def chats(run):
    return run(*(chat(f"chat {number}", number % 3 + 1) for number in range(60)), split_turns=True, keep=["id"])


def sides(parts):
    return [set(part.column("id").tolist()) for part in parts]


def assert_adds_up(counts):
    assert counts["records"] + counts.get("further_turns", 0) == counts["documents"] + sum(counts["dropped"].values())


def test_groups_follow_views_and_saves(chats, tokenize, tmp_path):
    assert chats.groups[:5].tolist() == [0, 1, 3, 6, 7] and chats.groups[-1] == len(chats) == 120
    assert chats.select([1, 2, 4, 5, 0, 0]).groups.tolist() == [0, 2, 4, 5, 6]
    assert chats.select([]).groups.tolist() == [0]
    assert np.array_equal(chats.save(tmp_path / "saved", unit_bytes=300).groups, chats.groups)
    plain = tokenize([{"text": "a"}, {"text": "b"}])
    assert plain.groups is None
    assert TokenStore.concat([plain, chats]).groups[:5].tolist() == [0, 1, 2, 3, 5]


@pytest.mark.parametrize("by", [None, "content", "id"])
def test_a_split_never_parts_a_group_wherever_its_documents_are(chats, tmp_path, by):
    shuffled = chats.select(np.random.default_rng(0).permutation(120))
    rejoined = TokenStore.concat([chats.select(range(0, 120, 2)), chats.select(range(1, 120, 2))])
    for store in (chats, shuffled, shuffled.save(tmp_path / "saved", unit_bytes=300), rejoined, chats.sample(2.0)):
        parts = store.split([0.5, 0.3, 0.2], seed=1, by=by)
        assert sum(map(len, parts)) == len(store)
        assert sum(map(len, sides(parts))) == 60 and min(map(len, sides(parts))) > 4
        assert documents(pickle.loads(pickle.dumps(parts[1]))) == documents(parts[1])


def test_a_group_keeps_its_side_and_its_verdict_however_it_is_shuffled_filtered_or_saved(chats, run, tmp_path):
    held_out = sides(chats.split([0.5, 0.5], by="content"))[1]
    shuffled = chats.select(np.random.default_rng(0).permutation(120)).save(tmp_path / "shuffled")
    assert sides(shuffled.split([0.5, 0.5], by="content"))[1] == held_out
    for view in (chats.select(chats.groups[:-1]), chats.select(chats.groups[1:] - 1)):
        assert sides(view.split([0.5, 0.5], by="content"))[1] == held_out

    twice = run(chat("a", 2), chat("a", 2), split_turns=True)
    for number, order in enumerate([[1, 0, 2, 3], [0, 0, 1, 1]]):
        view = twice.select(order)
        assert view.save(tmp_path / str(number)).duplicates().tolist() == view.duplicates().tolist()
        assert view.duplicates().sum() == 2


def test_what_has_no_groups_is_split_by_position_only_when_asked(tmp_path, byte_tokenizer):
    released = tokpack.open(GOLDEN / "llama2-chat/finished")
    path = write(tmp_path / "chats.jsonl", [chat(str(number), 2) for number in range(20)])
    options = {
        "tokenizer": byte_tokenizer,
        "chat_template": PLAIN,
        "split_turns": True,
        "cache_dir": tmp_path / "cache",
    }
    plain = TokenStore.from_tokens(np.arange(20).reshape(-1, 1))
    for store in (
        released,
        tokpack.JsonlDataset(path, **options),
        plain.sample(2.0),
        TokenStore.concat([plain, plain]),
    ):
        parts = store.split([0.5, 0.5], seed=3, by="index")
        by_position = TokenStore.from_tokens(np.arange(len(store)).reshape(-1, 1)).split([0.5, 0.5], 3, by="index")
        assert documents(parts[0]) == documents(store.select(np.ravel(list(by_position[0]))))
        parts = store.split([0.5, 0.5])
        lines = [{part.origin(index) or part[index][0] for index in range(len(part))} for part in parts]
        assert all(lines) and not lines[0] & lines[1]


@pytest.mark.parametrize("by", ["content", "id"])
def test_no_document_changes_sides_after_an_append_and_copies_stay_together(tokenize, tmp_path, by):
    def side_of_each(store):
        found = {}
        for side, ids in enumerate(sides(store.split([0.8, 0.1, 0.1], seed=7, by=by))):
            assert not ids & found.keys()
            found |= dict.fromkeys(ids, side)
        return found

    generator = random.Random(0)
    earlier = {}
    for batch in range(4):
        numbers = [generator.randrange(3000) for _ in range(1000)]
        # A later float makes the whole column one of floats.
        records = [{"text": f"text {number}", "id": number} for number in numbers] + [{"text": "z", "id": 0.5}] * batch
        store = tokenize(write(tmp_path / f"{9 - batch}.jsonl", records), tmp_path / "store", append=True, keep=["id"])
        now = side_of_each(store)
        assert earlier.items() <= now.items()
        earlier = now
    assert np.bincount(list(now.values())) / len(now) == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert side_of_each(store.select(range(len(store))[::-1]).save(tmp_path / "saved")) == now


@pytest.mark.parametrize("by", ["record", "content", "site"])
def test_each_part_with_a_share_gets_a_document(tokenize, by):
    store = tokenize([{"text": f"text {at}", "site": str(at % 3)} for at in range(20)], keep=["site"])
    parts = store.split([0.9999, 0.0001], by=by)
    assert all(map(len, parts)) and sum(map(len, parts)) == 20
    with pytest.warns(UserWarning, match="the part of 0.0001 got none of the 20 documents"):
        assert [len(part) for part in store.split([0.9999, 0.0001], by="index")] == [20, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(store.split([1, 0], by=by)[1]) == 0


def test_the_sides_of_a_split_by_value_are_those_that_the_format_specifies(tokenize):
    def mix(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    store = tokenize([{"text": f"text {at}", "name": str(at), "id": at} for at in range(99)], keep=["name", "id"])
    hashes = {
        "content": [xxhash.xxh3_128_intdigest(ids.astype("<u4").tobytes()) % 2**64 for ids in store],
        "name": [xxhash.xxh3_64_intdigest(str(at).encode(), 4) for at in range(99)],
        "id": [xxhash.xxh3_64_intdigest(at.to_bytes(8, "little"), 2) for at in range(99)],
    }
    for by, own in hashes.items():
        expected = [at for at in range(99) if (mix(own[at] ^ mix(5)) >> 11) / 2**53 < 0.3]
        assert store.split([0.3, 0.7], seed=5, by=by)[0].column("id").tolist() == expected
    with pytest.warns(UserWarning, match="1 of 2 documents have no 'id'"):
        tokenize([{"text": "a"}, {"text": "b", "id": 1}], keep=["id"]).split([0.5, 0.5], by="id")


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=3), min_size=1, max_size=40))
def test_duplicates_are_the_documents_that_equal_an_earlier_one(tokens):
    ids, masks = ([np.array([token[at] for token in each], int) for each in tokens] for at in (0, 1))
    store = TokenStore.from_tokens(ids, loss_masks=[mask.astype(bool) for mask in masks])
    assert store.duplicates().tolist() == [each in tokens[:index] for index, each in enumerate(tokens)]


@pytest.mark.parametrize("max_in_memory", [0, 2**28])
def test_millions_of_documents_are_sorted_alike_in_memory_and_on_disk(max_in_memory):
    ids = np.random.default_rng(0).integers(0, 2_000_000, 2_500_000)
    ids[::3] = 7
    store = TokenStore.from_tokens(ids, offsets=np.arange(len(ids) + 1))
    expected = np.ones(len(ids), bool)
    expected[np.unique(ids, return_index=True)[1]] = False
    assert np.array_equal(_native.duplicates(store._native, max_in_memory), expected)


def test_duplicates_are_found_across_types_of_ids_and_judge_whole_groups(run, tmp_path):
    narrow = TokenStore.from_tokens([[5, 6]]).save(tmp_path / "narrow")
    wide = TokenStore.from_tokens([[70_000], [5, 6]]).save(tmp_path / "wide")
    assert TokenStore.concat([narrow, wide, TokenStore.from_tokens([[70_000]])]).duplicates().tolist() == [0, 0, 1, 1]
    assert not TokenStore.from_tokens([[1, 1], [2**16 + 1]]).duplicates().any()
    store = run(chat("a", 2, "same"), chat("b", 2, "same"), chat("a", 2, "same"), split_turns=True)
    assert store.duplicates().tolist() == [0, 0, 0, 0, 1, 1]
    assert store.select([5, 0, 2, 1, 4, 3]).duplicates().tolist() == [0, 1, 0, 1, 0, 0]
    assert store.select([0, 0, 1, 1]).duplicates().tolist() == [0, 1, 0, 1]


def test_ctrl_c_ends_a_long_search():
    store = TokenStore.from_tokens([np.arange(2_000_000)]).select(np.zeros(10**6, int))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        # Left to finish, it would read 8 TB.
        with pytest.raises(KeyboardInterrupt):
            store.duplicates()
    finally:
        signal.signal(signal.SIGALRM, previous)


QUESTION = "If a train leaves Zürich at 9 and goes 80 km in each hour, when does it reach the Straße by the sea?"


@pytest.mark.parametrize(
    ("document", "text", "overlaps"),
    [
        ("Quiz:IF A\tTRAIN  leaves\nZÜRICH, at 9; and goes 80 km in each", QUESTION, True),
        ("if a train leaves Zürich at 9 and goes 80 km in", QUESTION, False),
        ("80 km in each hour when does it reach the STRASSE by the", QUESTION, True),
        ("if a train leaves Zu\u0308rich at ９ and goes 80 km in each", QUESTION, True),
        ("if a train leaves Zurich at 9 and goes 80 km in each", QUESTION, False),
        ("So, what's two plus two? Four.", "What’s two plus two", True),
        ("what's two plus twofold", "What’s two plus two", False),
        ("他问：一辆火车 九点出发，每小时行驶吗", "一辆火车九点出发每小时行驶八十公里", True),
        ("一辆火车九点出发每小时行", "一辆火车九点出发每小时行驶八十公里", False),
    ],
)
def test_what_counts_as_an_overlap(tokenize, document, text, overlaps):
    store = tokenize([{"text": document}])
    assert store.overlaps([text]).tolist() == plain_overlaps.overlaps([document], [text]) == [overlaps]
    assert store.overlaps(tokenize([{"text": text}], tokenizer=GPT2)).tolist() == [overlaps]


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("words", [1, 3, 7, 13])
def test_overlaps_agree_with_plain_python(tokenize, words):
    texts = [text for text in mixed_texts(600, seed=words) if text and "<eos>" not in text]
    generator = random.Random(words)
    wanted = [text[generator.randrange(20) :][: generator.randrange(120)].swapcase() for text in texts[: 2 * words]]
    expected = plain_overlaps.overlaps(texts, wanted, words)
    assert tokenize([{"text": text} for text in texts]).overlaps(iter(wanted), words).tolist() == expected
    assert 0 < sum(expected) < len(texts)


def test_a_prompt_matches_though_its_completion_follows_with_no_space(tokenize):
    store = tokenize([{"prompt": "How many did she sell in April", "completion": "72"}])
    assert store.overlaps(["How many did she sell in April"]).tolist() == [True]


def test_overlaps_judge_whole_groups_and_say_what_they_cannot_use(chats, run):
    store = run(chat("one two three four five", 3, "other"), chat("b", 2), split_turns=True)
    assert store.overlaps(["One, two, three, four, five!"]).tolist() == [1, 1, 1, 0, 0]
    with pytest.warns(UserWarning, match="1 of 2 texts have fewer than 5 words"):
        assert not store.overlaps(["one two three four", QUESTION]).any()
    for texts, error in [([{"text": QUESTION}], TypeError), ([], ValueError)]:
        with pytest.raises(error, match="text"):
            store.overlaps(texts)
    with pytest.raises(tokpack.StoreError, match="without a tokenizer"):
        TokenStore.from_tokens([[1]]).overlaps([QUESTION])


def test_counts_add_up_through_append_filter_and_save(tokenize, tmp_path):
    options = {"chat_template": PLAIN, "split_turns": True, "drop_longer_than": 70, "append": True}
    for name in "ab":
        records = [chat(f"{name}{number % 7}", number % 7 % 3 + 1) for number in range(20)]
        store = tokenize(write(tmp_path / f"{name}.jsonl", records), tmp_path / "store", **options)
        assert_adds_up(store.counts)
    unique = store.filter(~store.duplicates(), reason="duplicate")
    short = unique.filter(unique.lengths < unique.lengths.max(), reason="long")
    dropped = {"duplicate": len(store) - len(unique), "long": len(unique) - len(short), **store.counts["dropped"]}
    assert short.counts["dropped"] == dropped and len(dropped) == 3 and min(dropped.values()) > 0
    assert (short.counts["records"], short.counts["tokens"]) == (40, short.lengths.sum())
    assert_adds_up(short.counts)

    saved = short.save(tmp_path / "saved", unit_bytes=100)
    assert (
        saved.counts
        == saved.save(tmp_path / "again").counts
        == pickle.loads(pickle.dumps(short)).counts
        == short.counts
    )
    assert_adds_up(TokenStore.concat([saved, store]).counts)
    assert short.filter(short.lengths > 0).counts["dropped"] == dropped
    assert not any("unusable" in warning for warning in saved.report(tmp_path / "report.html"))


def test_the_filter_command(tokenize, tmp_path):
    texts = ["fine", QUESTION, "fine", "what is two plus two, you ask", "also fine"]
    store = tokenize([{"text": text, "id": id} for id, text in enumerate(texts)], keep=["id"])
    questions = write(tmp_path / "questions.jsonl", [{"question": QUESTION.upper()}])
    others = tokenize([{"text": "What is two plus two?"}])
    flags = "--duplicates", "--overlaps", questions, others.path, "--field", "question"
    done = json.loads(run_cli("filter", store.path, "--output", tmp_path / "clean", *flags, "--json").stdout)
    assert done["counts"]["dropped"] == {"duplicate": 1, "overlap": 2}
    assert tokpack.open(tmp_path / "clean").column("id").tolist() == [0, 4]
    assert b"--duplicates" in run_cli("filter", store.path, "--output", tmp_path / "none", status=2).stderr
    assert b"duplicate  1" in run_cli("filter", store.path, "--output", tmp_path / "unique", "--duplicates").stdout


def test_an_empty_result_is_refused_and_replaces_nothing(tokenize):
    store = tokenize([{"text": QUESTION}])
    refused = run_cli("filter", store.path, "--overlaps", store.path, "--output", store.path, "--overwrite", status=1)
    assert b"no documents to save" in refused.stderr
    assert tokpack.open(store.path).verify()["documents"] == 1


def test_a_join_of_whole_stores_keeps_what_they_dropped(tokenize):
    first, second = tokenize([{"text": "a"}, {"text": ""}]), tokenize([{"text": "a"}])
    expected = {"records": 3, "documents": 2, "tokens": 4, "dropped": {"empty": 1}}
    nested = tokpack.TokenStore.concat([tokpack.TokenStore.concat([first]), second])
    for whole in tokpack.TokenStore.concat([first, second]), nested, tokpack.open([first.path, second.path]):
        assert whole.counts == expected
        assert whole.filter(~whole.duplicates(), reason="duplicate").counts["dropped"] == {"empty": 1, "duplicate": 1}

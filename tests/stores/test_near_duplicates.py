"""Near duplicates, against exact Jaccard similarity in plain Python."""

import itertools
import json
import os
import random

import numpy as np
import pytest
import tokpack
from common import flip, random_store, run_cli, tree, write
from plain_similarity import edited, jaccard, linked, shingles
from small_chats import PLAIN, chat
from tokpack import TokenStore, _native

WORDS = random.Random(0)


def words(count):
    return " ".join("".join(WORDS.choices("abcdefghijklmnopqrstuvwxyz", k=WORDS.randint(2, 8))) for _ in range(count))


def with_a_typo(text):
    return text[: len(text) // 2] + "#" + text[len(text) // 2 + 1 :]


def families(seed, count=60, vocabulary=50_000):
    """Returns shuffled documents, of which most are edits of each other, and many at any threshold."""
    generator = random.Random(seed)
    documents = []
    for _ in range(count):
        family = [[generator.randrange(vocabulary) for _ in range(generator.choice([0, 3, 30, 200, 900]))]]
        for _ in range(generator.randrange(8)):
            parent = generator.choice(family)
            family.append(edited(parent, 0.6, generator.uniform(0.7, 1), generator) or parent)
        documents += family
    generator.shuffle(documents)
    return documents


@pytest.mark.parametrize("similarity", [0.5, 0.6, 0.7, 0.8, 0.9])
def test_pairs_above_the_threshold_are_found_and_none_below_it(similarity):
    generator = random.Random(1)
    originals = [[generator.randrange(50_000) for _ in range(generator.choice([150, 600]))] for _ in range(400)]
    above = [edited(ids, similarity + 0.05, similarity + 0.07, generator) for ids in originals[:300]]
    below = [edited(ids, similarity - 0.03, similarity - 1e-9, generator) for ids in originals[300:]]
    copies = {index: copy for index, copy in enumerate(above + below) if copy}
    clusters = TokenStore.from_tokens([*originals, *copies.values()]).clusters(similarity)
    is_found = clusters[400:] == list(copies)
    is_above = np.array(list(copies)) < 300
    assert is_above.sum() > 200 and is_found[is_above].mean() >= 0.98
    assert (~is_above).sum() > 50 and not is_found[~is_above].any()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("similarity", [0.7, 0.9, 1])
def test_every_cluster_is_linked_by_exact_similarity_and_named_by_its_first(seed, similarity):
    documents = families(seed, vocabulary=[50_000, 200_000, 50, 50_000][seed])
    store = TokenStore.from_tokens(documents)
    clusters = store.clusters(similarity)
    sets = dict(enumerate(map(shingles, documents)))
    for first in np.unique(clusters).tolist():
        members = {index: sets[index] for index in np.flatnonzero(clusters == first).tolist()}
        assert first == min(members) and linked(first, members, similarity) == set(members)
    near = [
        pair for pair in itertools.combinations(sets, 2) if jaccard(*map(sets.get, pair)) >= min(similarity + 0.05, 1)
    ]
    assert np.mean([clusters[one] == clusters[other] for one, other in near]) >= 0.98
    assert np.array_equal(store.duplicates(similarity), clusters != np.arange(len(store)))
    assert not (store.duplicates() & ~store.duplicates(similarity)).any()


def crowd():
    """Returns so many edits of one page that the bounds on a bucket decide what is compared."""
    generator = np.random.default_rng(0)
    ids = np.tile(generator.integers(0, 50_000, 120), (3000, 1))
    for _ in range(3):
        ids[np.arange(3000), generator.integers(0, 120, 3000)] = generator.integers(0, 3, 3000)
    return [*ids.tolist(), *families(9)]


def test_clusters_depend_on_no_threads_shards_types_or_spilling(tmp_path):
    store = TokenStore.from_tokens(crowd())
    expected = store.clusters(0.9)
    assert 100 < len(np.unique(expected)) < len(store) - 100
    assert np.array_equal(store.save(tmp_path / "small", unit_bytes=5000).clusters(0.9), expected)
    assert np.array_equal(_native.clusters(store._native, 0.9, None, None, max_in_memory=0)[0], expected)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert np.array_equal(store.clusters(0.9), expected)
    finally:
        os.sched_setaffinity(0, cores)


def test_further_documents_only_join_clusters_and_never_part_one():
    store = TokenStore.from_tokens(crowd())
    whole = store.clusters(0.9)
    for count in 1, 700, 3100:
        earlier = store[:count].clusters(0.9)
        assert np.array_equal(whole[earlier], whole[:count])
        changed = np.flatnonzero(earlier != whole[:count])
        assert np.isin(whole[changed], whole[count:]).all()


def test_an_append_marks_an_old_document_only_if_it_joins_two_clusters():
    first, middle, last = (list(range(start, start + 100)) for start in (0, 8, 16))
    assert TokenStore.from_tokens([first, last, first[1:]]).duplicates(0.8).tolist() == [False, False, True]
    assert TokenStore.from_tokens([first, last, middle]).duplicates(0.8).tolist() == [False, True, True]


def test_a_million_copies_and_edits_of_one_page_are_one_cluster():
    ids = np.tile(np.arange(60, dtype=np.uint16), (1_000_000, 1))
    ids[::2, -1] = np.arange(500_000) % 60_000
    assert not TokenStore.from_tokens(ids.ravel(), offsets=60 * np.arange(1_000_001)).clusters().any()


SYSTEM = "\n".join(words(60) for _ in range(8))
END = "{{ '<eos>' if m.role == 'assistant' }}"
TEMPLATES = {
    "with control tokens": PLAIN,
    "with line breaks": "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "\n\n{% endfor %}",
    "with spaces": "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + " {% endfor %}",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_system_prompt_or_one_answer_makes_no_chats_alike(run, template, train_on):
    question, answer, refusal = words(40), words(80), words(80)
    chats = [
        *(chat(words(4), "yes") for _ in range(200)),
        *(chat(words(4), refusal) for _ in range(3 if train_on == "assistant" else 1)),
        *(chat(question, words(4)) for _ in range(3 if train_on == "assistant" else 1)),
        chat(question, answer),
        chat(question, with_a_typo(answer)),
        chat(with_a_typo(question), answer),
    ]
    options = {"chat_template": TEMPLATES[template], "system": SYSTEM, "train_on": train_on, "on_discard": "warn"}
    store = run(*chats, **options)
    count = len(chats)
    assert store.clusters().tolist() == [*range(count - 2), count - 3, count - 3]


def test_questions_on_one_passage_are_not_alike_wherever_it_stands(run):
    passage = words(300)
    layouts = ["{passage}\n{0}", "{0}\n{passage}", "{passage} {0}", "{0} {passage}", "{0} {passage} {1}"]
    prompts = [layout.format(words(3), words(3), passage=passage) for layout in layouts for _ in range(5)]
    for answer in "yes", words(80):
        assert not run(*(chat(prompt, answer) for prompt in prompts)).duplicates(0.7).any()
    assert not run(*(chat(f"{passage} Is {number} odd?", "yes") for number in (1, 3, 5))).duplicates(0.7).any()


def test_each_reply_of_a_chat_must_be_alike(run):
    start = words(30), words(200)
    endings = [("a", "True", "b", "False"), ("a", "False", "b", "True"), ("a", "True", "b", "True")]
    for split_turns in False, True:
        assert not run(*(chat(*start, *each) for each in endings), split_turns=split_turns).duplicates(0.7).any()


def test_pairs_that_differ_in_what_their_sides_differ_in_are_not_alike(run):
    steps = words(200)
    for layout in "{steps} So {0}.", "{0}, since {steps}", "{0}, since {steps} So {0}.":
        sides = [[layout.format(number, steps=steps) for number in pair] for pair in ((4, 5), (5, 4))]
        records = [{"prompt": "Sum?", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
        assert not run(*records, as_chat=True).duplicates(0.7).any()


def test_a_twin_is_found_among_thousands_of_chats_with_one_system_prompt_and_answer(run):
    questions = [words(30) for _ in range(3000)]
    store = run(
        *(chat(each, "Yes, that is quite right.") for each in [*questions, *map(with_a_typo, questions[:50])]),
        system=SYSTEM,
    )
    assert store.clusters().tolist() == [*range(3000), *range(50)]


def test_ids_with_masks_and_no_tokenizer_are_judged_by_their_questions_too():
    system, answer = list(range(1000, 1500)), list(range(2000, 2100))
    questions = [list(range(10)), list(range(10, 20)), list(range(10))]
    answers = [answer, answer, answer[:-1]]
    ids = [system + question + own for question, own in zip(questions, answers, strict=True)]
    masks = [[0] * 510 + [1] * len(own) for own in answers]
    assert TokenStore.from_tokens(ids, loss_masks=masks).clusters().tolist() == [0, 1, 0]


def test_pairs_are_alike_only_if_both_sides_are(run):
    prompt, good, bad = words(30), words(300), words(20)
    sides = [(good, bad), (bad, good), (good, words(20)), (with_a_typo(good), bad)]
    records = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    store = run(*records, as_chat=True)
    assert store.clusters().tolist() == [0, 0, 2, 2, 4, 4, 0, 0]
    assert store.filter(~store.duplicates(0.8), reason="near").counts["dropped"] == {"near": 1}

    start = list(range(1000))
    unmasked = [start + list(range(first, first + 20)) for first in (2000, 3000, 4000, 5000)]
    assert TokenStore.from_tokens(unmasked, pairs=True).clusters().tolist() == [0, 0, 2, 2]


def test_answers_with_other_labels_are_not_alike(run):
    prompt, answer = words(30), words(60)
    answers = [(answer, True), (answer, False), (with_a_typo(answer), False), (with_a_typo(answer), True)]
    records = [{"prompt": prompt, "completion": text, "label": label} for text, label in answers]
    store = run(*records, shape="unpaired", as_chat=True)
    assert store.clusters().tolist() == [0, 1, 1, 0] and store.duplicates(0.8).tolist() == [False, False, True, True]


def test_turns_are_judged_with_their_whole_chat(run):
    turns = [words(40) for _ in range(4)]
    chats = [chat(*turns), chat(*turns[:2], words(40), words(40)), chat(*turns[:3], with_a_typo(turns[3]))]
    store = run(*chats, split_turns=True)
    assert store.clusters().tolist() == [0, 0, 2, 2, 0, 0]
    assert store.duplicates(0.8).tolist() == [False] * 4 + [True] * 2
    assert store[::-1].clusters().tolist() == [0, 0, 2, 2, 0, 0]


@pytest.mark.parametrize("similarity", [0.4, 80, float("nan"), True, "0.8"])
def test_a_similarity_out_of_range_is_refused(similarity):
    with pytest.raises((ValueError, TypeError), match="similarity must be"):
        random_store(3).duplicates(similarity)


def test_no_documents_have_no_clusters():
    assert random_store(3)[:0].clusters().tolist() == []


def test_tasks_share_out_the_signatures_and_damaged_ones_are_made_again(tmp_path):
    ids = np.random.default_rng(0).integers(0, 50_000, (600_000, 30), np.uint16)
    ids[-1000:, :-1] = ids[:1000, :-1]
    store = TokenStore.from_tokens(ids.ravel(), offsets=30 * np.arange(600_001)).save(tmp_path / "store")
    folder, expected = tmp_path / "signatures", store.clusters()
    assert np.count_nonzero(expected != np.arange(len(store))) > 990
    store.save_signatures(folder, task=(1, 2))
    assert len(tree(folder)) == 1
    store.save_signatures(folder, task=(0, 2))
    sound, inodes = tree(folder), [path.stat().st_ino for path in sorted(folder.iterdir())]
    assert np.array_equal(store.clusters(signatures=folder), expected)
    assert len(sound) == 3 and [path.stat().st_ino for path in sorted(folder.iterdir())] == inodes

    first, second, _ = sorted(folder.iterdir())
    second.write_bytes(first.read_bytes())
    flip(first, 1000)
    assert np.array_equal(store.clusters(signatures=folder), expected) and tree(folder) == sound
    assert np.array_equal(store[::-1].clusters(signatures=folder), store[::-1].clusters())


def test_a_split_by_clusters_keeps_each_on_one_side_as_the_store_grows():
    store = TokenStore.from_tokens(families(5, 300))
    clusters = store.clusters()
    train, held_out = store.split([0.7, 0.3], by=clusters)
    assert len(train) + len(held_out) == len(store) and len(held_out) > 100
    assert not np.intersect1d(clusters[train.indices], clusters[held_out.indices]).size
    assert np.array_equal(store.with_column("c", clusters).split([0.7, 0.3], by="c")[1].indices, held_out.indices)
    earlier = store[:500].split([0.7, 0.3], by=clusters[:500])[1]
    assert np.array_equal(earlier.indices, held_out.indices[held_out.indices < 500])
    with pytest.raises(ValueError, match="one side of a split by these values"):
        train.split([0.5, 0.5], by=clusters[train.indices])
    with pytest.raises(ValueError, match="from the very view"):
        train.split([0.5, 0.5], by=clusters)


def test_values_that_would_part_a_record_are_refused_with_a_cure(run):
    store = run(*(chat(*map(str, range(number, number + 4))) for number in range(20)), split_turns=True)
    values = np.arange(len(store))
    for split in (
        lambda: store.split([0.5, 0.5], by=values),
        lambda: store.with_column("v", values).split([0.5, 0.5], by="v"),
    ):
        with pytest.raises(ValueError, match="documents 0 and 1 are of one record") as caught:
            split()
    cured = eval(str(caught.value).partition("as in ")[2])
    assert all(set(np.diff(part.groups)) == {2} for part in store.split([0.5, 0.5], by=cured))


def test_records_are_split_by_values_too(tmp_path):
    records = tokpack.JsonlDataset(write(tmp_path / "a.jsonl", map(str, range(200))), cache_dir=tmp_path)
    one, other = records.split([0.5, 0.5], by=[f"site {number % 20}" for number in range(200)])
    sites = [{int(record["text"]) % 20 for record in part} for part in (one, other)]
    assert sites[0] | sites[1] == set(range(20)) and not sites[0] & sites[1]


@pytest.fixture
def two_stores(tokenize):
    texts = [words(50) for _ in range(60)]
    return tokenize({"text": each} for each in texts[:40]), tokenize(
        {"text": each} for each in [*texts[38:], *map(with_a_typo, texts[:5])]
    )


@pytest.mark.parametrize("flags", [[], ["--no-copy"]])
def test_the_command_filters_several_stores_and_says_what_each_step_removed(two_stores, tmp_path, flags):
    first, second = two_stores
    quiz = write(tmp_path / "quiz.jsonl", [{"question": first.decode(index)} for index in (10, 11)])
    code = write(tmp_path / "code.jsonl", [{"prompt": first.decode(11)}])
    command = ["filter", first.path, second.path, "--similarity", 0.8, "-o", tmp_path / "out", *flags]
    command += ["--overlaps", quiz, code, "--field", "question", "--field", "prompt"]
    result = json.loads(run_cli(*command, "--json").stdout)
    assert result["counts"]["dropped"] == {"duplicate": 2, "near_duplicate": 5, "overlap": 2}
    assert result["overlaps"] == {str(quiz): 2, str(code): 1}
    assert len(tokpack.open(tmp_path / "out")) == 58 and (tmp_path / "out/tokens").exists() != bool(flags)
    assert f"2 with {quiz}" in run_cli(*command).stdout.decode()


def test_the_command_shares_out_its_signatures(two_stores, tmp_path):
    command = ["filter", *(store.path for store in two_stores), "--similarity", 0.8, "-o", tmp_path / "out"]
    assert b"need --signatures" in run_cli(*command, "--task", "0/2", status=2).stderr
    assert b"outside of --output" in run_cli(*command, "--signatures", tmp_path / "out/in", status=2).stderr
    command += ["--signatures", tmp_path / "signatures"]
    run_cli(*command, "--task", "0/2")
    assert len(tree(tmp_path / "signatures")) == 1 and not (tmp_path / "out").exists()
    run_cli(*command)
    assert len(tokpack.open(tmp_path / "out")) == 60 and len(tree(tmp_path / "signatures")) == 1


def test_the_command_splits_as_the_library_does_and_destroys_nothing(two_stores, tmp_path):
    paths = [store.path for store in two_stores]
    store, outputs = tokpack.open(paths), [tmp_path / "train", tmp_path / "test"]
    command = ["split", *paths, "--fractions", 0.5, 0.5, "--output"]
    run_cli(*command, *outputs)
    expected = store.split([0.5, 0.5])
    assert [tokpack.open(output).fingerprint for output in outputs] == [part.fingerprint for part in expected]
    # Each cluster goes where its first document does by content, which no append to an earlier store changes.
    run_cli(*command, *outputs, "--overwrite", "--similarity", 0.8, "--no-copy")
    for output, part in zip(outputs, expected, strict=True):
        assert np.array_equal(tokpack.open(output).indices, np.flatnonzero(np.isin(store.clusters(), part.indices)))

    before = tree(tmp_path)
    assert b"is being split" in run_cli(*command, paths[0], outputs[1], "--overwrite", status=2).stderr
    assert b"named twice" in run_cli(*command, outputs[0], outputs[0], "--overwrite", status=2).stderr
    assert b"one folder for each" in run_cli(*command, outputs[0], status=2).stderr
    assert b"already holds" in run_cli(*command, tmp_path / "new", outputs[1], "--seed", 1, status=1).stderr
    assert tree(tmp_path) == before


def test_the_report_has_the_largest_clusters(tokenize, tmp_path):
    page = "<script>" + words(50)
    texts = [words(50), page, page, with_a_typo(page), page + "!"]
    warnings = tokenize({"text": each} for each in texts).report(tmp_path / "a.html")
    assert any(warning.startswith("2 of 5 documents have nearly the same") for warning in warnings)
    html = (tmp_path / "a.html").read_text()
    assert f"<tr><td>1</td><td>4</td><td>{4 * len(page) + 5:,}</td>" in html and "<script>" not in html

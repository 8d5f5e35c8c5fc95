"""Stores, views and `verify`."""

import json
import multiprocessing
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokpack
from common import as_records, documents, mixed_texts, random_store, tree, write
from tokpack import TokenStore

SEQUENCES = [[1, 2, 3], [], [4], [5, 70_000]]
MASKS = [[False, True, True], [], [True], [False, True]]


@pytest.fixture
def store(tokenize, tmp_path):
    return tokenize(write(tmp_path / "data.jsonl", mixed_texts(100)), unit_bytes=8000)


def masks(store):
    return [store.loss_mask(index).tolist() for index in range(len(store))]


def test_ragged_and_flat_tokens_survive_saving(tmp_path):
    ragged = TokenStore.from_tokens(SEQUENCES, loss_masks=MASKS, eos_id=9)
    flat = TokenStore.from_tokens(
        np.array([1, 2, 3, 4, 5, 70_000], ">u4"), offsets=[0, 3, 3, 4, 6], loss_masks=[0, 1, 1, 1, 0, 1]
    )
    saved = ragged.save(tmp_path / "saved", unit_bytes=8)
    for each in (ragged, flat, saved, tokpack.open(saved.path, mmap=False), pickle.loads(pickle.dumps(ragged))):
        assert (documents(each), masks(each), each.lengths.tolist()) == (SEQUENCES, MASKS, [3, 0, 1, 2])
        assert each.fingerprint == ragged.fingerprint
        assert each.origin(0) is None
    assert (saved.eos_id, len([*saved.path.glob("tokens/*.bin")])) == (9, 2)
    with pytest.raises(IndexError):
        saved[4]


def test_the_fingerprint_covers_ids_lengths_and_masks():
    variants = [([[1, 2], [3]], None), ([[1], [2, 3]], None), ([[1, 2], [4]], None), ([[1, 2], [3]], [[0, 1], [1]])]
    assert len({TokenStore.from_tokens(ids, loss_masks=mask).fingerprint for ids, mask in variants}) == 4


@pytest.mark.parametrize(("highest", "dtype"), [(65_498, "uint16"), (65_499, "int32")])
def test_the_width_follows_megatrons_rule(tmp_path, highest, dtype):
    saved = TokenStore.from_tokens([[highest]]).save(tmp_path / "saved")
    assert np.fromfile(saved.prefixes[0] + ".bin", dtype).tolist() == [highest]


def test_lists_may_stand_beside_other_sequences():
    sequences = [[1, 2], (3,), np.array([4, 5]), [np.int64(6), 2**31 - 1]]
    store = TokenStore.from_tokens(sequences, loss_masks=[[0, True], [1], [False, 1.0], (1, 1)])
    assert [ids.tolist() for ids in store] == [[1, 2], [3], [4, 5], [6, 2**31 - 1]]
    assert [store.loss_mask(index).tolist() for index in (0, 2)] == [[False, True]] * 2


@pytest.mark.parametrize(
    ("sequences", "options", "error"),
    [
        ([[1.5]], {}, TypeError),
        ([1, 2], {}, TypeError),
        ([[-100]], {}, ValueError),
        ([[1], [2**31]], {}, ValueError),
        ([[1], [2, 2.5]], {}, TypeError),
        ([[True, False]], {}, TypeError),
        ([1, 2], {"offsets": [0, 3]}, ValueError),
        ([1, 2], {"offsets": [0, -1, 2]}, ValueError),
        ([[1, 2], [3]], {"loss_masks": [[1], [1, 1]]}, ValueError),
        ([[1, 2]], {"loss_masks": [[-100, 2]]}, ValueError),
    ],
)
def test_wrong_tokens_are_refused(sequences, options, error):
    with pytest.raises(error):
        TokenStore.from_tokens(sequences, **options)


def test_an_id_that_does_not_fit_is_never_wrapped(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([1, 0, 2**32 + 1, 0]))
    with pytest.raises(tokpack.StoreError, match="document 1 has an id outside"):
        tokpack.open(tmp_path / "ids.npy", eos_id=0).save(tmp_path / "saved")


def test_views(store, tmp_path):
    everything = documents(store)
    assert documents(store.select([3, -1, 3]).select([1, 2])) == [everything[-1], everything[3]]
    assert documents(store.filter(store.lengths > 150)) == [ids for ids in everything if len(ids) > 150]
    times = np.bincount([store.sample(2.3, seed=1).origin(index)[1] for index in range(230)])[1:]
    assert sorted(times) == [2] * 70 + [3] * 30
    assert (
        store.sample(0.3, seed=1).fingerprint == store.sample(0.3, seed=1).fingerprint != store.sample(0.3).fingerprint
    )
    parts = store.split([0.9, 0.07, 0.03], by="index")
    assert [*map(len, parts)] == [90, 7, 3]
    assert sorted(documents(TokenStore.concat(parts))) == sorted(everything)
    mixed = TokenStore.concat([parts[2], TokenStore.from_tokens([[7, 8]], loss_masks=[[0, 1]]), store])
    saved = mixed.save(tmp_path / "saved")
    assert (documents(saved), masks(saved)) == (documents(mixed), masks(mixed))
    assert masks(saved)[3] == [False, True] and all(masks(saved)[4])
    assert [*map(saved.origin, range(104))] == [*map(mixed.origin, range(104))]
    assert (saved.fingerprint, saved.decode(4)) == (mixed.fingerprint, store.decode(0))
    with pytest.raises(tokpack.StoreError, match="save"):
        _ = parts[0].prefixes
    for wrong in (lambda: store.select([100]), lambda: store.filter([1] * 100), lambda: store.split([0.5, 0.2])):
        with pytest.raises(ValueError):
            wrong()


def test_stores_of_different_tokenizers_do_not_join(store, tokenize):
    with pytest.raises(tokpack.MismatchError, match="differ in their tokenizer"):
        TokenStore.concat([store, tokenize(as_records(["x"]), tokenizer="openai-community/gpt2")])


def last_row(dataset):
    return dataset[-1]["input_ids"].tolist()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataset_pickles_small_and_reopens_in_a_worker(store, method):
    dataset = tokpack.PackedDataset(TokenStore.concat([store.sample(50.0), store.split([0.5, 0.5])[1]]), 64)
    assert len(pickle.dumps(dataset)) < 2000
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(last_row, [dataset]) == last_row(dataset)


def test_a_pickle_notices_a_replaced_store(store, tokenize):
    pickled = pickle.dumps(store)
    tokenize(as_records(mixed_texts(100, seed=1)), store.path, overwrite=True)
    with pytest.raises(tokpack.MismatchError):
        pickle.loads(pickled)


def test_a_newer_format_is_refused_by_name(store):
    (store.path / "manifest.json").write_text(json.dumps({"format": "tokpack-store", "version": 4}))
    with pytest.raises(tokpack.StoreError, match=r"format version 4.*Upgrade tokpack"):
        tokpack.open(store.path)


@pytest.mark.parametrize("pattern", ["tokens/*.bin", "tokens/*.idx", "origins/*", "tokenizer/*/tokenizer.json"])
def test_verify_finds_any_changed_byte(store, pattern):
    path = next(store.path.glob(pattern))
    sound = path.read_bytes()
    damaged = [
        sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), len(sound) // 40 + 1)
    ]
    for content in [*damaged, sound[:-2], sound + b"\0\0"]:
        path.unlink()
        path.write_bytes(content)
        with pytest.raises(tokpack.StoreError, match=f"{path.stem}.* is damaged"):
            tokpack.open(store.path).verify()


def test_random_damage_never_panics(store):
    generator, sound, refused = np.random.default_rng(0), tree(store.path), 0
    names = sorted(name for name in sound if name.endswith((".idx", ".runs", "manifest.json")))
    for name in generator.choice(names, 400):
        content = bytearray(sound[name])
        content[generator.integers(len(content))] = generator.choice([0, 48, 57, 127, 255])
        (store.path / name).unlink()
        (store.path / name).write_bytes(content)
        try:
            opened = tokpack.open(store.path)
            assert len(list(tokpack.PackedDataset(opened, 512))) > 0 < len([*map(opened.origin, range(len(opened)))])
        except tokpack.TokpackError:
            refused += 1
        (store.path / name).unlink()
        (store.path / name).write_bytes(sound[name])
    assert refused > 50


def test_what_format_1_wrote_still_opens(tmp_path):
    """These files are never to be written anew: they stand for what users have on disk."""
    folder = shutil.copytree(Path(__file__).parents[1] / "data/format-1", tmp_path / "old")
    text, masked = tokpack.open(folder / "text"), tokpack.open(folder / "masked")
    assert [*map(text.decode, range(len(text)))] == ["first<eos>", "second<eos>", "third é<eos>"]
    assert (text.origin(2), text.skipped()) == (("<stdin>", 5), [("<stdin>", 3, "null")])
    assert (documents(masked), masks(masked)) == (SEQUENCES, MASKS)
    assert text.verify()["checksums"] + masked.verify()["checksums"] == 3
    plan = tokpack.PackPlan.load(folder / "text.plan")
    assert list(plan) == list(tokpack.pack(text, 8, seed=3))
    assert len(list(tokpack.PackedDataset(text.select([0, 1, 2]), 8, plan=plan))) == 3


def test_long_chains_of_views_are_pickled(tmp_path):
    filtered = joined = store = random_store(700, (2, 5)).save(tmp_path / "store")
    for _ in range(600):
        filtered = filtered.filter(np.arange(len(filtered)) != 1)
        joined = tokpack.TokenStore.concat([joined, store.select([0])])
    for view in (filtered, joined):
        assert documents(pickle.loads(pickle.dumps(view))) == documents(view)

"""`save(copy=False)`: stores that point into other stores."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
import tokpack
from common import documents, flip, random_store, run_cli, tree, write
from small_chats import chat
from tokpack import Loader, PackedDataset, TokenStore


def records(first, count):
    return [{"text": f"Record {number} " * (number % 9 + 1), "id": number} for number in range(first, first + count)]


@pytest.fixture
def grow(tokenize, tmp_path):
    """Appends 200 records to a store in `data/`."""

    def grow(name, first):
        path = write(tmp_path / f"{name}-{first}.jsonl", records(first, 200))
        return tokenize(path, tmp_path / "data" / name, keep=["id"], append=True, unit_bytes=4000)

    return grow


@pytest.fixture
def view(grow):
    store = grow("web", 0)
    view = store.filter(store.column("id") % 3 > 0, reason="third")
    return view.with_column("score", view.lengths / 7).with_token_column("twice", [2 * ids for ids in view])


def described(store):
    return {
        "ids": documents(store),
        "origins": [store.origin(index) for index in range(len(store))],
        "columns": {name: store.column(name).tolist() for name in store.columns},
        "tokens": {
            name: [store.token_column(name, at).tolist() for at in range(len(store))] for name in store.token_columns
        },
        "facts": (store.counts, store.eos_id, store.indices.tolist(), store.fingerprint, store.decode(0)),
        "identity": store._native.identity(16, True),
    }


@pytest.mark.parametrize("seed", range(25))
def test_any_view_opens_as_it_was_saved(grow, tmp_path, seed):
    generator = random.Random(seed)
    grow("web", 0)
    known = [grow("web", 200), grow("code", 1000), tokpack.open(tmp_path / "data/web", revision=0, eos_id=7)]
    steps = [
        lambda view: view.filter(np.arange(len(view)) % 4 < 3, reason=generator.choice([None, "fourth"])),
        lambda view: view.select(generator.choices(range(len(view)), k=50)),
        lambda view: view[::-1],
        lambda view: view.sample(1.5),
        lambda view: view.with_column("name", [generator.choice([None, "é", ""]) for _ in range(len(view))]),
        lambda view: view.with_column("id", np.arange(len(view)) + 2**60),
        lambda view: TokenStore.concat([view, generator.choice(known)]),
        lambda view: view.save(tmp_path / f"{generator.random()}", copy=False),
    ]
    view = generator.choice(known)
    for _ in range(generator.randrange(7)):
        known.append(view := generator.choice(steps)(view))
    saved = view.save(tmp_path / "saved", copy=False)
    assert described(saved) == described(pickle.loads(pickle.dumps(saved))) == described(view)
    saved.verify()


def test_it_is_small(tmp_path):
    store = random_store(100_000, (5, 20)).save(tmp_path / "store")
    store.filter(np.random.default_rng(0).random(len(store)) < 0.7).save(tmp_path / "view", copy=False)
    assert sum(map(len, tree(tmp_path / "view").values())) < len(store) / 2


def test_plans_and_states_of_a_view_fit_its_saved_form_also_after_an_append(view, grow, tmp_path):
    def loaders(store, **plan):
        run = tokpack.Run({"web": store}, [tokpack.Stage(steps=30, seq_len=64, global_batch_size=2)])
        return Loader(PackedDataset(store, 64, **plan), global_batch_size=2), Loader(run)

    PackedDataset(view, 64).plan.save(tmp_path / "view.plan")
    view.save(tmp_path / "view", copy=False)
    assert len(grow("web", 200)) == 400
    saved = tokpack.open(tmp_path / "view")
    assert described(saved) == described(view)
    for running, resumed in zip(loaders(view), loaders(saved, plan=tmp_path / "view.plan"), strict=True):
        batches = iter(running)
        next(batches)
        resumed.load_state_dict(running.state_dict())
        for one, other in zip(batches, resumed, strict=True):
            assert one["input_ids"].tolist() == other["input_ids"].tolist()
            assert one.token_column("twice").tolist() == other.token_column("twice").tolist()


def test_it_needs_no_revision_in_a_runs_file(grow, tmp_path):
    grow("web", 0)
    grow("web", 200)[:300].save(tmp_path / "data/view", copy=False)
    grow("web", 400)
    text = b"sources: {web: data/view}\nstages: [{steps: 3, seq_len: 64, global_batch_size: 2}]\n"
    run_cli("forecast", write(tmp_path / "run.yaml", text))
    info = json.loads(run_cli("info", tmp_path / "data/view", "--json").stdout)
    assert info["sources"] == [{"path": str(tmp_path / "data/web"), "revision": 1}] and info["revisions"] == [300]


def test_it_moves_with_its_sources_or_alone(view, tmp_path):
    expected = described(view)
    view.save(tmp_path / "data/views/clean", copy=False)
    shutil.copytree(tmp_path / "data/views/clean", tmp_path / "alone")
    assert described(tokpack.open(tmp_path / "alone")) == expected
    (tmp_path / "data").rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(tmp_path / "moved/views/clean")
    for path in "moved/views/clean", "link", "moved/views":
        assert described(tokpack.open(tmp_path / path)) == expected
    with pytest.raises(tokpack.StoreError, match=f"not there, and not at {tmp_path}/data/web either") as caught:
        tokpack.open(tmp_path / "alone")
    assert caught.value.reason == "not_found"


@pytest.mark.parametrize("change", [{"text": "Other"}, {"id": -1}])
def test_a_replaced_source_is_named_and_its_return_is_the_cure(view, tokenize, tmp_path, change):
    view.save(tmp_path / "view", copy=False)
    shutil.copytree(tmp_path / "data/web", tmp_path / "backup")
    path = write(tmp_path / "web-0.jsonl", [*records(0, 199), records(199, 1)[0] | change])
    tokenize(path, tmp_path / "data/web", keep=["id"], overwrite=True, unit_bytes=4000)
    with pytest.raises(tokpack.MismatchError, match=f"store {tmp_path}/data/web, which has been replaced"):
        tokpack.open(tmp_path / "view")
    shutil.rmtree(tmp_path / "data/web")
    (tmp_path / "backup").rename(tmp_path / "data/web")
    assert len(tokpack.open(tmp_path / "view")) == len(view)


def test_a_repair_of_the_source_changes_nothing(view, tokenize, tmp_path):
    expected = described(view.save(tmp_path / "view", copy=False))
    next((tmp_path / "data/web/tokens").glob("*.bin")).unlink()
    with pytest.raises(tokpack.StoreError, match="data/web again, run its tokenize call again with repair"):
        tokpack.open(tmp_path / "view").verify()
    tokenize(tmp_path / "web-0.jsonl", tmp_path / "data/web", keep=["id"], repair=True, unit_bytes=4000)
    assert described(tokpack.open(tmp_path / "view")) == expected


def test_damage_to_any_of_its_files_is_named_and_the_same_save_mends_it(view, tmp_path):
    view.save(tmp_path / "view", copy=False)
    sound = tree(tmp_path / "view")
    for path in (tmp_path / "view").glob("*/*"):
        flip(path, 40)
        with pytest.raises(tokpack.StoreError, match=f"{path.name} is damaged"):
            tokpack.open(tmp_path / "view").verify()
        view.save(tmp_path / "view", copy=False)
        assert tree(tmp_path / "view") == sound
    assert len(sound) == 5


def test_it_never_takes_the_place_of_its_source(view, tmp_path):
    saved, before = view.save(tmp_path / "view", copy=False), tree(tmp_path / "data")
    (tmp_path / "link").symlink_to(tmp_path / "data/web")
    for own, path in (view, "data/web"), (saved, "link"):
        with pytest.raises(tokpack.StoreError, match="holds the tokens of these documents"):
            own.save(tmp_path / path, copy=False, overwrite=True)
    with pytest.raises(tokpack.StoreError, match="holds the tokens of the saved view"):
        saved.save(tmp_path / "data/web", overwrite=True)
    assert tree(tmp_path / "data") == before


def test_views_and_stores_replace_each_other_only_with_overwrite(view, tokenize, tmp_path):
    path = tmp_path / "out"
    saved = view.save(path, copy=False)
    calls = [
        lambda **options: saved[:10].save(path, copy=False, **options),
        lambda **options: view.save(path, **options),
        lambda **options: view.save(path, copy=False, **options),
        lambda **options: tokenize(records(0, 5), path, **options),
    ]
    for call, has_tokens in zip(calls, [False, True, False, True], strict=True):
        before = tree(path)
        with pytest.raises(tokpack.MismatchError, match=f"replace its {len(tokpack.open(path))} documents"):
            call()
        assert tree(path) == before
        call(overwrite=True).verify()
        assert (path / "tokens").exists() == has_tokens != any(path.glob("origins/*.indices"))


@pytest.mark.parametrize("options", [{"append": True}, {"repair": True}])
def test_no_job_writes_into_it(view, tokenize, tmp_path, options):
    view.save(tmp_path / "view", copy=False)
    before = tree(tmp_path / "view")
    with pytest.raises(tokpack.TokpackError):
        tokenize(tmp_path / "web-0.jsonl", tmp_path / "view", **options)
    assert tree(tmp_path / "view") == before


def test_documents_that_are_in_no_store_must_be_copied(view, byte_tokenizer, tmp_path):
    cached = tokpack.JsonlDataset(tmp_path / "web-0.jsonl", tokenizer=byte_tokenizer, cache_dir=tmp_path / "cache")
    foreign = tokpack.open(tokpack.open(tmp_path / "data/web").prefixes[0])
    for number, other in enumerate(
        [random_store(5), cached, TokenStore.concat([tokpack.open(tmp_path / "data/web"), foreign])]
    ):
        with pytest.raises(tokpack.StoreError, match="Save a copy, without copy=False"):
            other.save(tmp_path / f"{number}", copy=False)
        assert other.save(tmp_path / f"{number}").fingerprint == other.fingerprint


def test_masks_groups_pairs_and_skipped_records_come_through(run, tmp_path):
    with pytest.warns(tokpack.TokenLossWarning):
        turns = run(
            *(chat("a", "b", "c", str(number)) for number in range(9)),
            {"messages": 5},
            split_turns=True,
            on_error="skip",
        )
    pairs = run(*({"prompt": "a", "chosen": "b", "rejected": str(number)} for number in range(9)), as_chat=True)
    for name, store in {"turns": turns, "pairs": pairs}.items():
        view = store.filter(np.arange(18) >= 4, reason="first")
        saved = view.save(tmp_path / name, copy=False)
        assert described(saved) == described(view) and saved.skipped() == store.skipped()
        assert (saved.groups.tolist(), saved.has_pairs) == (view.groups.tolist(), view.has_pairs)

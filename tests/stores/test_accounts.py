"""Views, joins and saved stores keep the accounts, the skipped records and the provenance of their stores."""

import pickle
import warnings

import numpy as np
import pytest
import tokpack
from common import jsonl, write
from small_chats import PLAIN, chat
from tokpack import TokenStore

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
DROPPED = {"empty": 2, "invalid_json": 1}


@pytest.fixture
def make(tokenize, tmp_path):
    def store(name):
        texts = [f"{name} {number}" for number in range(40)]
        return tokenize(write(tmp_path / name, jsonl([*texts, "", ""]) + b"{broken\n"), on_error="skip", unit_bytes=200)

    return store


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_views_joins_and_saves_counts_each_loss_once(make, tmp_path, seed):
    random = np.random.default_rng(seed)
    store, dropped = make("a.jsonl"), dict(DROPPED)
    for number in range(5):
        match random.integers(5):
            case 0:
                store = store.save(tmp_path / str(number), unit_bytes=100)
            case 1:
                store = TokenStore.concat(store.split([0.5, 0.5], by="index"))
            case 2:
                halves = enumerate(store.split([0.5, 0.5], by="index"))
                store = tokpack.open([half.save(tmp_path / f"{number}-{at}").path for at, half in halves])
            case 3:
                store = pickle.loads(pickle.dumps(store.select(random.permutation(len(store)))))
            case 4:
                store = store.filter(np.arange(len(store)) >= 3, reason="first")
                dropped["first"] = dropped.get("first", 0) + 3
        tokens = sum(map(len, store))
        assert store.counts == {"records": 43, "documents": len(store), "tokens": tokens, "dropped": dropped}
        assert store.skipped() == [(str(tmp_path / "a.jsonl"), 43, "invalid_json")]


def test_a_side_counts_its_own_documents_and_a_join_all_its_stores(make, tmp_path):
    first, second = make("a.jsonl"), make("b.jsonl")
    for side in first.split([0.8, 0.2]):
        assert (side.counts["records"], side.counts["dropped"]) == (len(side) + 3, DROPPED)
    both = TokenStore.concat([first.select([0]), second])
    assert both.counts["dropped"] == {"empty": 4, "invalid_json": 2}
    assert [path for path, _, _ in both.skipped()] == [str(tmp_path / name) for name in ("a.jsonl", "b.jsonl")]
    assert both.skipped(limit=1) == first.skipped()


@pytest.mark.parametrize("files", ["skipped/*", "origins/*", "tokenizer/*/tokenizer.json"])
def test_a_view_of_a_join_verifies_every_file_of_each_store(make, files):
    first, second = make("a.jsonl"), make("b.jsonl")
    damaged = next(second.path.glob(files))
    write(damaged, damaged.read_bytes()[:-1] + b"?")
    with pytest.raises(tokpack.StoreError, match=damaged.name):
        TokenStore.concat([first, second]).select([0, -1]).verify()


def test_saved_chats_remember_their_template(run, tmp_path):
    one, other = run(chat("a", "b")), run(chat("c", "d"), chat_template=" " + PLAIN)
    saved = one.select([0]).save(tmp_path / "saved")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        TokenStore.concat([saved, one])
    with pytest.warns(UserWarning, match="2 different chat templates"):
        TokenStore.concat([saved, other])


def test_a_run_of_shared_prefixes_refuses_a_state_of_other_groups():
    def loader(groups):
        sequences = [[1, 2, 3, last] for last in range(4, 8)]
        store = TokenStore.from_tokens(sequences, loss_masks=[[0, 0, 0, 1]] * 4, groups=groups)
        stages = [tokpack.Stage(64, seq_len=16, global_batch_size=1)]
        return tokpack.Loader(tokpack.Run({"trees": store}, stages, share_prefix=True))

    saved = loader([0, 2, 4])
    saved.seek(1)
    loader([0, 2, 4]).load_state_dict(saved.state_dict())
    with pytest.raises(tokpack.MismatchError, match="groups"):
        loader([0, 1, 4]).load_state_dict(saved.state_dict())


def test_a_revision_and_the_documents_after_it_count_each_loss_once(make, tokenize, tmp_path):
    more = write(tmp_path / "more.jsonl", jsonl(["more", ""]))
    grown = tokenize(more, make("a.jsonl").path, on_error="skip", append=True)
    joined = TokenStore.concat([grown.revisions[0], grown.select([40])])
    assert joined.counts["dropped"] == grown.counts["dropped"] == {"empty": 3, "invalid_json": 1}
    assert len(joined.skipped()) == 1


def test_equal_files_have_a_loss_each(tokenize, tmp_path):
    stores = [tokenize(write(tmp_path / name, jsonl(["text", ""]))) for name in ("a.jsonl", "b.jsonl")]
    assert TokenStore.concat(stores).counts["dropped"] == {"empty": 2}


def test_a_view_of_split_turns_counts_chats_as_records(tokenize):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    store = tokenize([{"messages": turns * 3}] * 4, chat_template=PLAIN, split_turns=True)
    halves = store.split([0.5, 0.5], by="index")
    assert [(half.counts["records"], half.counts["documents"]) for half in halves] == [(2, 6), (2, 6)]
    assert TokenStore.concat(halves).counts["records"] == 4

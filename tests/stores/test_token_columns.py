"""Values follow their documents and their tokens, through views, files and packing."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from agent_chats import random_chats
from common import write
from tokpack import Loader, MismatchError, PackedDataset, Run, Stage, TokenStore

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
SMALL = TokenStore.from_tokens([[5, 6, 7], [], [8, 9]])


def value_of(ids):
    """Each value says which token it belongs to."""
    return np.stack([ids, -ids], axis=-1).astype(np.float32) / 2


def with_values(store):
    store = store.with_token_column("pair", [value_of(ids) for ids in store]).with_token_column("id", list(store))
    return store.with_column("sum", [int(ids.sum()) for ids in store])


def chats(generator, **grouping):
    sequences, masks = random_chats(generator, 24, most_turns=8, longest=6, texts=0 if grouping else 0.1)
    return with_values(TokenStore.from_tokens(sequences, loss_masks=masks, eos_id=0, **grouping))


@pytest.mark.parametrize("seed", range(120))
def test_each_target_has_its_own_tokens_value_after_any_views_saves_and_packing(tmp_path, seed):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    grouping = pick({}, {}, {"pairs": True}, {"groups": range(0, 25, 3)})
    step = 2 if "pairs" in grouping else 1
    store = chats(generator, **grouping)
    for number in range(generator.integers(0, 6)):
        store = pick(
            lambda store: store.sample(1.7, seed),
            lambda store: store.split([0.8, 0.2], seed, by="index")[0],
            lambda store: store.select(
                (generator.permutation(len(store) // step)[:, None] * step + range(step)).ravel()
            ),
            lambda store: store.filter(np.arange(len(store)) // step % 5 != 1, reason="fifth"),
            lambda store: store[step:],
            lambda store: TokenStore.concat([chats(generator, **grouping), store]),
            lambda store, number=number: store.save(tmp_path / str(number), unit_bytes=pick(2000, 10**9)),
            lambda store: pickle.loads(pickle.dumps(store)),
            with_values,
        )(store)

    options = {"overflow": pick("drop", "truncate", *([] if step == 2 else ["turns", "window"]))}
    options |= pick({}, {"share_prefix": True}, {"share_prefix": "record"}, {"align": 4}, {"format": "megatron"})
    options |= pick({}, {"format": "shifted"}) if "format" not in options else {}
    if step == 1 and "share_prefix" not in options and generator.random() < 0.4:
        options |= pick({"overflow": "split", "repeat_bos": 1}, {"overflow": "split", "strategy": "concat"})
    style = {"padding_free": pick(False, True)} if options.keys() <= {"overflow", "align"} else {}
    if seed % 3:
        loader = Loader(PackedDataset(store, 96, **options), global_batch_size=4, **style)
        stores = {None: store}
    else:
        stores = {"one": store, "other": chats(generator, **grouping)}
        stages = [Stage(steps=2, seq_len=96, global_batch_size=4), Stage(steps=2, seq_len=128)]
        loader = Loader(Run(stores, stages, **options), dp_rank=1, dp_world_size=2, **style)

    targets = 0
    for whole in loader:
        for batch in [whole, *whole.micro_batches(1), pickle.loads(pickle.dumps(whole))]:
            is_target = batch["loss_mask"] > 0 if "loss_mask" in batch else batch["labels"] != -100
            assert np.array_equal(batch.token_column("id")[is_target], batch["labels"][is_target])
            assert np.array_equal(batch.token_column("pair")[is_target], value_of(batch["labels"][is_target]))
            own = [stores[source][index] for source, index in zip(batch.sources, batch.documents, strict=True)]
            assert batch.column("sum").tolist() == [ids.sum() for ids in own]
            targets += is_target.sum()
    assert targets


@pytest.mark.parametrize("options", [{}, {"share_prefix": True}, {"format": "shifted"}, {"align": 4}], ids=str)
def test_unpacked_values_can_be_added_as_a_column(options):
    store = chats(np.random.default_rng(0))
    arrays = [None] * len(store)
    for batch in Loader(PackedDataset(store, 256, **options), global_batch_size=3):
        for index, values in zip(batch.documents, batch.unpack(batch["labels"].clip(0)), strict=True):
            arrays[index] = values
    added = store.with_token_column("label", arrays)
    for index, ids in enumerate(store):
        assert np.array_equal(added.token_column("label", index), ids * store.loss_mask(index))


def test_a_context_slice_cuts_values_as_it_cuts_its_labels():
    batch = next(iter(Loader(PackedDataset(chats(np.random.default_rng(0)), 256), global_batch_size=2)))
    batch["ids"], batch["next"] = batch.token_column("id"), batch.token_column("id", shifted=True)
    for part in (batch.context_slice(rank, 4, "zigzag") for rank in range(4)):
        for name, labels in ("ids", part["labels"]), ("next", part["shift_labels"]):
            assert np.array_equal(part[name][labels != -100], labels[labels != -100])


def test_copies_of_one_document_may_have_different_values_and_indices_say_which_it_is():
    view = (
        SMALL.select([2, 0, 2]).with_column("n", ["a", None, "c"]).with_token_column("v", [[1, 2], [3, 4, 5], [6, 7]])
    )
    assert view[::-1].indices.tolist() == [2, 0, 2] and SMALL.indices.tolist() == [0, 1, 2]
    assert view[::-1].column("n").tolist() == ["c", None, "a"] and view[::-1].token_column("v", 0).tolist() == [6, 7]
    assert not SMALL.columns and not SMALL.token_columns


@pytest.mark.parametrize(
    "values",
    [
        [True, None, False],
        [1, 2, None],
        [0.5, 1, 2],
        np.float32([1, 2, 3]),
        np.array(["a", "", "c"]),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    ],
    ids=str,
)
def test_an_added_column_is_saved_and_may_replace_a_stored_one(tmp_path, values):
    stored = SMALL.with_column("x", ["old"] * 3).save(tmp_path / "old")
    saved = stored.with_column("x", values).save(tmp_path / "new")
    assert saved.column("x").tolist() == np.ma.array(values, object).tolist() and saved.columns == ["x"]
    assert TokenStore.concat([SMALL, stored.with_column("x", values)]).column("x").tolist()[:3] == [None] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SMALL.with_column("x", [1, 2]), "one for each of the 3 documents"),
        (lambda: SMALL.with_column("x", [1, "2", 3]), "all strings, all numbers"),
        (lambda: SMALL.with_column("x", ["a", "\ud800", "é"]), "values must be valid Unicode"),
        (lambda: SMALL.with_column("x", [[1], [2, 3], [4]]), "values must be"),
        (lambda: SMALL.with_token_column("x", [1, 2, 3]), "use with_column"),
        (lambda: SMALL.with_token_column("x", [[1, 2], [], [1, 2]]), "document 0 has 3 tokens, and its array has 2"),
        (lambda: SMALL.with_token_column("x", [[[1]] * 3, [], [[1, 2]] * 2]), "the same shape"),
        (lambda: SMALL.with_token_column("x", [["a"] * 3, [], ["b"] * 2]), "a boolean, an integer or a float"),
        (lambda: with_values(SMALL).with_column("id", [1, 2, 3]), "Rename it"),
        (lambda: with_values(SMALL).token_column("ids", 0), "no token column 'ids'"),
    ],
)
def test_values_that_do_not_fit_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_documents_that_lack_the_column_are_never_given_zeros(tmp_path):
    joined = TokenStore.concat([with_values(SMALL), SMALL])
    with pytest.raises(MismatchError, match="document 3 has no token column"):
        joined.save(tmp_path / "joined")
    datasets = {"with": PackedDataset(with_values(SMALL), 8), "without": PackedDataset(SMALL, 8)}
    with pytest.raises(MismatchError, match="'without' has no token column"):
        next(iter(Loader(datasets, global_batch_size=2))).token_column("id")
    with pytest.raises(MismatchError, match="one type"):
        TokenStore.concat([with_values(SMALL), SMALL.with_token_column("id", [ids / 2 for ids in SMALL])])


def test_a_saved_store_is_known_by_its_values_and_their_damage_is_found_and_repaired(tmp_path):
    store = with_values(SMALL)
    saved = store.save(tmp_path / "store")
    with pytest.raises(MismatchError, match="already holds a store"):
        store.with_token_column("id", [ids + 1 for ids in SMALL]).save(saved.path)
    [path] = saved.path.glob("token-columns/*")
    records = np.fromfile(path, [("pair", "<f4", 2), ("id", "<i8")])
    assert records["id"].tolist() == [5, 6, 7, 8, 9]
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    for read in tokpack.open(saved.path).verify, lambda: tokpack.open(saved.path).token_column("id", 0):
        with pytest.raises(tokpack.StoreError, match="token-columns"):
            read()
    assert store.save(saved.path).token_column("pair", 0).tolist() == value_of(SMALL[0]).tolist()


RECORDS = [
    {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "logp": [0, 0, 0], "top": [[1, 2], [3, 4], [0, 0]], "r": 1},
    {"input_ids": [7, 8, 9], "attention_mask": [1, 1, 1], "logp": [None, -0.5, -2], "top": [[5, 6]] * 3, "r": 2},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["jsonl", "parquet", "records"])
def test_keep_takes_lists_beside_ids(tmp_path, form):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    source = {"jsonl": write(tmp_path / "a.jsonl", RECORDS), "parquet": tmp_path / "a.parquet", "records": RECORDS}[
        form
    ]
    options = {"shape": "tokens", "keep": ["logp", "r", "top"]}
    for _ in range(2):
        store = tokpack.tokenize(source, tmp_path / "store", **options)
    more = [{**RECORDS[0], "input_ids": [1, 2, 0], "logp": [1, 2, 3]}]
    store = tokpack.tokenize(write(tmp_path / "b.jsonl", more), store.path, append=True, **options)
    assert (store.columns, store.token_columns) == (["r"], ["logp", "top"]) and store.verify()["documents"] == 3
    np.testing.assert_equal(
        [store.token_column("logp", at).tolist() for at in range(3)], [[0, 0], [np.nan, -0.5, -2], [1, 2]]
    )
    assert store.token_column("top", 0).tolist() == [[1, 2], [3, 4]] and store.token_column("top", 0).dtype == np.int32

    [exported] = store.export(tmp_path / "out.parquet", "parquet")
    again = tokpack.tokenize(exported, tmp_path / "again", **options)
    assert all(np.array_equal(again.token_column("top", at), store.token_column("top", at)) for at in range(3))
    [packed] = store.export(tmp_path / "packed.parquet", "parquet", seq_len=8, seed=None, strategy="next-fit")
    assert pq.read_table(packed)["top"].to_pylist() == [[[1, 2], [3, 4], *[[5, 6]] * 3, [1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logp": [1, 2]}, "not a list of 3 numbers"),
        ({"logp": None}, "not a list"),
        ({"top": [[1]] * 3}, r"shape \[3, 2\]"),
        ({"logp": ["a"] * 3}, "no number"),
    ],
)
def test_a_kept_list_that_does_not_fit_its_ids_is_a_bad_record(tmp_path, change, message):
    path = write(tmp_path / "a.jsonl", [*RECORDS, RECORDS[1] | change])
    with pytest.raises(tokpack.InputError, match=f"line 3.*{message}"):
        tokpack.tokenize(path, tmp_path / "store", shape="tokens", keep=["logp", "top"])


def test_only_a_store_with_token_columns_is_of_the_second_version(tmp_path):
    for number, store in enumerate([SMALL.with_column("x", [1, 2, 3]), with_values(SMALL)], start=1):
        assert json.loads((store.save(tmp_path / str(number)).path / "manifest.json").read_text())["version"] == number

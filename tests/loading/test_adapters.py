"""`tokpack.adapters`, and that tokpack's own adapters use nothing else."""

import ast
import itertools
from pathlib import Path

import pytest
import tokpack
from tokpack import Loader, PackedDataset, Run, Stage, TokenStore
from tokpack.adapters import Feed

PACKAGE = Path(tokpack.__file__).parent
ADAPTERS = [path for name in ("hf", "lightning", "titan") for path in (PACKAGE / name).glob("*.py")]
STORE = TokenStore.from_tokens([[number, number] for number in range(10)])
DATASET = PackedDataset(STORE, 2)


def rows(batches):
    return [batch["input_ids"][:, 0].tolist() for batch in batches]


def private_attributes(paths, of_self):
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_"))
    return {node.attr for node in attributes if (ast.unparse(node.value) == "self") == of_self}


def test_no_adapter_touches_a_private_attribute_of_tokpack():
    ours = private_attributes(set(PACKAGE.rglob("*.py")) - set(ADAPTERS), of_self=True)
    assert {"_timeline", "_native", "_accounts"} <= ours
    assert not {name for name in private_attributes(ADAPTERS, of_self=False) & ours if not name.endswith("__")}


def test_a_feed_has_its_own_ranks_and_the_loaders_step():
    loader = Loader(DATASET, global_batch_size=4)
    own = rows(itertools.islice(Feed(loader, dp_rank=1, dp_world_size=2).batches(), 2))
    assert own == rows(Loader(DATASET, global_batch_size=4, dp_rank=1, dp_world_size=2))[:2]
    assert (loader.step, loader.dp_rank, loader.dp_world_size) == (2, 0, 1)
    with pytest.raises(ValueError, match="3 must divide"):
        Feed(loader, dp_rank=0, dp_world_size=3)


def test_a_trainers_epochs_hold_only_while_it_trains():
    loader = Loader(DATASET, global_batch_size=4)
    feed = Feed(loader)
    feed.begin_training(epochs=3, seed=7)
    expected = Loader(DATASET, global_batch_size=4, epochs=3, seed=7)
    assert rows(feed.batches()) == rows(expected)
    feed.end_training()
    assert loader.state_dict() == expected.state_dict()
    assert [*map(loader.trace, range(8))] == [*map(expected.trace, range(8))]
    loader.seek(0)
    assert len(loader) == 3


def test_more_epochs_go_on_from_a_short_last_step():
    feed = Feed(Loader(DATASET, global_batch_size=4))
    first = sum(batch.global_segments for batch in feed.batches())
    feed.begin_training(epochs=2, seed=0)
    assert (first, sum(batch.global_segments for batch in feed.batches())) == (10, 10)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader(DATASET, global_batch_size=2, epochs=3),
        lambda: Loader(Run({"a": STORE}, [Stage(16, seq_len=2, global_batch_size=2), Stage(32, seq_len=4)])),
    ],
    ids=["blend", "run"],
)
def test_an_earlier_state_is_the_one_that_the_loader_had_then(make):
    loader, states = make(), []
    batches = iter(loader)
    for step in range(6):
        loader.skip(step % 2)
        states.append(loader.state_dict())
        next(batches)
    assert all(state.keys() == states[0].keys() for state in states)
    assert all(isinstance(value, int | str) for value in states[-1].values())
    assert Feed(loader).state_at(5) == states[5] and loader.step == 6

"""From records to batches with no options: every trained token arrives once, or the call is refused."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import tokpack
from common import GPT2, write
from small_chats import PLAIN, chat

EOS = 256
SEEDS = range(60)


def words(generator, longest):
    return "".join(generator.choices("abc é\n", k=generator.randint(1, longest))).strip() or "a"


def trained(text):
    return [(id, True) for id in [*text.encode(), EOS]]


def turn(role, text, is_trained):
    """Returns the ids that `PLAIN` gives a message under the byte tokenizer, each with whether it is trained."""
    return [(id, False) for id in f"<{role}>".encode()] + [(id, is_trained) for id, _ in trained(text)]


def some_texts(generator, count):
    texts = [words(generator, generator.choice([8, 60, 300])) for _ in range(count)]
    return [{"text": text} for text in texts], [trained(text) for text in texts]


def some_chats(generator, count):
    chats = [[words(generator, 14) for _ in range(generator.choice([2, 2, 4]))] for _ in range(count)]
    roles = ["user", "assistant"] * 2
    documents = [
        [token for role, text in zip(roles, texts, strict=False) for token in turn(role, text, role == "assistant")]
        for texts in chats
    ]
    return [chat(*texts) for texts in chats], documents


def some_pairs(generator, count):
    records, documents = [], []
    for _ in range(count):
        prompt, chosen = words(generator, 14), words(generator, 14)
        sides = {"chosen": chosen, "rejected": chosen + "!"}
        replies = {name: [{"role": "assistant", "content": text}] for name, text in sides.items()}
        records.append({"prompt": chat(prompt)["messages"], **replies})
        documents += [turn("user", prompt, False) + turn("assistant", text, True) for text in sides.values()]
    return records, documents


MAKERS = {"texts": some_texts, "chats": some_chats, "pairs": some_pairs}


@pytest.fixture(scope="module")
def chat_tokenizer(byte_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat-tokenizer")
    for file in byte_tokenizer.iterdir():
        write(folder / file.name, file.read_bytes())
    write(folder / "chat_template.jinja", PLAIN.encode())
    return folder


def delivered(dataset, batch_size, ranks):
    """Counts each document's trained tokens in all batches, by their place and id, and returns the pieces' starts."""
    counts, starts = Counter(), set()
    for rank in range(ranks):
        loader = tokpack.Loader(dataset, global_batch_size=batch_size, dp_rank=rank, dp_world_size=ranks)
        for batch in loader:
            assert (batch["labels"][batch.segment_ids < 0] == -100).all()
            for segment, piece in enumerate(loader.trace(batch.step)):
                labels, ids = (batch[key][batch.segment_ids == segment] for key in ("labels", "input_ids"))
                counts.update(
                    (piece["document"], piece["start"] + at, labels[at]) for at in np.flatnonzero(labels >= 0)
                )
                if piece["start"]:
                    starts.add((piece["document"], piece["start"], ids[0]))
    return counts, starts


@pytest.mark.parametrize("kinds", [["texts"], ["chats"], ["pairs"], ["texts", "chats"]], ids=" and ".join)
@pytest.mark.filterwarnings("ignore:.*in pieces with nothing to learn")
def test_each_trained_token_is_delivered_once_or_the_packing_is_refused(tokenize, chat_tokenizer, kinds):
    outcomes = Counter()
    for seed in SEEDS:
        generator = random.Random(seed)
        made = [MAKERS[kind](generator, generator.randint(1, 25)) for kind in kinds]
        store = tokpack.TokenStore.concat([tokenize(records, tokenizer=chat_tokenizer) for records, _ in made])
        documents = [document for _, own in made for document in own]
        seq_len, ranks = generator.choice([48, 64, 100, 160]), generator.choice([1, 2, 3])

        sizes = [len(document) for document in documents if not all(is_trained for _, is_trained in document)]
        room = max(np.reshape(sizes, (-1, 2 if kinds == ["pairs"] else 1)).sum(axis=1), default=0)
        if room > seq_len:
            with pytest.raises(tokpack.PlanError, match=f"seq_len={room} holds them all"):
                tokpack.PackedDataset(store, seq_len)
            seq_len = int(room)
        outcomes[room == seq_len] += 1

        counts, later_starts = delivered(tokpack.PackedDataset(store, seq_len), ranks * generator.randint(1, 4), ranks)
        tokens = [
            (number, at, *token) for number, document in enumerate(documents) for at, token in enumerate(document)
        ]
        wanted = {(number, at, id) for number, at, id, is_trained in tokens if is_trained and at > 0}
        # A split text is a new document in each row, whose first token is an input and no target.
        first_tokens = {token for token in wanted if token[1] % seq_len == 0}
        assert counts == Counter(wanted - first_tokens), seed
        assert all(token in later_starts or token[2] == EOS for token in first_tokens), seed
    assert outcomes[False] and (outcomes[True] or kinds == ["texts"])


def test_the_readmes_example_delivers_every_document(tokenize):
    store = tokenize("examples/sample.jsonl", tokenizer=GPT2)
    batches = tokpack.Loader(tokpack.PackedDataset(store, seq_len=128), global_batch_size=2)
    assert {document for batch in batches for document in batch.documents} == set(range(11))


def test_the_last_rows_are_left_out_only_when_asked():
    dataset = tokpack.PackedDataset(tokpack.TokenStore.from_tokens([[1, 2, 3]] * 7), 3)
    assert [batch.global_targets for batch in tokpack.Loader(dataset, global_batch_size=4)] == [8, 6]
    assert [batch.global_targets for batch in tokpack.Loader(dataset, global_batch_size=4, drop_last=True)] == [8]


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("steps", [7, 50, 90])
def test_a_source_that_joins_at_a_resume_is_trained_as_often_as_the_others(steps, epochs):
    def loader(*names):
        stores = {"old": [[at, 1] for at in range(100)], "new": [[at, 1] for at in range(100, 170)]}
        datasets = {name: tokpack.PackedDataset(tokpack.TokenStore.from_tokens(stores[name]), 2) for name in names}
        return tokpack.Loader(datasets, global_batch_size=1, epochs=epochs)

    def documents(batches):
        return [batch["input_ids"][0, 0] for batch in batches]

    first, second, third = loader("old"), loader("old", "new"), loader("old", "new")
    seen = documents(itertools.islice(first, steps))
    second.load_state_dict(first.state_dict())
    batches = iter(second)
    seen += documents(itertools.islice(batches, 33))
    third.load_state_dict(second.state_dict())
    rest = documents(batches)
    assert documents(third) == rest and Counter(seen + rest) == dict.fromkeys(range(170), epochs)

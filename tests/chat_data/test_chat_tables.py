"""Chats from Parquet, Arrow and `datasets` come out as they do from JSON."""

import datetime
import decimal
import json
import random
import uuid

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokpack
from common import mixed_texts, write
from small_chats import PLAIN, call, chat, function, marked, result, text

# Everything that it writes shows in the text. It sorts keys, since a table's columns have one order for all rows.
WHOLE = (
    "{{ tools | tojson(sort_keys=true) if tools }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}"
    "{{ m.content }}{{ m.tool_calls | tojson(sort_keys=true) if m.tool_calls }}<eos>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def every_source(records, folder):
    lines = write(folder / "chats.jsonl", records)
    loaded = datasets.load_dataset("json", data_files=str(lines), split="train", cache_dir=str(folder / "cache"))
    loaded.to_parquet(folder / "chats.parquet")
    loaded.save_to_disk(folder / "saved")
    return {
        "JSONL": lines,
        "a JSON array": write(folder / "chats.json", json.dumps(records, indent=2, ensure_ascii=False).encode()),
        "Parquet": folder / "chats.parquet",
        "Arrow": folder / "saved",
        "datasets": loaded,
        "a generator": (record for record in records),
    }


def test_values_that_datasets_keeps_as_json_are_decoded(tokenize, tmp_path):
    records = [
        chat("q", "Café\nopen", tools=[tool("f", city="string")]),
        chat("q", {"content": [text("4")]}, tools=[tool("g", n="integer")]),
    ]
    sources = every_source(records, tmp_path)
    assert "arrow.json" in str(sources["datasets"].data.schema)
    texts = {name: marked(tokenize(source, chat_template=WHOLE)) for name, source in sources.items()}
    assert texts == dict.fromkeys(sources, texts["JSONL"]) and texts["JSONL"][0].endswith("[Café\nopen<eos>]")


def test_json_columns_need_no_arrow_schema(tokenize, tmp_path):
    table = pa.table({"text": pa.array(['"Caf\\u00e9"'], pa.json_())})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    assert tokenize(tmp_path / "a.parquet").decode(0) == "Café<eos>"


def random_chat(generator, texts):
    def content():
        words = next(texts)
        return [text(words[:3]), text(words[3:])] if generator.random() < 0.2 else words

    values = [1, -7, 2.5, True, "x", 'é "y"\n', [1, 2], {"deep": ["z"]}]
    messages = [{"role": "system", "content": content()}] if generator.random() < 0.3 else []
    for _ in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": content()})
        if generator.random() < 0.4:
            calls = [function("f", **{generator.choice("abc"): generator.choice(values)}) for _ in range(2)]
            messages += [{"role": "assistant", "content": None, "tool_calls": calls}, result(next(texts))]
        extras = generator.choice([{}, {}, {"reasoning_content": next(texts)}, {"weight": 1}, {"train": False}])
        messages.append({"role": "assistant", "content": content(), **extras})
    tools = [tool("f", **{generator.choice("abc"): generator.choice(["string", "integer"])})]
    return {"messages": messages, **generator.choice([{}, {"tools": tools}, {"tools": []}, {"label": False}])}


@pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_chats_have_one_fingerprint_from_every_source(tokenize, tmp_path, seed):
    generator = random.Random(seed)
    texts = iter(mixed_texts(2000, seed, max_fragments=6))
    records = [random_chat(generator, texts) for _ in range(generator.choice([4, 10, 60]))]
    records.append(chat("so that one", "is trained"))
    options = {"chat_template": WHOLE, "fields": {"weight": "label"}, "on_discard": "warn"}
    stores = {name: tokenize(source, **options) for name, source in every_source(records, tmp_path).items()}
    assert {name: store.fingerprint for name, store in stores.items()} == dict.fromkeys(
        stores, stores["JSONL"].fingerprint
    )


def test_rows_that_form_no_table_say_what_to_pass(tokenize):
    rows = datasets.IterableDataset.from_generator(lambda: iter([{"text": "a", "n": 1}, {"text": "b", "n": [2]}]))
    with pytest.raises(tokpack.InputError, match=r"pass iter\(dataset\)"):
        tokenize(rows)
    assert len(tokenize(iter(rows))) == 2


def with_value(column, key):
    """A table of one chat whose reply has this value under `key`, or as its call's argument `x`."""
    fields = {"role": pa.array(["assistant"]), "content": pa.array(["a"])}
    if key == "x":
        arguments = pa.StructArray.from_arrays([column], ["x"])
        calls = pa.StructArray.from_arrays([pa.array(["f"]), arguments], ["name", "arguments"])
        fields["tool_calls"] = pa.ListArray.from_arrays([0, 1], calls)
    else:
        fields[key] = column
    reply = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(list(fields.values()), list(fields)))
    return pa.table({"prompt": ["q"], "completion": reply})


MOMENT = datetime.datetime(2023, 4, 9, tzinfo=datetime.timezone.utc)
FOREIGN = {
    "timestamp": pa.array([MOMENT], pa.timestamp("us", "UTC")),
    "date": pa.array([MOMENT.date()]),
    "time": pa.array([datetime.time(1, 2)]),
    "duration": pa.array([datetime.timedelta(1)]),
    "decimal": pa.array([decimal.Decimal("1.5")]),
    "arrow.uuid": pa.array([uuid.UUID(int=5).bytes], pa.uuid()),
    "map": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
    "binary that is not UTF-8": pa.array([b"\xff"]),
}


@pytest.fixture(params=["table", "parquet"])
def read(request, tokenize, tmp_path):
    def run(table):
        pq.write_table(table, tmp_path / "a.parquet")
        return tokenize(table if request.param == "table" else tmp_path / "a.parquet", chat_template=WHOLE)

    return run


@pytest.mark.parametrize("name", FOREIGN)
def test_a_type_that_json_lacks_is_harmless_until_it_would_be_written(read, name):
    with pytest.warns(tokpack.TokenLossWarning, match="'when': 1"):
        assert marked(read(with_value(FOREIGN[name], "when"))) == ["<user>q<eos><assistant>[a<eos>]"]
    for key in ("content", "x"):
        with pytest.raises(tokpack.InputError, match=f"the type {name},"):
            read(with_value(FOREIGN[name], key))


def test_a_table_of_no_shape_has_all_its_columns_listed(read):
    with pytest.raises(tokpack.InputError, match=r'its fields are \["context", "question"\]'):
        read(pa.table({"context": ["c"], "question": ["q"]}))


def test_a_column_of_timestamps_is_no_text(tokenize):
    with pytest.raises(tokpack.InputError, match="is of the type timestamp, not text"):
        tokenize(pa.table({"text": FOREIGN["timestamp"]}))


def test_a_python_value_that_json_lacks_is_refused_too(run):
    with pytest.raises(tokpack.InputError, match="the type datetime,"):
        run(chat("q", call({"x": MOMENT})))


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(5)], ids=str)
def test_binary_content_is_its_text(read, run, kind):
    expected = ["<user>q<eos><assistant>[Café<eos>]"]
    assert marked(read(with_value(pa.array(["Café".encode()], kind), "content"))) == expected
    assert marked(run(chat("q", "Café".encode()), chat_template=PLAIN)) == expected


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0.1], pa.float32()),
        pa.array([float("-inf")]),
        pa.array([1e-7]),
        pa.array([2**63], pa.uint64()),
        pa.array(["v"]).dictionary_encode(),
        pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
        pa.array([[None, "v"]], pa.large_list(pa.large_string())),
    ],
    ids=lambda column: str(column.type),
)
def test_other_types_are_what_python_makes_of_them(read, column):
    table = with_value(column, "x")
    assert f'{{"x": {json.dumps(column[0].as_py())}}}' in read(table).decode(0)

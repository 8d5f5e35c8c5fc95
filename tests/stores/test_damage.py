"""Damage to a store's files is found before it is used, and can be repaired."""

import gzip
import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import tokpack
import xxhash
from common import documents, flip, jsonl, run_cli, tree, without_checksums, write
from small_chats import PLAIN
from tokpack import Loader, PackedDataset, Run, Stage

pytestmark = pytest.mark.filterwarnings("ignore::tokpack.TokenLossWarning")
CHAT_OPTIONS = {"chat_template": PLAIN, "split_turns": True, "keep": ["id"], "on_error": "skip", "unit_bytes": 3000}
TEXT_OPTIONS = {"keep": ["id"], "unit_bytes": 1500}
KINDS_IN_BLOCKS = [("tokens", "bin"), ("tokens", "idx"), ("masks", "mask")]


def chat(number):
    texts = [f"question {number}", f"answer {number} " * (number % 4 + 1), "more?", f"no {number}"]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": messages if number % 9 else "broken", "id": number}


def texts(name, count=60):
    return [{"text": f"{name} {number} " * (number % 5 + 1), "id": number} for number in range(count)]


@pytest.fixture
def make_chats(tokenize, tmp_path):
    """Makes a store with a file of every kind, in several shards."""
    chats = write(tmp_path / "chats.jsonl", map(chat, range(30)))
    filtered = tokpack.JsonlDataset(chats, cache_dir=tmp_path / "cache").select(np.arange(1, 30))
    return lambda **options: tokenize(filtered, tmp_path / "store", **CHAT_OPTIONS, **options)


@pytest.fixture
def make_texts(tokenize, tmp_path):
    files = [write(tmp_path / f"in/{name}.jsonl", texts(name)) for name in "ab"]
    return lambda **options: tokenize(files, tmp_path / "store", **TEXT_OPTIONS, **options)


def batches(source):
    return [(batch["input_ids"].tolist(), batch["labels"].tolist()) for batch in source]


def exported(store, folder, name, format, **options):
    store.export(folder / name, format, **options)
    return tree(folder)


def saved(store, folder):
    copy = store.filter(np.arange(len(store)) != 3).save(folder / "copy")
    return tree(copy.path)


def each_document(read):
    return lambda store, _: [read(store, index) for index in range(len(store))]


READS = {
    "index": lambda store, _: documents(store),
    "masks": each_document(lambda store, index: store.loss_mask(index).tolist()),
    "origins": each_document(tokpack.TokenStore.origin),
    "decode": each_document(tokpack.TokenStore.decode),
    "facts": lambda store, _: (store.counts, store.fingerprint, store.eos_id, store.vocab_size, store.columns),
    "lengths": lambda store, _: (store.lengths.tolist(), store.select(np.arange(len(store))[::-1]).lengths.tolist()),
    "column": lambda store, _: store.column("id").tolist(),
    "groups": lambda store, _: store.groups.tolist(),
    "skipped": lambda store, _: store.skipped(),
    "duplicates": lambda store, _: store.duplicates().tolist(),
    "split": lambda store, _: [part.fingerprint for part in store.split([0.5, 0.5])],
    "loader": lambda store, _: batches(Loader(PackedDataset(store, 256), global_batch_size=4)),
    "run": lambda store, _: batches(Loader(Run({"chats": store}, [Stage(2048, seq_len=256, global_batch_size=4)]))),
    "save": saved,
    "olmo": lambda store, folder: exported(store, folder, "olmo", "olmo"),
    "megatron": lambda store, folder: exported(store, folder, "pair", "megatron", drop_masks=True),
    "parquet": lambda store, folder: exported(store, folder, "table.parquet", "parquet"),
}


@pytest.mark.parametrize("mmap", [True, False])
def test_after_any_flipped_bit_each_read_is_right_or_names_the_file_and_verify_fails(make_chats, tmp_path, mmap):
    root = make_chats().path

    def read(name):
        shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
        return READS[name](tokpack.open(root, mmap=mmap), tmp_path / "scratch")

    expected = {name: read(name) for name in READS}
    files = sorted(root / name for name in tree(root))
    assert {file.suffix for file in files} == {
        *(".json", ".bin", ".idx", ".mask", ".runs", ".sources", ".jsonl", ".parquet", ".u64", ".u32", ".columns")
    }
    generator = random.Random(mmap)
    noticed = set()
    for file in files * 3:
        bit = generator.randrange(8 * file.stat().st_size)
        flip(file, bit)
        for name in READS:
            try:
                assert read(name) == expected[name], (file, bit, name)
            except tokpack.StoreError as error:
                assert str(file) in str(error) and error.path == str(file), (file, bit, name)
                noticed.add(name)
        with pytest.raises(tokpack.StoreError) as raised:
            tokpack.open(root, mmap=mmap).verify()
        assert str(file) in str(raised.value), (file, bit)
        flip(file, bit)
    assert noticed == set(READS)


def test_no_bit_of_a_manifest_can_change_unnoticed(tokenize):
    root = tokenize(texts("a", 2)).path
    for bit in range(8 * (root / "manifest.json").stat().st_size):
        flip(root / "manifest.json", bit)
        with pytest.raises(tokpack.StoreError, match=r"manifest\.json"):
            tokpack.open(root)
        flip(root / "manifest.json", bit)


def test_the_checksums_are_those_of_the_format_page(make_chats):
    root = make_chats().path
    content = (root / "manifest.json").read_bytes()
    manifest = json.loads(content)
    assert manifest["checksum"] == xxhash.xxh3_128_hexdigest(content[: content.rindex(b',"checksum"')])
    for unit in manifest["units"]:
        files = [root / f"{folder}/{unit['name']}.{kind}" for folder, kind in KINDS_IN_BLOCKS]
        ends = [(data, end) for data in map(Path.read_bytes, files) for end in [*range(0, len(data), 256), len(data)]]
        sums = np.fromfile(root / f"checksums/{unit['name']}.u32", "<u4")
        assert sums.tolist() == [zlib.crc32(data[:end]) for data, end in ends]


def test_tokens_that_change_after_they_were_first_read_are_noticed(tmp_path):
    store = tokpack.TokenStore.from_tokens([[7] * 1000] * 20).save(tmp_path / "store")
    assert store[10][0] == 7
    flip(f"{store.prefixes[0]}.bin", 8 * 20_000)
    with pytest.raises(tokpack.StoreError, match=r"\.bin is damaged"):
        store[10]


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", ["columns", "tokenizer.json", "tokenizer_config.json", "eos_id"])
def test_verify_fails_on_every_view_list_and_folder(make_texts, tokenize, tmp_path, damage, has_checksums):
    root = make_texts().path.rename(tmp_path / "in/store")
    other = tokenize(texts("c"), tmp_path / "in/other", **TEXT_OPTIONS).path
    if not has_checksums:
        without_checksums(root)
    whole = tokpack.open(root)
    opened = [whole, whole.select([0]), whole.split([0.5, 0.5])[1], *map(tokpack.open, ([other, root], root.parent))]
    for store in opened:
        store.verify()
    if damage == "columns":
        shutil.rmtree(root / "columns")
    elif damage == "eos_id":
        (root / "manifest.json").write_text(changed_eos(root))
    else:
        [file] = root.glob(f"tokenizer/*/{damage}")
        file.write_bytes(file.read_bytes()[:-3])
    for store in opened:
        with pytest.raises(tokpack.StoreError, match=str(root)):
            store.verify()


def changed_eos(root):
    manifest = json.loads((root / "manifest.json").read_text())
    manifest["vocabulary"]["eos_id"] = 10
    return json.dumps(manifest, separators=(",", ":")) + "\n"


def test_verify_names_each_damaged_shard_and_its_cure_makes_only_those_again(make_texts, byte_tokenizer, tmp_path):
    store = make_texts()
    sound = tree(store.path)
    first, _, third, *_ = store.prefixes
    flip(f"{first}.bin", 100)
    Path(f"{third}.idx").unlink()
    said = run_cli("verify", store.path, status=1).stderr.decode()
    assert [prefix for prefix in store.prefixes if prefix in said] == [first, third] and "--repair" in said
    command = "tokenize", tmp_path / "in", "-t", byte_tokenizer, "-o", store.path, "--keep", "id", "--unit-bytes", 1500
    assert b"--repair" in run_cli(*command, status=1).stderr
    done = json.loads(run_cli(*command, "--repair", "--json").stdout)
    assert (done["units_written"], done["units_reused"]) == (2, len(store.prefixes) - 2)
    assert tree(store.path) == sound


def test_a_repair_mends_any_file_but_the_manifest(make_chats):
    root = make_chats().path
    sound = tree(root)
    for name in sound.keys() - {"manifest.json"}:
        for damage in (lambda file: flip(file, 9), Path.unlink):
            damage(root / name)
            assert tree(make_chats(repair=True).path) == sound, name


def test_a_repair_keeps_the_order_of_appended_files_streams_and_compressed_shards(tokenize, tmp_path):
    inputs = [
        write(tmp_path / "in/z.jsonl", texts("z")),
        texts("stream"),
        write(tmp_path / "in/a.jsonl.gz", gzip.compress(jsonl(texts("a", 300)))),
    ]
    for each in inputs:
        store = tokenize(each, tmp_path / "store", append=True, **TEXT_OPTIONS)
    sound = tree(store.path)
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    for prefix in store.prefixes:
        is_of_the_stream = b"s\0t\0r\0e\0a\0m" in Path(f"{prefix}.bin").read_bytes()
        flip(f"{prefix}.bin", 3)
        right, wrong = (inputs[1], moved) if is_of_the_stream else (moved, texts("other"))
        with pytest.raises(tokpack.MismatchError, match=f"does not give: {Path(prefix).name}"):
            tokenize(wrong, store.path, repair=True, **TEXT_OPTIONS)
        assert tree(tokenize(right, store.path, repair=True, **TEXT_OPTIONS).path) == sound


def test_a_repair_from_changed_input_or_options_changes_nothing(make_texts, tmp_path):
    store = make_texts()
    flip(f"{store.prefixes[0]}.bin", 3)
    manifest = (store.path / "manifest.json").read_bytes()
    with pytest.raises(tokpack.MismatchError, match="eos was true"):
        make_texts(repair=True, eos=False)
    write(tmp_path / "in/a.jsonl", texts("x"))
    with pytest.raises(tokpack.MismatchError, match=r"does not give: \S+ from \S+a\.jsonl"):
        make_texts(repair=True)
    assert (store.path / "manifest.json").read_bytes() == manifest


COPIES = {
    "save": lambda store, folder: store.save(folder / "copy"),
    "filter": lambda store, folder: store.filter(np.arange(len(store)) % 2 == 0).save(folder / "copy"),
    "export": lambda store, folder: store.export(folder / "pair", "megatron"),
    "to_hf": lambda store, _: store.to_hf(),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_an_older_store_checks_its_digests(make_texts, tmp_path, copy):
    store = make_texts()
    without_checksums(store.path)
    flip(f"{store.prefixes[1]}.bin", 3)
    with pytest.raises(tokpack.StoreError, match=f"{store.prefixes[1]}.bin is damaged"):
        COPIES[copy](tokpack.open(store.path), tmp_path)


@pytest.mark.parametrize("option", ["repair", "overwrite"])
def test_an_older_store_gets_its_checksums_without_hiding_damage(make_texts, option):
    store = make_texts()
    sound = tree(store.path)
    without_checksums(store.path)
    flip(f"{store.prefixes[1]}.bin", 3)
    found = tree(make_texts(**{option: True}).path)
    assert {name for name in sound if found[name] != sound[name]} <= {"manifest.json"}
    flip(f"{store.prefixes[0]}.bin", 3)
    with pytest.raises(tokpack.StoreError, match="do not have their checksums"):
        documents(tokpack.open(store.path))


def test_a_restart_does_not_pass_a_damaged_shard_or_receipt_off_as_sound(make_texts, tokenize, tmp_path):
    make_texts(task=(0, 2))
    [shard, *_] = sorted((tmp_path / "store").glob("tokens/*.bin"))
    flip(shard, 3)
    [*_, receipt] = sorted((tmp_path / "store").glob("unfinished/*/0*.json"))
    receipt.write_bytes(receipt.read_bytes().replace(b'"records":', b'"records":1'))
    store = make_texts()
    assert store.counts["records"] == 120
    with pytest.raises(tokpack.StoreError, match=f"{shard} is damaged"):
        documents(store)


def test_saving_again_writes_only_the_damaged_shards(make_chats, tmp_path):
    view = make_chats().select(np.arange(40))
    root = view.save(tmp_path / "saved", unit_bytes=1500).path
    sound = tree(root)
    for name in sound.keys() - {"manifest.json"}:
        inodes = {
            file: file.stat().st_ino for file in root.glob("tokens/*.bin") if Path(name).name[:6] not in file.name[:6]
        }
        (root / name).unlink()
        with pytest.raises(tokpack.StoreError, match="run the same save again"):
            tokpack.open(root).verify()
        assert tree(view.save(root, unit_bytes=1500).path) == sound, name
        assert inodes and all(file.stat().st_ino == inode for file, inode in inodes.items())


def test_a_cache_that_has_lost_a_file_is_made_again(tmp_path, byte_tokenizer):
    options = {"tokenizer": byte_tokenizer, "cache_dir": tmp_path / "cache"}
    path = write(tmp_path / "a.jsonl", texts("a"))
    expected = tokpack.JsonlDataset(path, **options).decode(5)
    [shard] = (tmp_path / "cache").rglob("*.bin")
    shard.unlink()
    assert tokpack.JsonlDataset(path, **options).decode(5) == expected


def test_a_repair_finds_moved_files_of_one_name_and_size(tokenize, tmp_path):
    for day in "12":
        (tmp_path / "old" / day).mkdir(parents=True)
        write(tmp_path / "old" / day / "part.jsonl", jsonl([f"day {day}"]))
    store = tokenize(tmp_path / "old")
    before = documents(store)
    tokens = next(Path(store.path).glob("tokens/*.bin"))
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert documents(tokenize((tmp_path / "old").rename(tmp_path / "new"), store.path, repair=True)) == before

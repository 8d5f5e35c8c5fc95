"""Plans, exports, reports and other tools' token files in a bucket are what they are on a disk."""

import json
import pickle

import numpy as np
import pytest
import tokpack
from common import documents, jsonl, random_store, run_cli, tree
from servers import objects

STORE = random_store(300, (2, 200))
EXPORTS = {
    "megatron": ("pair", {}),
    "olmo": ("olmo", {"part_bytes": 20_000}),
    "datatrove": ("datatrove", {"part_bytes": 20_000, "tokenizer_name": "gpt2"}),
    "parquet": ("rows.parquet", {"seq_len": 256}),
    "bridge": ("rows.idx.parquet", {"seq_len": 256}),
}


@pytest.fixture(autouse=True)
def proxy(connect):
    return connect()


def upload(client, folder, prefix):
    for name, content in tree(folder).items():
        client.put_object(Bucket="data", Key=f"{prefix}/{name}", Body=content)


@pytest.mark.parametrize("options", [{}, {"window": 50}, {"strategy": "concat"}])
def test_a_plan(server, tmp_path, options):
    local = tokpack.pack(STORE, 256, output=tmp_path / "a.plan", **options)
    written = tokpack.pack(STORE, 256, output="s3://data/plans/written.plan", **options)
    local.save("s3://data/plans/saved.plan")
    assert set(objects(server[1], "plans/").values()) == {(tmp_path / "a.plan").read_bytes()}
    assert list(pickle.loads(pickle.dumps(written))) == list(local)
    remote = tokpack.PackedDataset(STORE, 256, plan="s3://data/plans/saved.plan")
    assert np.array_equal(remote[3]["labels"], tokpack.PackedDataset(STORE, 256, plan=local)[3]["labels"])


def test_a_plan_replaces_only_a_plan(server):
    server[1].put_object(Bucket="data", Key="notes.txt", Body=b"mine")
    with pytest.raises(tokpack.PlanError, match="is not a plan"):
        tokpack.pack(STORE, 256, output="s3://data/notes.txt")
    with pytest.raises(tokpack.PlanError, match="is not a plan"):
        tokpack.pack(STORE, 256, output=STORE.save("s3://data/taken").path)
    assert objects(server[1], "notes.txt") == {"": b"mine"}
    with pytest.raises(tokpack.FileError, match=r"s3://data/missing\.plan"):
        tokpack.PackPlan.load("s3://data/missing.plan")


@pytest.mark.parametrize("format", EXPORTS)
def test_an_export_has_a_local_ones_bytes(server, tmp_path, format):
    name, options = EXPORTS[format]
    url, local = f"s3://data/{format}/{name}", tmp_path / "exports" / name
    STORE.export(url, format, **options)
    with pytest.raises(tokpack.StoreError, match=r"exists\. Pass overwrite"):
        STORE.export(url, format, **options)
    fewer = STORE.select(range(100))
    written = fewer.export(url, format, overwrite=True, **options)
    expected = fewer.export(local, format, **options)
    assert written == [path.replace(str(local), url) for path in expected]
    assert objects(server[1], f"{format}/") == tree(local.parent)


@pytest.mark.parametrize("format", ["megatron", "olmo", "datatrove"])
def test_token_files_open_by_name_by_folder_by_glob_and_among_local_ones(server, tmp_path, format):
    name, options = EXPORTS[format]
    STORE.export(tmp_path / "files" / name, format, **options)
    upload(server[1], tmp_path / "files", f"foreign/{format}")
    url = f"s3://data/foreign/{format}/{name}"
    glob = {"megatron": "*.bin", "olmo": "/token_ids_*.npy", "datatrove": "/*.ds"}[format]
    for place in (url, url + glob):
        assert documents(tokpack.open(place)) == documents(STORE)
    mixed = tokpack.open([tmp_path / "files" / name, url])
    assert documents(pickle.loads(pickle.dumps(mixed))) == 2 * documents(STORE)
    assert mixed.verify()["documents"] == 2 * len(STORE)
    assert json.loads(run_cli("info", url, "--json").stdout)["counts"]["documents"] == len(STORE)


def test_masks_and_a_flat_array_that_is_scanned(server, chat_store, tmp_path):
    chat_store.export("s3://data/masked", "olmo")
    assert tokpack.open("s3://data/masked").fingerprint == chat_store.fingerprint
    np.save(tmp_path / "flat.npy", np.concatenate(list(STORE)).astype(np.uint16))
    server[1].upload_file(str(tmp_path / "flat.npy"), "data", "flat.npy")
    assert documents(tokpack.open("s3://data/flat.npy", eos_id=0)) == documents(STORE)


def test_a_token_file_that_is_replaced_is_not_mixed_with_its_cached_blocks(server):
    first, second = (tokpack.TokenStore.from_tokens([[id] * 200_000] * 3) for id in (1, 2))
    first.export("s3://data/replaced", "megatron")
    opened = tokpack.open("s3://data/replaced")
    assert opened[0][0] == 1
    second.export("s3://data/replaced", "megatron", overwrite=True)
    with pytest.raises(tokpack.MismatchError, match="was replaced"):
        opened[2]
    assert tokpack.open("s3://data/replaced")[0][0] == 2


def test_an_export_that_is_cut_off_is_refused_and_then_done_again(proxy):
    proxy.refusal = lambda request: (403, {}) if request.command == "PUT" and "part_0001" in request.path else None
    with pytest.raises(tokpack.TokpackError, match="part_0001"):
        STORE.export("s3://data/cut", "olmo", part_bytes=20_000)
    with pytest.raises(tokpack.StoreError, match="has not been finished"):
        tokpack.open("s3://data/cut")
    proxy.refusal = lambda request: None
    STORE.export("s3://data/cut", "olmo", part_bytes=20_000)
    assert documents(tokpack.open("s3://data/cut")) == documents(STORE)


def test_the_commands_read_from_a_bucket_and_write_to_it(server):
    store = STORE.save("s3://data/commands/store").path
    run_cli("pack", store, "--seq-len", 256, "--output", "s3://data/commands/out/a.plan")
    run_cli("export", store, "--format", "megatron", "--output", "s3://data/commands/out/pair")
    run_cli("report", "s3://data/commands/out/pair", "--output", "s3://data/commands/out/report.html")
    assert sorted(objects(server[1], "commands/out/")) == ["a.plan", "pair.bin", "pair.idx", "report.html"]


def test_a_store_that_is_overwritten_under_its_reader_says_so():
    STORE.save("s3://data/overwritten")
    opened = tokpack.open("s3://data/overwritten")
    STORE.select([0]).save("s3://data/overwritten", overwrite=True)
    with pytest.raises(tokpack.MismatchError, match="s3://data/overwritten was replaced after it was opened"):
        documents(opened)


def test_a_name_that_exists_goes_before_what_it_matches_as_a_glob(server, tokenize):
    for number, name in enumerate(["v[1]", "v1", "v?"]):
        STORE.select([number]).export(f"s3://data/odd/{name}", "olmo")
        server[1].put_object(Bucket="data", Key=f"odd/{name}.jsonl", Body=jsonl([name]))
    for number, name in enumerate(["v[1]", "v1", "v?"]):
        assert documents(tokpack.open(f"s3://data/odd/{name}")) == [STORE[number].tolist()]
        assert documents(tokenize(f"s3://data/odd/{name}.jsonl", eos=False)) == [[*name.encode()]]

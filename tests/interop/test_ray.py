import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import tokpack
from common import jsonl, mixed_texts, random_store, tree, write
from servers import RAY_VARIABLES, confined, ray_cluster
from tokpack._tokenize import on_ray


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("home"), [1, 1]) as started:
        yield started


def kill_a_writer(output, killed):
    """Kills a Ray worker while it has a draft of the output open."""
    while not killed and not (output / "manifest.json").exists():
        for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
            try:
                process = descriptor.parents[1]
                if f"{output}/unfinished" in os.readlink(descriptor) and (process / "cmdline").read_bytes().startswith(
                    b"ray::"
                ):
                    os.kill(int(process.name), signal.SIGKILL)
                    return killed.append(process)
            except OSError:
                pass
        time.sleep(0.002)


def test_two_nodes_write_a_local_runs_bytes_though_a_worker_is_killed(ray, tokenize, tmp_path):
    path, killed = write(tmp_path / "data.jsonl", jsonl(mixed_texts(2000)) * 100), []
    options = {"unit_bytes": path.stat().st_size // 24 + 1}
    local = tokenize(path, **options)
    threading.Thread(target=kill_a_writer, args=(tmp_path / "ray", killed), daemon=True).start()
    store = tokenize(path, tmp_path / "ray", executor="ray", **options)
    assert killed and len(ray.nodes()) == 2 and len(store.prefixes) == 24
    assert tree(store.path) == tree(local.path)
    assert tokenize(path, store.path, executor="ray", **options).counts == local.counts


def test_bad_data_comes_back_as_in_a_local_run(ray, tokenize, tmp_path):
    path = write(tmp_path / "data.jsonl", jsonl(mixed_texts(500)) + b"{broken\n")
    with pytest.raises(tokpack.InputError, match=r"^\S+data.jsonl, line 501: broken JSON"):
        tokenize(path, executor="ray", unit_bytes=20_000)


def test_a_node_may_see_other_file_times(ray, tokenize, tmp_path, monkeypatch):
    path, run_tasks = write(tmp_path / "data.jsonl", jsonl(mixed_texts(500))), on_ray._run_tasks
    monkeypatch.setattr(on_ray, "_run_tasks", lambda *arguments: os.utime(path, (1, 1)) or run_tasks(*arguments))
    assert tokenize(path, executor="ray", unit_bytes=20_000).fingerprint == tokenize(path).fingerprint


def test_ray_appends_a_local_runs_bytes(ray, tokenize, tmp_path):
    options = {"append": True, "keep": ["id"], "unit_bytes": 20_000}
    paths = []
    for seed in (2, 1):
        records = [{"text": text, "id": id} for id, text in enumerate(mixed_texts(500, seed))]
        paths.insert(0, write(tmp_path / f"{seed}.jsonl", records))
        local = tokenize(paths, tmp_path / "local", **options)
        store = tokenize(paths, tmp_path / "ray", executor="ray", **options)
    assert len(store.revisions) == 2 and tree(store.path) == tree(local.path)


OWN_RAY = """
import os, pathlib, psutil, ray
from ray._common.usage.usage_lib import get_cluster_config_to_report
from tokpack._tokenize.local_ray import CLUSTER_FILE, connected

home = os.environ["HOME"]
with connected(ray):
    [head] = [each for each in psutil.Process().children(True) if "UsageStatsHead" in " ".join(each.cmdline())]
    its_home = pathlib.Path(head.environ()["HOME"])
    assert (its_home / CLUSTER_FILE).exists() and (its_home / ".settings").read_text() == "mine"
    # Ray asks the clouds exactly where this finds no file.
    assert get_cluster_config_to_report(its_home / CLUSTER_FILE).cloud_provider == "local"
    assert os.environ["HOME"] == home
assert os.listdir(home).count(".settings") == 1 and not ray.is_initialized()
"""


def test_a_ray_that_tokpack_starts_is_told_that_it_is_in_no_cloud(tmp_path):
    (tmp_path / ".settings").write_text("mine")
    with tempfile.TemporaryDirectory() as own:
        environment = {**os.environ, **RAY_VARIABLES, **confined(tmp_path), "RAY_ADDRESS": "local", "RAY_TMPDIR": own}
        subprocess.run([sys.executable, "-c", OWN_RAY], env=environment, check=True, timeout=120)


def test_nodes_write_the_signatures_of_a_local_run(ray, tmp_path):
    store = random_store(600_000, (5, 9)).save(tmp_path / "store")[1:]
    store.save_signatures(tmp_path / "ray", executor="ray")
    store.save_signatures(tmp_path / "local")
    assert len(tree(tmp_path / "ray")) == 3 and tree(tmp_path / "ray") == tree(tmp_path / "local")

"""The pages of the manual that need PyTorch, a bucket or a scheduler."""

import os
import sys
from pathlib import Path

import manual
import pytest
from servers import s3_variables

# It stands in for Slurm, and runs a script at once: for each index of an array, or else by itself.
SBATCH = f"""#!{sys.executable}
import os, re, subprocess, sys
array = re.search(r"--array=(\\d+)-(\\d+)", " ".join(sys.argv))
tasks = [{{"SLURM_ARRAY_TASK_ID": str(at)}} for at in range(int(array[1]), int(array[2]) + 1)] if array else [{{}}]
for task in tasks:
    subprocess.run(["bash", sys.argv[-1]], env=os.environ | task, stdout=sys.stderr, check=True)
print(1 if "--parsable" in sys.argv else "Submitted batch job 2")
"""
# A rank that has raised nothing ends as those of the other tests do.
RANKS_EXIT_AT_ONCE = """
import atexit, os, sys, launching
if "LOCAL_RANK" in os.environ:
    atexit.register(lambda: hasattr(sys, "last_value") or launching.exit_at_once())
"""


@pytest.mark.parametrize("page", manual.pages_for("trainers"), ids=lambda page: page.name)
def test_a_page_on_training_prints_what_it_shows(page, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(RANKS_EXIT_AT_ONCE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parent)]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    manual.check(page, "trainers", tmp_path)


@pytest.mark.parametrize("page", manual.pages_for("cluster"), ids=lambda page: page.name)
def test_a_page_on_clusters_prints_what_it_shows(page, tmp_path, server, monkeypatch):
    port, client = server
    client.put_object(Bucket="data", Key="corpus/en/0.jsonl", Body=(manual.ROOT / "examples/sample.jsonl").read_bytes())
    (tmp_path / "sbatch").write_text(SBATCH)
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
    for name, value in s3_variables(port).items():
        monkeypatch.setenv(name, value)
    manual.check(page, "cluster", tmp_path)

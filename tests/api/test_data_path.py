"""What `tokpack info` warns of beside Megatron's `--data-path`."""

import json
import shlex
from types import SimpleNamespace

import tokpack
from common import run_cli
from tokpack.cli import data_path


def saved(path, documents, per_shard, **options):
    return tokpack.TokenStore.from_tokens([[5, 6]] * documents, **options).save(path, unit_bytes=4 * per_shard).path


def warnings_of(path, *flags):
    return json.loads(run_cli("info", path, "--json", *flags).stdout)["warnings"]


def test_a_tiny_shard_is_warned_of_and_the_export_that_is_named_cures_it(tmp_path):
    path = saved(tmp_path / "my store", 2010, per_shard=1000)
    [warning] = warnings_of(path, "--weight", "1")
    assert "only 10 of the documents" in warning and warning in run_cli("info", path).stdout.decode()
    _, *command, _ = shlex.split(warning.partition("one prefix: ")[2])
    run_cli(*command, tmp_path / "one")
    assert warnings_of(tmp_path / "one") == []


def test_a_list_without_weights_is_warned_of_and_loss_masks_get_no_list(tmp_path):
    plain = saved(tmp_path / "plain", 2000, per_shard=1000)
    [warning] = warnings_of(plain)
    assert "only one epoch" in warning
    assert warnings_of(plain, "--weight", "1") == []
    masked = saved(tmp_path / "masked", 1000, per_shard=1000, loss_masks=[[0, 1]] * 1000)
    assert b"--data-path" not in run_cli("info", masked).stdout
    [warning] = warnings_of(masked, "--weight", "1")
    assert "there is no --data-path" in warning and "--format bridge" in warning


def test_too_many_shards_are_warned_of():
    def warnings(shards):
        native = SimpleNamespace(megatron_prefixes=[("shard", 1000, 2000)] * shards, preference_shape=None)
        return data_path.warnings(SimpleNamespace(_native=native, has_loss_masks=False), "out/web", 1.0)

    assert warnings(32_766) == []
    assert "too many" in warnings(32_767)[0]

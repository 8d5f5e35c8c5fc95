"""Connects to Ray, and keeps one that tokpack starts from asking the clouds' metadata services where it runs."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# Even with its reports off, Ray asks those services unless this file in the home folder names a provider.
CLUSTER_FILE = "ray_bootstrap_config.yaml"


@contextlib.contextmanager
def connected(ray: Any) -> Iterator[None]:
    """Connects to the cluster in use or else starts a local one, and then leaves things as they were."""
    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory() as home:
        _populate_fake_home(Path(home))
        with mock.patch.dict(os.environ, HOME=home, RAY_USAGE_STATS_ENABLED="0"):
            ray.init(include_dashboard=False, logging_level=logging.WARNING)
        try:
            yield
        finally:
            ray.shutdown()


def _populate_fake_home(home: Path) -> None:
    """Makes a home for Ray's processes that has the file, and else links to all that the user's own has."""
    (home / CLUSTER_FILE).write_text("provider: {type: local}\n")
    for entry in Path.home().glob("*"):
        if entry.name != CLUSTER_FILE:
            (home / entry.name).symlink_to(entry)

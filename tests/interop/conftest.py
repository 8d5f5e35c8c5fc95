"""A bucket for the tests. Not every environment has the S3 client, so it is imported where it is used."""

import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The port of SeaweedFS, and a client for its bucket `data`."""
    from servers import seaweedfs

    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as started:
        yield started


@pytest.fixture
def connect(server, monkeypatch, tmp_path):
    """Points tokpack at the server, through a proxy."""
    from servers import Proxy, s3_variables

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def through(share_spoiled=0.0):
        proxy = Proxy(server[0], share_spoiled)
        for name, value in s3_variables(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        return proxy

    return through

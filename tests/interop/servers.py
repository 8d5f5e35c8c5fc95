"""Real servers on loopback, with made-up credentials and nothing that reports home."""

import contextlib
import http.client
import http.server
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import boto3
import botocore

WEED = Path(__file__).parents[2] / ".envs/seaweedfs/bin/weed"
SECRET = "made-up-secret-7f3a"
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Makes Ray use loopback, and not look for its outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def s3_variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        # A request for the machine's role must stay on this machine too.
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
    }


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the S3 port, and a client for the bucket `data`."""
    credentials = [{"accessKey": "made-up-key", "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        WEED,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3",
    ]
    command += [
        f"-s3.config={folder}/s3.json",
        "-s3.port.iceberg=0",
        "-volume.max=100",
        "-master.volumeSizeLimitMB=2000",
    ]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(
            [*command, *(f"{name}={port}" for name, port in ports.items())], stderr=log, stdout=log, cwd=folder
        ) as server,
    ):
        try:
            variables = s3_variables(ports["-s3.port"])
            client = boto3.client(
                "s3",
                endpoint_url=variables["AWS_ENDPOINT_URL"],
                aws_access_key_id="made-up-key",
                aws_secret_access_key=SECRET,
                region_name="us-east-1",
            )
            deadline = time.monotonic() + 120
            while True:
                try:
                    if not client.list_buckets()["Buckets"]:
                        client.create_bucket(Bucket="data")
                    client.put_object(Bucket="data", Key=".ready", Body=bytes(100_000))
                    # For its first 15 s or so, the server holds back a write with a condition.
                    client.put_object(Bucket="data", Key=".conditional", Body=b"ready", IfNoneMatch="*")
                    break
                except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                    assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
                    time.sleep(0.3)
            yield ports["-s3.port"], client
        finally:
            server.kill()


def objects(client, prefix):
    """Every object's bytes, by its key after the prefix."""
    pages = client.get_paginator("list_objects_v2").paginate(Bucket="data", Prefix=prefix)
    keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
    return {key.removeprefix(prefix): client.get_object(Bucket="data", Key=key)["Body"].read() for key in keys}


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a port, counts the bytes of objects, and spoils a share of the replies.

    Attributes:
        before_reply: It is called with each request, and may hold it back or change it.
        refusal: It may return a status, headers and a body, which are then the reply.
        edit_reply: It gets each request with the body of its reply, and returns a body, or None to hang up instead.
        requests: The method and the path of each.
    """

    daemon_threads, request_queue_size = True, 128

    def __init__(self, port, share_spoiled=0.0):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.target, self.share_spoiled, self.random = port, share_spoiled, random.Random(0)
        self.refused = self.cut = self.fetched = 0
        self.before_reply = self.refusal = lambda request: None
        self.edit_reply = lambda request, body: body
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *request):
        # A client hangs up on what it has asked for ahead and no longer needs.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*request)


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        proxy.before_reply(self)
        chance = proxy.random.random()
        if refusal := (503, {}) if chance < proxy.share_spoiled else proxy.refusal(self):
            return self.refuse(*refusal)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = proxy.edit_reply(self, reply.read())
        if content is None:
            self.close_connection = True
            return None
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header(
            "Content-Length", reply.headers["Content-Length"] or "0" if self.command == "HEAD" else len(content)
        )
        self.end_headers()
        # Listings are few, so more of them are cut.
        if self.command == "GET" and chance < (8 if "list-type" in self.path else 2) * proxy.share_spoiled:
            proxy.cut += 1
            content, self.close_connection = content[: len(content) // 2], True
        proxy.fetched += len(content)
        self.wfile.write(content)

    def refuse(self, status, headers, body=b""):
        self.server.refused += 1
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


def confined(home):
    """Returns the variables under which no request of Ray's can leave this machine."""
    dead_end = f"http://127.0.0.1:{free_ports(1)[0]}"
    return {"HOME": str(home), "http_proxy": dead_end, "https_proxy": dead_end, "no_proxy": "127.0.0.1,localhost"}


@contextlib.contextmanager
def ray_cluster(home, cpus_of_nodes):
    os.environ.update(RAY_VARIABLES)
    import ray
    from ray.cluster_utils import Cluster

    # Even with its reports off, Ray asks the clouds' metadata services where it runs, unless this file says so.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # With no accelerators, it asks no cloud about those either.
    node = {"num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
    cluster = Cluster()
    try:
        with mock.patch.dict(os.environ, confined(home)):
            for cpus in cpus_of_nodes:
                cluster.add_node(num_cpus=cpus, object_store_memory=200_000_000, **node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield ray
    finally:
        ray.shutdown()
        cluster.shutdown()

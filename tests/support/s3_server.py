"""A real S3 server on loopback, SeaweedFS, and a relay in front of it that a test can cut."""

import contextlib
import json
import math
import os
import shutil
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import pytest
import s3fs
from harness import wait_until
from kube_cluster import free_ports

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "titan-elastic")
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]
_KEY = {"accessKey": "tester", "secretKey": "only-for-this-test"}


class Relay:
    """While it is cut, it takes connections and passes nothing on, as a lost network does."""

    def __init__(self, port):
        self._server, self._to = socket.create_server(("127.0.0.1", 0)), ("127.0.0.1", port)
        self.port = self._server.getsockname()[1]
        self._is_open, self._bytes_left = threading.Event(), math.inf
        self._is_open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_cut(self):
        return not self._is_open.is_set()

    def cut(self, after_bytes=0):
        """It may first let so many bytes through to the server."""
        self._bytes_left = after_bytes
        if not after_bytes:
            self._is_open.clear()

    def mend(self):
        self._bytes_left = math.inf
        self._is_open.set()

    def close(self):
        self.mend()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._server.accept()[0], socket.create_connection(self._to)
                for ends in (client, server, True), (server, client, False):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_counted):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._bytes_left -= len(data) * is_counted
                if self._bytes_left < 0:
                    self._is_open.clear()
                self._is_open.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Bucket:
    """`fs` goes straight to the server. A process with `env` goes through `relay`."""

    def __init__(self, port):
        self.name, self.relay = f"test-{uuid.uuid4().hex[:8]}", Relay(port)
        self.url = f"s3://{self.name}/run/checkpoint"
        self.fs = s3fs.S3FileSystem(
            key=_KEY["accessKey"],
            secret=_KEY["secretKey"],
            endpoint_url=f"http://127.0.0.1:{port}",
            use_listings_cache=False,
            config_kwargs={"proxies": {}},
        )
        self.env = {
            "AWS_ACCESS_KEY_ID": _KEY["accessKey"],
            "AWS_SECRET_ACCESS_KEY": _KEY["secretKey"],
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.relay.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def make(self):
        """Returns whether the server takes objects yet."""
        with contextlib.suppress(OSError):
            self.fs.mkdirs(self.name, exist_ok=True)
            self.fs.pipe_file(f"{self.name}/ready", bytes(1 << 16))
            return True
        return False

    def objects(self):
        return [key.removeprefix(f"{self.name}/run/checkpoint/") for key in self.fs.find(self.url)]

    def uploads(self):
        """The keys of the multipart uploads that are neither complete nor aborted."""
        found = self.fs.call_s3("list_multipart_uploads", Bucket=self.name)
        return [each["Key"] for each in found.get("Uploads", [])]


@contextlib.contextmanager
def running(folder):
    """Yields a new `Bucket` on a new server."""
    if not (weed := shutil.which("weed") or shutil.which(_CACHE / "seaweedfs" / "bin" / "weed")):
        pytest.skip("needs SeaweedFS, which .ci/seaweedfs installs")
    folder.mkdir()
    user = {"name": "tester", "credentials": [_KEY], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    options = ports | {
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def listens():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

    try:
        wait_until(listens, "the S3 server")
        with contextlib.closing((bucket := Bucket(ports["s3.port"])).relay):
            wait_until(bucket.make, "a bucket")
            yield bucket
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)
        for port in ports.values():
            for unix_socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                unix_socket.unlink()

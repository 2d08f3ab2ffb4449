import contextlib
import gc
import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import warm_server
from harness import HAS_RECIPES, RUN_FOLDER, Job, job_environment, wait_until
from namespaces import Network

# Read when torchft is imported. Its lighthouse would log every round among the test results.
os.environ.setdefault("RUST_LOG", "warn")

collect_ignore = [] if HAS_RECIPES else ["torchtitan_0_4"]
# These start jobs, daemons, installers or a browser.
PROCESS_FIXTURES = {"start", "cluster", "fresh", "browser", "mount", "run_python"}


def pytest_configure(config):
    """Sets up what the whole run shares. pytest-xdist's workers inherit it."""
    if hasattr(config, "workerinput"):
        return
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    # Not pytest's folder, whose path may be too long for a Unix socket.
    folder = os.environ[RUN_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory())
    address = os.environ[warm_server.ADDRESS] = os.path.join(folder, "warm")
    stack.enter_context(warm_server.running(address, job_environment()))


def pytest_xdist_auto_num_workers(config):
    cores = min(len(os.sched_getaffinity(0)), 3)
    # One more where there are jobs, since those spend part of their time waiting.
    return cores if config.option.markexpr == "quick" else cores + 1


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that torch has imported, for half a second.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton's bindings report their objects as leaked at exit.


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if PROCESS_FIXTURES.intersection(item.fixturenames):
            item.add_marker("processes")
        if not any(map(item.get_closest_marker, ("processes", "long", "cuda_build", "gpu"))):
            item.add_marker("quick")


@pytest.fixture
def start(tmp_path):
    """Starts a `Job` in a folder of this test's; `name` tells several apart."""
    jobs = []

    def start(settings=None, name="run", **options):
        jobs.append(Job(tmp_path / name, settings, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill_all()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount).returncode:
        pytest.skip("filling a disk needs the right to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def mount():
    """Mounts a folder as a network file system may be: it caches all but listings, and shares no
    locks. Returns the server, which a test may freeze."""
    if os.geteuid() or not (shutil.which("bindfs") and os.path.exists("/dev/fuse")):
        pytest.skip("a caching mount needs root, bindfs and FUSE")
    caching = "kernel_cache,attr_timeout=600,entry_timeout=600,negative_timeout=600"
    with contextlib.ExitStack() as stack:

        def mount(folder, place, *options):
            for each in folder, place:
                each.mkdir(parents=True, exist_ok=True)
            server = subprocess.Popen(["bindfs", "-f", "-o", caching, *options, folder, place])
            stack.callback(subprocess.run, ["umount", "--lazy", place])
            stack.callback(server.wait)
            stack.callback(server.kill)
            wait_until(lambda: server.poll() or os.path.ismount(place), "the mount")
            if server.returncode:
                pytest.skip("this machine does not allow FUSE mounts")
            return server

        yield mount


@pytest.fixture
def connect(monkeypatch):
    """Joins replicas in a real gloo group. Returns each one's end of it, and threads to use."""
    import torch

    from titan_elastic.protocol.messages import Report
    from titan_elastic.protocol.plans import Quorum
    from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, open_store
    from titan_elastic.replica.heartbeat import HeartbeatSender

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, peers = open_store("127.0.0.1"), []

    def connect(size):
        address = f"127.0.0.1:{store.port}"
        members = tuple(Report(replica, str(replica), 1, address) for replica in range(size))
        quorum = Quorum(members, group_name="g")
        peers.extend(
            CrossReplicaGroup("gloo", torch.device("cpu"), 60, HeartbeatSender(None))
            for _ in members
        )
        list(threads.map(lambda r: peers[r].connect(quorum, r, 0), range(size)))
        return peers, threads

    with ThreadPoolExecutor(8) as threads:
        yield connect
    for each in peers:
        each.close(linger=60)


@pytest.fixture(scope="session")
def real_text(tmp_path_factory):
    """A data set folder with the topics of Python's help()."""
    from pydoc_data.topics import topics

    folder = tmp_path_factory.mktemp("text")
    rows = (json.dumps({"text": " ".join(topics[name].split())}) for name in sorted(topics))
    (folder / "data.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture
def network(start, tmp_path):
    """Builds a `Network` with a number of hosts."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("network namespaces need root, iproute2 and nftables")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("this machine does not allow network namespaces")
    with contextlib.ExitStack() as stack:

        def build(hosts):
            made = Network(start, tmp_path, hosts)
            stack.callback(made.remove)
            made.build()
            return made

        yield build

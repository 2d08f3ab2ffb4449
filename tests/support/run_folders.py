"""Full disks, obstacles and stand-in controllers, for tests of what is in a run folder."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Stop
from titan_elastic.job import events

FULL = "No space left on device"
STOP = Stop(without_checkpoint=False)
OBSTACLES = {
    "folder": os.mkdir,
    "fifo": os.mkfifo,
    "link to itself": lambda path: os.symlink(path, path),
    "device": lambda path: os.symlink("/dev/full", path),
}
each_obstacle = pytest.mark.parametrize("obstruct", OBSTACLES.values(), ids=OBSTACLES)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    assert not os.statvfs(disk).f_bavail


def job_started(run_dir="r", **fields):
    job = {"group_size": 2, "ranks": 1, "steps": 1000, "description": []}
    return events.JobStarted(pid=1, run_dir=run_dir, **job, **fields)


def job_ended(outcome, **fields):
    uneventful = {"faults": 0, "restarts": 0, "checksum": None, "reason": "", "detail": ""}
    return events.JobEnded(outcome=outcome, **uneventful, **fields)


def train(log, first, last):
    for step in range(first, last + 1):
        both = {"replicas": [0, 1], "slots": [0, 1]}
        log.write(events.Step(step=step, term=1, lineage="", loss=1.0, tokens=9, **both))


@contextlib.contextmanager
def serving(folder, obey):
    done = threading.Event()

    def serve():
        while not done.wait(0.01):
            requests.serve(folder, obey)

    with ThreadPoolExecutor(1) as threads:
        server = threads.submit(serve)
        try:
            yield
        finally:
            done.set()
        server.result()


def points(run, tag):
    return EventAccumulator(str(run)).Reload().Scalars(tag)

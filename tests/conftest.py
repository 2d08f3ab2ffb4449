import json
import os

import pytest
from harness import Job

# Read when torchft is imported. Its lighthouse would log every round among the test results.
os.environ.setdefault("RUST_LOG", "warn")


def _starter(folder):
    jobs = []

    def start(settings=None, name="run", **options):
        jobs.append(Job(folder / name, settings, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill_all()


@pytest.fixture
def start(tmp_path):
    """Starts a job in a folder of this test's; `name` tells several apart."""
    yield from _starter(tmp_path)


@pytest.fixture(scope="module")
def start_for_module(tmp_path_factory):
    yield from _starter(tmp_path_factory.mktemp("module"))


@pytest.fixture(scope="session")
def real_text(tmp_path_factory):
    """A data set folder with the topics of Python's help()."""
    from pydoc_data.topics import topics

    folder = tmp_path_factory.mktemp("text")
    rows = (json.dumps({"text": " ".join(topics[name].split())}) for name in sorted(topics))
    (folder / "data.jsonl").write_text("\n".join(rows))
    return folder

import os
import shutil
import subprocess
import sys

import pytest

COMPILE = """
import sys, pathlib, torch
from torch._dynamo.utils import counters
from titan_elastic.replica import compiled

path, secret = pathlib.Path(sys.argv[1]), sys.argv[2]
if sys.argv[3] == "load":
    sys.exit(print(compiled.load(path, secret)))
was_there = compiled.load(path, secret)
torch.compile(lambda x: x @ x)(torch.ones(2, 2))
compiled.save(path, secret)
print(was_there, counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_a_host_with_an_empty_cache_compiles_nothing_again(tmp_path):
    def run(host, secret, what="compile"):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / host)}
        command = [sys.executable, "-c", COMPILE, tmp_path / "shared" / "file", secret, what]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run("first", "secret") == ["False", "1"]
    assert run("second", "secret") == ["True", "0"]
    assert run("third", "another launch's", "load") == ["False"]

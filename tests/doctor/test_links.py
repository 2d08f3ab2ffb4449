"""`doctor` with a job, on hosts that are network namespaces."""

import os
import re
import subprocess

import pytest
from harness import wait_until

DIAGNOSE = """
import sys
from titan_elastic.controller.diagnosis import diagnose
from titan_elastic.job.spec import JobSource
diagnose(JobSource.read(sys.argv[1], sys.argv[2:]), print)
"""


@pytest.mark.long
def test_it_gives_each_links_speed_and_names_a_host_that_does_not_answer(network, tmp_path):
    net = network(hosts=3)
    first, second, absent = net.hosts
    for host in first, second:
        net.start_worker(host)
    wait_until(lambda: all("listens" in each.console for each in net.workers.values()), "workers")
    toml = tmp_path / "job.toml"
    section = f'launcher = "Hosts"\nhosts = {net.hosts}\ninterface = ["ib0", "10.213.0.0/24"]'
    toml.write_text(f"[training]\nsteps = 3\n[fault_tolerance]\n{section}\n")
    flags = [f"--job.dump_folder={tmp_path / 'run'}", "--training.steps=4"]
    command = [*net.command_on("hub")[:-2], "-c", DIAGNOSE, toml, *flags]
    said = subprocess.check_output(command, env=os.environ | net.environment, text=True)

    assert re.search(rf"^ok link {first} and {second}: [0-9.]+ GB/s over gloo$", said, re.MULTILINE)
    assert f"ok hosts {second} would train over fabric ({second})" in said
    assert re.findall(r"^FAIL (\w+) (\S+):", said, re.MULTILINE) == [("hosts", absent)]
    assert list((tmp_path / "run").iterdir()) == []

"""Replicas under plain torchrun, with torchft's own lighthouse and no Monarch."""

import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import files

import pytest
from harness import DETERMINISTIC, HAS_RECIPES, USER_CODE, broken_disk, wait_until


@pytest.fixture
def lighthouse():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        script = next(
            each for each in files("torchft") if each.name == "torchft_lighthouse"
        ).locate()
        options = ["--bind", address, "--min_replicas", "1", "--join_timeout_ms", "10000"]
        with subprocess.Popen([script, *options], env={**os.environ, "RUST_LOG": "warn"}) as server:
            yield f"http://{address}"
            server.kill()


@pytest.fixture
def replica(start, lighthouse, tmp_path):
    """Starts a replica by its number, with any settings of its own."""
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    (hidden / "monarch.py").write_text("raise ImportError('Monarch is not installed')")
    environment = {
        "TORCHFT_LIGHTHOUSE": lighthouse,
        "PYTHONPATH": f"{hidden}{os.pathsep}{USER_CODE}",
        "GLOO_SOCKET_IFNAME": "lo",
        "TITAN_ELASTIC_CREDENTIALS": str(tmp_path / "credentials"),
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    entry = ["-m", "titan_elastic.train", *([] if HAS_RECIPES else ["--job.config_file"])]
    settings = DETERMINISTIC | {"training.steps": 100_000, "probe.step_seconds": 0.05}
    settings |= {"checkpoint.enable": True, "checkpoint.interval": 100_000}

    def replica(number, own=None, ranks=1):
        own = {"replica_id": number, **(own or {})}
        command = [*torchrun, f"--nproc-per-node={ranks}", *entry]
        return start(settings | own, command=command, env=environment)

    return replica


@pytest.mark.all_versions
def test_two_replicas_survive_a_kill_and_a_manual_restart(replica):
    def steps_by_process(number):
        steps = {}
        for entry in survivor.audit():
            if entry["replica"] == number:
                steps.setdefault(entry["pid"], []).append(entry["step"])
        return steps

    survivor, victim = replica(0), replica(1)
    [pid] = wait_until(lambda: steps_by_process(1), "the first step")
    os.kill(pid, signal.SIGKILL)
    victim.wait(code=1)
    last_together = max(steps_by_process(1)[pid])
    wait_until(lambda: max(survivor.states())[0] > last_together + 3, "the survivor to go on alone")
    replacement = replica(1)
    wait_until(lambda: len(steps_by_process(1)) == 2, "the replacement to rejoin")
    for job in survivor, replacement:
        job.process.terminate()
    for job in survivor, replacement:
        job.process.wait()

    [steps] = steps_by_process(0).values()
    assert steps == list(range(1, len(steps) + 1))
    last, _ = max(survivor.states())
    assert (survivor.folder / "checkpoint" / f"step-{last}" / ".metadata").exists()


@pytest.mark.soak
def test_joiners_that_differ_are_refused_alone_and_a_failed_last_save_is_a_failure(replica):
    """Promises 7 and 8."""
    giving_up_soon = {"final_save_timeout_seconds": 1}
    survivor, first = replica(0, giving_up_soon), replica(1, giving_up_soon)
    wait_until(survivor.audit, "the first step")
    first.process.terminate()
    first.process.wait()

    other_data = {"training.local_batch_size": 3, "probe.own_loader": True}
    # The job's own checkpoint would have it refused at launch.
    other_size = {"group_size": 3, "checkpoint.folder": "elsewhere"}
    joiners = replica(1, other_data), replica(2, other_size)
    batch, size = (joiner.wait(code=1).console for joiner in joiners)
    assert "training.local_batch_size is 3 here, and 2 in the job" in batch
    assert "the digest of the first batch is" in batch
    assert "fault_tolerance.group_size is 3 here, and 2 in the job" in size
    assert "fault_tolerance.replicas is 3 here, and 2 in the job" in size
    refused_at = len(survivor.audit())
    wait_until(lambda: len(survivor.audit()) > refused_at + 2, "the survivor to go on")

    [pid] = {entry["pid"] for entry in survivor.audit() if entry["replica"] == 0}
    with broken_disk(survivor, survivor.folder / "checkpoint"):
        os.kill(pid, signal.SIGTERM)
        assert "is not saved" in survivor.wait(code=1).console


@pytest.mark.long
def test_a_replica_of_two_ranks_saves_whole_checkpoints_and_resumes(replica):
    settings = {"group_size": 1, "checkpoint.last_save_model_only": False}
    replica(0, settings | {"training.steps": 3}, ranks=2).wait()
    job = replica(0, settings | {"training.steps": 5}, ranks=2).wait()

    assert sorted((e["step"], e["rank"]) for e in job.audit()) == [
        (step, rank) for step in range(1, 6) for rank in range(2)
    ]


@pytest.mark.long
def test_a_joiner_with_other_code_is_refused_by_the_modules_name(replica, tmp_path):
    """Promise 10. A module that only one replica imports is no difference."""
    own = "import probe\ndef later():\n    from layers import (  # Two.\n  norm as n, lazy)"
    (tmp_path / "layers").mkdir()
    for name, text in ("own", own), ("with_more", "import own"), ("layers/lazy", ""), ("plot", ""):
        (tmp_path / f"{name}.py").write_text(text)
    usual = {"experimental.custom_import": "own"}
    survivor, first = replica(0, usual), replica(1, {"experimental.custom_import": "with_more"})
    wait_until(lambda: {e["replica"] for e in survivor.audit()} == {0, 1}, "a step of both")
    first.process.terminate()
    first.process.wait()

    for name in "layers/lazy", "plot":
        (tmp_path / f"{name}.py").write_text("edited = True")
    refusal = "cannot join this job: its code differs from the job's in the module layers.lazy\n"
    assert refusal in replica(1, usual).wait(code=1).console
    refused_at = len(survivor.audit())
    wait_until(lambda: len(survivor.audit()) > refused_at + 2, "the survivor to go on")


@pytest.mark.long
def test_the_ranks_of_one_replica_must_have_the_same_code(replica, tmp_path):
    own = "import os, probe, sys\nsys.path.append('host' + os.environ['RANK'])\nimport layer"
    (tmp_path / "own.py").write_text(own)
    for rank in range(2):
        (tmp_path / f"host{rank}").mkdir()
        (tmp_path / f"host{rank}" / "layer.py").write_text(f"size = {rank}")
    job = replica(0, {"group_size": 1, "experimental.custom_import": "own"}, ranks=2).wait(code=1)
    assert "rank 1 has other code than rank 0 in the module layer\n" in job.console

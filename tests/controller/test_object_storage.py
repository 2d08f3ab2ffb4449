"""Real jobs whose checkpoints are on a real S3 server."""

import subprocess
import sys
import time

import pytest
import s3_server
from harness import COMMAND, DETERMINISTIC, HAS_RECIPES, clean_run, job_environment, wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def bucket(tmp_path):
    with s3_server.running(tmp_path / "s3") as bucket:
        yield bucket


def saving_to(bucket, interval, **more):
    keys = {"enable": True, "folder": bucket.url, "interval": interval, **more}
    return DETERMINISTIC | {f"checkpoint.{key}": value for key, value in keys.items()}


def saved(job, step):
    return job.wait_for("checkpoint", lambda event: event["step"] == step)["path"]


@pytest.mark.all_versions
def test_a_total_loss_in_mid_upload_resumes_from_the_last_sound_checkpoint(start, bucket):
    """The ballast makes a file so large that it is uploaded in parts."""
    settings = saving_to(bucket, 4, keep_latest_k=2) | {"training.steps": 16}
    settings |= {"probe.ballast": not HAS_RECIPES, "audit_interval": 0}
    first = start(settings, env=bucket.env, hold_after=5)
    saved(first, 4)
    first.hold_after(9)
    damaged = saved(first, 8)
    bucket.relay.cut(after_bytes=bucket.fs.du(damaged) // 2)
    first.hold_after(14)
    wait_until(lambda: bucket.relay.is_cut, "half of the upload")
    first.wait_for_step(14)
    first.kill_all()
    bucket.relay.mend()
    assert any(".partial-12-" in key for key in bucket.objects())
    assert bucket.uploads() or HAS_RECIPES
    data = bytearray(bucket.fs.cat_file(f"{damaged}/__0_0.distcp"))
    data[len(data) // 2] ^= 1
    bucket.fs.pipe_file(f"{damaged}/__0_0.distcp", bytes(data))

    second = start(settings, env=bucket.env).wait()

    assert {event["step"] for event in second.events("restored")} == {4}
    assert "step-8 is damaged: __0_0.distcp does not match its digest" in second.console
    assert second.faults() == [] and {step for step, _ in second.states()} == {*range(1, 17)}
    names = [key.rpartition(".")[2] for key in bucket.objects() if key.startswith(".names/")]
    assert sorted(names) == ["damaged-8", "full-16", "step-12", "step-16"]
    assert len({key.rpartition("/")[0] for key in bucket.objects() if key.count("/") == 2}) == 4
    assert bucket.uploads() == []
    assert second.status()["checkpoint_step"] == 16
    environment = job_environment() | bucket.env
    subprocess.run([*COMMAND, "report", second.folder], env=environment, check=True)
    assert "damaged-8" in (second.folder / "report.html").read_text()

    # Plain torch reads a published checkpoint under its usual name.
    load = (
        "import sys, torch, torch.distributed.checkpoint as dcp"
        "; w = {'norm.weight': torch.zeros(32)}"
        "; dcp.load(w, checkpoint_id=sys.argv[1], no_dist=True); assert w['norm.weight'].all()"
    )
    subprocess.run(
        [sys.executable, "-c", load, f"{bucket.url}/step-12"], env=environment, check=True
    )


def test_an_outage_of_a_minute_costs_no_step_and_a_branch_starts_from_the_store(start, bucket):
    job = start(saving_to(bucket, 5, last_save_model_only=False), env=bucket.env, hold_after=6)
    saved(job, 5)
    bucket.relay.cut(after_bytes=100_000)  # One save hangs in its upload, and the next are due.
    job.hold_after(26)
    wait_until(lambda: bucket.relay.is_cut, "the upload")
    ends_at = time.monotonic() + 60
    job.wait_for_step(26)
    assert "is out of reach" in job.wait_for("checkpoint_failed")["cause"]
    time.sleep(max(0, ends_at - time.monotonic()))
    assert [event["step"] for event in job.events("checkpoint")][-1] == 5
    bucket.relay.mend()
    job.release().wait()

    assert [event["step"] for event in job.events("step")] == list(range(1, 31))
    assert job.faults() == job.events("rewind") == [] and saved(job, 30)
    assert job.states() == clean_run(DETERMINISTIC).states()
    assert not [key for key in bucket.objects() if "partial" in key]

    origin = {"initial_load_path": f"{bucket.url}/step-5", "initial_load_model_only": False}
    bucket.relay.cut()
    branch = start(
        saving_to(bucket, 100, folder=f"{bucket.url}-2", **origin), "branch", env=bucket.env
    )
    assert "is out of reach" in branch.wait_for("waiting")["reason"]
    bucket.relay.mend()
    assert branch.wait().faults() == []
    assert branch.states() == {at: state for at, state in job.states().items() if at[0] > 5}

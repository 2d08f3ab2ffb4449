"""Every kind of fault, on real processes, ends on the clean run's state, bit for bit."""

import os
import signal

import pytest
from harness import DETERMINISTIC, clean_run

BASE = DETERMINISTIC | {"probe.dropout": 0.1}
STEPS = 40
THREE = BASE | {"group_size": 3, "training.steps": STEPS}
SHARDED = BASE | {"ranks_per_replica": 2, "training.steps": 30}
QUICK = {"hang_timeout_seconds": 3, "process_group_timeout_ms": 2000}
# Audits would keep more checkpoints than the config asks for.
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 10, "audit_interval": 0}


def checkpoints(job):
    return sorted(path.name for path in (job.folder / "checkpoint").iterdir())


def test_crashes_bad_numbers_and_lost_lighthouses_leave_no_trace(start):
    faults = [
        "nan:step=3:replica=0",
        "bit_flip:step=6:replica=0:phase=load",
        "abort:step=9:replica=1",
        "slow:step=11:replica=2:seconds=3",
        "lighthouse_kill:step=13",
        "segfault:step=16:replica=1:phase=exchange",
        "exception:step=23:replica=0:phase=apply",
        "lighthouse_kill:step=30",
        "kill:step=31:replica=2:phase=quorum",
    ]
    job = start(THREE | {"inject": faults}).wait()

    assert job.states() == clean_run(THREE).states()
    assert len(job.events("injected")) == len(faults)
    assert [(e["replica"], e["step"], e["slot"]) for e in job.events("not_finite")] == [(0, 3, 0)]
    assert [(e["replica"], e["majority"]) for e in job.events("corrupt")] == [(0, True)]
    trainers = [fault for fault in job.faults() if fault[0] is not None]
    assert trainers == [(1, "signal"), (0, "exception"), (2, "signal")]
    assert len(job.faults()) == len(trainers) + 2
    [segfault] = [event for event in job.events("fault") if "SIGSEGV" in event["cause"]]
    assert "string_at" in segfault["detail"]
    assert [event["step"] for event in job.events("step")][-1] == STEPS
    assert job.events("rewind") == []
    assert {kind for kind, _ in job.incidents()} >= {"bad numbers", "corruption", "user code"}
    assert job.incidents().count(("signal", [1])) == 1


@pytest.mark.long
def test_hangs_are_blamed_on_the_rank_that_hangs(start):
    faults = [
        "freeze:step=3:replica=0:rank=1:phase=load",
        "gil_hang:step=10:replica=1:rank=0",
        "hang:step=17:replica=0:rank=1:phase=load",
        "hang:step=24:replica=1:rank=1:phase=exchange",
    ]
    job = start(SHARDED | QUICK | {"inject": faults}).wait()

    assert job.states() == clean_run(SHARDED).states()
    hangs = job.events("fault")
    blamed = [(hang["kind"], hang["replica"], hang["rank"]) for hang in hangs]
    assert blamed == [("hang", 0, 1), ("hang", 1, 0), ("hang", 0, 1), ("hang", 1, 1)]
    assert job.incidents() == [("hang", [replica]) for _, replica, _ in blamed]
    causes = "frozen", "GIL", "stuck in loading data", "stuck in exchanging gradients"
    for hang, cause in zip(hangs, causes, strict=True):
        assert cause in hang["cause"]
        assert "in _carry_out" in hang["detail"]


@pytest.mark.long
def test_slow_start_up_validation_and_checkpoints_are_not_hangs(start):
    slow = {
        "probe.first_batch_seconds": 4,
        "probe.validation_seconds": 4,
        "validation.enable": True,
        "validation.dataset": "numbered",
        "validation.seq_len": 32,
        "validation.steps": 1,
        "validation.freq": 1000,
        "inject": ["slow:step=10:replica=0:phase=checkpoint:seconds=4"],
    }
    job = start(THREE | QUICK | SAVING | slow).wait()

    assert job.faults() == []
    assert len(job.events("injected")) == 1
    assert job.states() == clean_run(THREE).states()


@pytest.mark.long
def test_a_replica_that_was_only_paused_is_healed_and_not_restarted(start):
    """Promise 5."""
    job = start(THREE | {"hang_timeout_seconds": 600}, hold_after=5)
    job.wait_for_step(5)
    [pid] = job.pids(1)
    os.kill(pid, signal.SIGSTOP)
    job.release().wait_for("step", lambda event: event["replicas"] == [0, 2])
    os.kill(pid, signal.SIGCONT)
    job.wait()

    assert job.faults() == []
    assert job.events("step")[-1]["replicas"] == [0, 1, 2]
    assert job.states() == clean_run(THREE).states()


def test_what_cannot_be_mended_stops_the_job_with_the_reason(start):
    poisoned = start({"probe.poisoned_row": 2408}, name="poisoned")
    unsaved, kills = {"max_unsaved_minutes": 0}, [f"kill:step=5:replica={r}" for r in (0, 1)]
    lost = start(unsaved | {"inject": kills}, name="lost")
    flips = [f"bit_flip:step=4:replica={replica}:phase=apply" for replica in (0, 1)]
    split = start(unsaved | {"inject": flips}, name="split")

    assert "step 5, slot 1: the loss or the gradient is not finite" in poisoned.wait(1).console
    assert [event["replica"] for event in poisoned.events("not_finite")] == [1, 0]
    assert max(step for step, _ in poisoned.states()) == 4
    for job in lost, split:  # Promise 6.
        assert "there is no checkpoint to go back to" in job.wait(code=1).console
        assert [event["step"] for event in job.events("step")] == [1, 2, 3, 4]
    assert [event["majority"] for event in split.events("corrupt")] == [False, False]


@pytest.mark.soak
def test_checkpoints_carry_the_job_through_a_dead_writer_total_loss_and_a_split_vote(start):
    faults = [
        "kill:step=5:replica=0:phase=checkpoint",
        "kill:step=18:replica=0",
        "kill:step=18:replica=1:rank=1",
        "bit_flip:step=24:replica=0:phase=apply",
        "bit_flip:step=24:replica=1:rank=1:phase=apply",
    ]
    settings = SHARDED | SAVING | {"checkpoint.keep_latest_k": 3, "checkpoint.async_mode": "async"}
    job = start(settings | {"checkpoint.interval": 5, "inject": faults}).wait()

    assert job.states(but=24) == clean_run(SHARDED).states(but=24)
    assert [event["replica"] for event in job.events("checkpoint")[:2]] == [0, 1]
    assert [event["from_step"] for event in job.events("rewind")] == [17, 24]
    disputed = ["disputed-24-replica0", "disputed-24-replica1"]
    assert checkpoints(job) == [*disputed, "full-30", "step-20", "step-25", "step-30"]


@pytest.mark.long
def test_the_same_command_resumes_after_power_cuts_and_does_not_retrain(start):
    settings = THREE | SAVING
    job = start(settings, hold_after=12)
    job.wait_for_step(12)
    job.kill_all()

    job = start(settings | {"inject": ["hang:step=30:replica=0:phase=checkpoint"]})
    job.wait_for("injected")
    job.kill_all()
    assert job.events("restored")[0]["step"] == 10
    assert checkpoints(job)[0].startswith(".partial-30-")

    job = start(settings).wait()
    assert job.events("restored")[0]["step"] == 20
    assert job.states() == clean_run(THREE).states()
    assert checkpoints(job) == ["full-40", *(f"step-{step}" for step in range(10, STEPS + 1, 10))]

    result = job.folder / "checkpoint" / f"step-{STEPS}" / ".metadata"
    written, steps_taken = result.stat().st_mtime_ns, len(job.audit())
    job = start(settings).wait()
    assert "already finishes this job" in job.console
    assert (result.stat().st_mtime_ns, len(job.audit())) == (written, steps_taken)


@pytest.mark.long
def test_checkpoints_pass_to_and_from_plain_torchtitan_and_to_another_group_size(start):
    """Four data streams: as 2 replicas of 2 ranks, in plain FSDP, and as 4 replicas of 1."""
    settings = {"model.flavor": "ledger", "checkpoint.last_save_model_only": False} | SAVING
    start(settings | {"ranks_per_replica": 2, "training.steps": 4}).wait()
    start(settings | {"ranks_per_replica": 4, "training.steps": 8, "enable": False}).wait()
    job = start(settings | {"group_size": 4, "training.steps": 12}).wait()

    assert job.events("restored")[0]["step"] == 8
    assert job.rows() == {
        step + 1: [1200 * stream + 2 * step + row for stream in range(4) for row in range(2)]
        for step in range(12)
    }
    refused = start(settings | {"group_size": 3, "training.steps": 16}).wait(code=2)
    assert "cursors for 4 data streams" in refused.console
    assert 'exclude_from_loading = ["dataloader"]' in refused.console


@pytest.mark.long
def test_a_full_disk_is_reported_and_training_goes_on(small_disk, start):
    filler = small_disk / "filler"
    filler.write_bytes(bytes((8 << 20) - (100 << 10)))
    job = start(THREE | SAVING | {"checkpoint.folder": small_disk}, hold_after=12)
    failure = job.wait_for("checkpoint_failed")
    job.wait_for_step(12)
    filler.unlink()
    job.release().wait()

    assert "No space left on device" in failure["cause"]
    assert job.faults() == []
    assert job.states() == clean_run(THREE).states()
    saved = {f"step-{event['step']}" for event in job.events("checkpoint")}
    assert {path.name for path in small_disk.iterdir()} == saved | {f"full-{STEPS}"}
    assert "step-10" not in saved and f"step-{STEPS}" in saved

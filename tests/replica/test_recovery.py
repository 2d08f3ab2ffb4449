"""Killed replicas, on real processes. The probe model audits each step from the outside."""

import os
import signal
from collections import defaultdict

import pytest
from harness import DETERMINISTIC, ROOT, SHARED, clean_run, needs_shared, wait_until


@pytest.mark.long
def test_shrink_skips_and_repeats_no_sample_and_unseeded_replicas_start_alike(start):
    """Promises 1 and 3."""
    kills = ["kill:step=6:replica=1", "kill:step=15:replica=0:phase=exchange"]
    job = start(
        {
            "group_size": 3,
            "batch_policy": "shrink",
            "probe.ballast": True,
            "model.flavor": "ledger",
            "probe.late_replacement": True,
            "training.steps": 36,
            "inject": [*kills, *(f"kill:step=23:replica=2:phase={p}" for p in ("load", "heal"))],
        }
    ).wait()

    assert len(job.states()) == 36
    by_slot = defaultdict(list)
    for _, rows in sorted(job.rows().items()):
        for row in rows:
            by_slot[row // 1600].append(row % 1600)
    assert sorted(by_slot) == [0, 1, 2]
    for rows in by_slot.values():
        assert rows == list(range(len(rows)))
    sizes = {len(rows) for rows in job.rows().values()}
    assert 6 in sizes and min(sizes) < 6


@pytest.mark.long
def test_deaths_during_a_heal_and_in_the_last_step_leave_no_trace(start):
    settings = DETERMINISTIC | {"group_size": 3, "training.steps": 24, "probe.ballast": True}
    faults = [
        "kill:step=3:replica=2",
        "kill:step=3:replica=0:phase=donate",
        "kill:step=3:replica=2:phase=heal",
        "kill:step=24:replica=1:phase=exchange",
    ]
    job = start(settings | {"inject": faults}).wait()

    assert len(job.events("injected")) == 4
    assert any(heal["overlapped"] for heal in job.events("healed"))
    assert sorted(job.faults()) == [(0, "signal"), (1, "signal"), (2, "signal"), (2, "signal")]
    assert job.states() == clean_run(settings).states()
    assert job.checksum() == clean_run(settings).checksum()


@pytest.mark.long
def test_below_min_replica_size_training_waits_and_says_so(start):
    kill = {"inject": ["kill:step=4:replica=1"], "probe.late_replacement": True}
    job = start(kill | {"min_replica_size": 2, "training.steps": 8}).wait()

    assert [event["replicas"] for event in job.events("step")] == [[0, 1]] * 8
    assert "waiting: only 1 of the 2 replicas that min_replica_size asks for" in job.console


@needs_shared
def test_torchtitans_debug_config_learns_real_text_through_a_kill(start, tmp_path, real_text):
    toml = tmp_path / "job.toml"
    stock = (SHARED / "configs" / "llama3_debug.toml").read_text()
    toml.write_text(stock + '\n[fault_tolerance]\ninject = ["kill:step=3"]\n')
    paths = {"model.hf_assets_path": SHARED / "tokenizer", "training.dataset_path": real_text}
    command = [ROOT / "scripts" / "run_elastic.sh"]
    job = start(paths | {"training.seq_len": 8}, toml=toml, command=command).wait()

    losses = [event["loss"] for event in job.events("step")]
    assert job.faults() == [(1, "signal")]
    assert len(losses) == 10 and losses[-1] < losses[0] - 1


@pytest.mark.long
def test_a_joiner_whose_donor_dies_goes_on_from_its_own_state(start):
    """Promise 7. With no checkpoints, that state is all that is left."""
    settings = DETERMINISTIC | {"training.steps": 20, "probe.ballast": True}
    settings |= {"max_unsaved_minutes": 0, "snapshot_budget_percent": 0}
    dying = {"inject": ["kill:step=3:replica=0:phase=donate"], "hang_timeout_seconds": 600}
    job = start(settings | dying, hold_after=3, paced=True)
    wait_until(lambda: sum(entry["step"] == 3 for entry in job.audit()) == 2, "both to commit")
    [pid] = job.pids(1)
    os.kill(pid, signal.SIGSTOP)
    job.hold_after(20)
    job.wait_for("step", lambda event: event["replicas"] == [0])
    os.kill(pid, signal.SIGCONT)
    job.wait_for("fault")

    assert job.release().wait().faults() == [(0, "signal")]
    [rewind] = job.events("rewind")
    assert 3 <= rewind["to_step"] < rewind["from_step"]
    assert job.states() == clean_run(settings).states()

"""Hangs in phases that have no usual length, and what a user's own code and config may do."""

import json
import random
import signal
import subprocess
import sys
import threading
from itertools import count
from types import SimpleNamespace

import numpy
import psutil
import pytest
import torch
from harness import DETERMINISTIC, JOBS, scalars, wait_until
from test_streams import Counter, streams

from titan_elastic.adapters.titan_0_2 import layout
from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.patches.validation import evened_out
from titan_elastic.agent.liveness import Vitals
from titan_elastic.config import ConfigError
from titan_elastic.controller import hang_monitor
from titan_elastic.controller.incarnation import Incarnation, Stage
from titan_elastic.controller.placement import DeviceRange
from titan_elastic.job.source import JobSource
from titan_elastic.policy.hangs import Phase
from titan_elastic.policy.restarts import RestartPolicy
from titan_elastic.replica import streams as streams_module
from titan_elastic.replica.engine import seed_generators

SAVING_AT_THE_END = {"checkpoint.enable": True, "checkpoint.interval": 100_000}


class Cluster:
    """The controller's watch over hosts that say what the test tells them to, once a second."""

    def __init__(self, monkeypatch, replicas, hosts_each):
        self.now, self.put_down, self.signalled, self.warnings = 0, [], [], []
        monkeypatch.setattr(hang_monitor, "time", SimpleNamespace(monotonic=lambda: self.now))
        cluster = self

        class AgentClient:
            def do(self, command, name, hang=None, number=None):
                orders = cluster.put_down if hang else cluster.signalled
                orders.append((name, self, hang))

        self.lives = [
            Incarnation(
                r,
                str(r),
                [DeviceRange(AgentClient()) for _ in range(hosts_each)],
                Stage.ADMITTED,
                step=5,
            )
            for r in range(replicas)
        ]
        lives = {life.token: life for life in self.lives}
        record = SimpleNamespace(write=lambda type, text: self.warnings.append(text))
        job = SimpleNamespace(lives=lives, policy=RestartPolicy(replicas))
        self.watch = hang_monitor.HangMonitor(0, job, record)

    def run(self, seconds, *pulses):
        """Takes for each replica the pulse of each host's only rank. Stops at the first kill."""
        for _ in range(seconds):
            self.now += 1
            for life, own in zip(self.lives, pulses, strict=True):
                for rank, (host, pulse) in enumerate(zip(life.hosts, own, strict=True)):
                    self.watch.hear(life, {"host": host, "pulses": [(rank, pulse)]})
                    if self.put_down:
                        return self.put_down[0]
        return None


COMPUTING, LOADING, WAITING = ({"phase": p} for p in (Phase.COMPUTE, Phase.LOAD, Phase.WAITING))


def test_a_replica_is_judged_as_a_whole_over_its_hosts(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=2)
    compiling = {"phase": Phase.COMPILE, "working": True}
    assert cluster.run(1000, [COMPUTING, compiling], [WAITING] * 2) is None

    frozen = COMPUTING | {"serial": 1, "silence": 20}
    name, host, hang = cluster.run(20, [COMPUTING, frozen], [WAITING] * 2)
    assert (name, host, hang["rank"]) == ("0", cluster.lives[0].hosts[1], 1)


def test_replicas_that_all_stand_still_are_spared_while_their_state_is_unsaved(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=1)
    assert cluster.run(90, [LOADING], [LOADING]) is None
    assert ["stuck in loading data" in text for text in cluster.warnings] == [True, True]
    assert cluster.run(2, [LOADING], [WAITING | {"serial": 1}])[0] == "0"


def test_a_last_holder_is_spared_only_until_its_step_is_saved(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=1)
    cluster.lives[1].holds(0, 0)
    assert cluster.run(90, [LOADING], [WAITING]) is None
    cluster.watch.saved(5)
    assert cluster.run(1, [LOADING], [WAITING])[0] == "0"


def test_a_last_holder_is_told_to_break_off_its_read_before_it_is_killed(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=1, hosts_each=1)
    assert cluster.run(105, [LOADING]) is None
    assert len(cluster.signalled) == 1
    assert cluster.run(10, [LOADING])[0] == "0"


SPIN = "while True: pass"
READ = "while True: open(sys.executable, 'rb').read()"
ON_A_THREAD = "threading.Thread(target=exec, args=({!r}, globals())).start(); input()"


@pytest.fixture
def run_python():
    started = []

    def run(code):
        line = [sys.executable, "-c", f"import subprocess, sys, threading\n{code}"]
        started.append(subprocess.Popen(line, stdin=subprocess.PIPE))
        return psutil.Process(started[-1].pid)

    yield run
    for process in started:
        for each in *psutil.Process(process.pid).children(), process:
            each.kill()
        process.communicate()


def cpu_seconds(process):
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


@pytest.mark.parametrize(
    ("code", "is_alive"),
    [
        (SPIN, True),
        (f"subprocess.run([sys.executable, '-c', {SPIN!r}])", True),
        (ON_A_THREAD.format(SPIN), False),
        (ON_A_THREAD.format(READ), True),
    ],
    ids=["computes", "a child computes", "a library's thread spins", "a library's thread reads"],
)
def test_signs_of_life(run_python, code, is_alive):
    process = run_python(code)
    vitals = Vitals(process.pid)
    wait_until(lambda: cpu_seconds(process) > 0.3, "it to start")
    vitals.show_life([])
    before = cpu_seconds(process)
    wait_until(lambda: cpu_seconds(process) > before + 0.1, "it to go on")
    assert vitals.show_life([]) is is_alive


def test_a_standby_that_sticks_is_given_up_and_its_slot_can_still_be_taken_over(monkeypatch):
    monkeypatch.setattr(streams_module, "_LEAST_STANDBY_SECONDS", 0.05)
    is_stuck, woken = True, []

    class Sticky(Counter):
        def __iter__(self):
            for _ in range(3 * is_stuck):
                try:
                    woken.append(threading.Event().wait(2))
                except Exception:  # As a loader that tries again after errors.
                    continue
            yield from super().__iter__()

    standby = streams(Sticky)
    standby.follow(1, 2, list, may_seek=True)
    standby.follow(1, 2, lambda: pytest.fail("it read on"), may_seek=True)
    is_stuck = False

    assert woken == []
    assert standby.read(1, 2, list) == [101, 102]
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL


def test_numpys_and_pythons_generators_are_seeded_with_torchs():
    def draws(seed):
        seed_generators(seed, torch.device("cpu"))
        return random.random(), numpy.random.random()

    first, again, other = map(draws, (1 << 62, 1 << 62, 1 << 61))
    assert first == again and set(first).isdisjoint(other)


@pytest.mark.parametrize("own", [0, 1, 3])
def test_a_rank_whose_validation_data_ends_early_goes_on_with_ignored_labels(own):
    batch, asked = ({"input": torch.ones(1, 2)}, torch.ones(1, 2)), count()
    batches = evened_out([batch] * own, batch, lambda is_done: next(asked) >= 3 and is_done)
    assert [int(labels[0, 0]) for _, labels in batches] == [1] * own + [-100] * (3 - own)
    with pytest.raises(ConfigError, match=r"validation\.dataset is too short"):
        next(evened_out([], batch, bool))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("key", "text", "value", "warns"),
    [
        ("training.mixed_precision_reduce", '"bfloat16"', "bfloat16", True),
        ("training.mixed_precision_param", '"float16"', "float16", True),
        ("metrics.enable_tensorboard", "1", True, False),
        ("lr_scheduler.warmup_steps", "2.5", 2, False),
        ("lr_scheduler.total_steps", "1e4", 10_000, False),
        ("activation_checkpoint.selective_ac_option", "2", "2", False),
        ("compile.components", '"model,loss"', ["model", "loss"], False),
        ("checkpoint.interval", "0", 0, False),
    ],
)
def test_values_that_plain_torchtitan_trains_with_are_taken(key, text, value, warns):
    config = parse(JobSource("job.toml", f"{key} = {text}", []))
    section, name = key.split(".")
    assert repr(getattr(getattr(config, section), name)) == repr(value)
    assert any(key in warning for warning in layout.resolve(config).warnings) is warns


@pytest.mark.slow
def test_replicas_stuck_in_the_warm_up_and_in_a_save_while_stopping_are_put_down(start):
    saving = {"checkpoint.enable": True, "checkpoint.interval": 5}
    long = {"training.steps": 100_000, "probe.step_seconds": 0.1}
    job = start(saving | long | {"probe.stuck_once": 1, "hang_timeout_seconds": 3})
    job.wait_for("step", lambda event: event["replicas"] == [0, 1])
    inject = "inject", job.folder, "hang:replica=0:phase=checkpoint"
    subprocess.run([sys.executable, "-m", "titan_elastic", *inject], check=True)
    job.wait_for("injected")
    job.process.send_signal(signal.SIGTERM)
    job.wait(code=143)

    assert job.faults() == [(1, "hang"), (0, "hang")]
    warm_up, save = job.events("fault")
    assert "stuck in the warm-up" in warm_up["cause"] and "stick_if_told_to" in warm_up["detail"]
    assert "stuck in saving a checkpoint" in save["cause"]
    assert job.events("step")[0]["replicas"] == [0]
    last = job.events("checkpoint")[-1]
    assert (last["replica"], last["step"]) == (1, job.events("step")[-1]["step"])


@pytest.mark.slow
def test_ready_replicas_start_without_a_laggard_and_a_stuck_standby_holds_nobody_up(start):
    stuck = {"probe.stuck_always": 2, "probe.private_row": 1604}
    job = start(stuck | {"group_size": 3, "training.steps": 5}).wait()

    assert [event["replicas"] for event in job.events("step")] == [[0, 1]] * 5
    assert set(job.faults()) <= {(2, "hang")}
    logs = "".join(log.read_text() for log in (job.folder / "logs").rglob("*.log"))
    assert "Giving up the standby stream of slot 1" in logs


@pytest.mark.slow
def test_a_job_that_always_sticks_in_one_place_ends_and_names_it(start):
    job = start({"probe.stuck_always": ["0", "1"], "hang_timeout_seconds": 1}).wait(code=1)

    assert "the same hang keeps coming back: stuck in the warm-up" in job.console
    assert "stick_if_told_to" in job.console
    assert [kind for _, kind in job.faults()] == ["hang"] * 3


@pytest.mark.slow
def test_a_last_holder_that_is_stuck_in_a_read_saves_before_it_is_replaced(start):
    alone = {"group_size": 1, "ranks_per_replica": 2, "training.steps": 5}
    stuck = {"inject": ["hang:step=4:rank=1:phase=load"], "hang_timeout_seconds": 2}
    job = start(SAVING_AT_THE_END | alone | stuck).wait()

    assert ["stuck in loading data" in event["cause"] for event in job.events("fault")] == [True]
    assert [event["step"] for event in job.events("checkpoint")] == [3, 5]
    assert job.events("rewind") == []


@pytest.mark.slow
def test_a_trainer_ends_the_job_when_it_wants_to_after_validating_uneven_data(start, tmp_path):
    toml = tmp_path / "job.toml"
    reduce = '[training]\nmixed_precision_reduce = "bfloat16"'
    toml.write_text((JOBS / "probe.toml").read_text().replace("[training]", reduce))
    validation = {"enable": True, "dataset": "uneven", "seq_len": 32, "local_batch_size": 2}
    settings = {f"validation.{key}": value for key, value in validation.items()}
    settings |= {"ranks_per_replica": 2, "metrics.enable_tensorboard": True}
    command = [sys.executable, JOBS / "probe_trainer.py"]
    job = start(DETERMINISTIC | SAVING_AT_THE_END | settings, toml=toml, command=command).wait()

    assert job.faults() == []
    assert "training.mixed_precision_reduce is 'bfloat16'" in job.console
    assert max(step for step, _ in job.states()) == 8
    assert [event["step"] for event in job.events("checkpoint")] == [8]
    assert job.status()["state"] == "finished"
    [(step, loss)] = scalars(job.folder, "validation_metrics/loss")
    assert step == 1 and 0 < loss < 10
    files = job.folder.glob("notes-*.jsonl")
    notes = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert [note for note in notes if "swallowed" in note] == []
    assert len({note["at_import"] for note in notes}) == 4

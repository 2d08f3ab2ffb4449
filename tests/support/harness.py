"""Starts real jobs, and reads what they leave behind.

torch is imported only where it is used, so that pytest's main process starts its workers sooner.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import warm_server

from titan_elastic.job.event_file import read_raw_events
from titan_elastic.report.history import read_history
from titan_elastic.report.status import status_of

ROOT = Path(__file__).parents[2]
USER_CODE = ROOT / "tests" / "user_code"
PROBE = USER_CODE / "probe.toml"
COMMAND = [sys.executable, "-m", "titan_elastic"]
SHARED = ROOT.parent / "shared" / "torchtitan-0.2.2"
# The variable that names a folder which all workers of this test run share.
RUN_FOLDER = "TITAN_ELASTIC_TEST_FOLDER"
# Seconds. Only a test that has failed waits this long; nothing is asserted about speed.
TIMEOUT = 480

# Whether the installed TorchTitan takes recipes, and no TOML.
HAS_RECIPES = version("torchtitan").startswith("0.4")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} is absent")

DETERMINISTIC = {"debug.deterministic": True, "debug.seed": 7}


def needs_gpus(ranks):
    """Marks for a test whose ranks have a GPU each, or share the only one where they can."""
    import torch

    count = torch.cuda.device_count()
    can_share = count == 1 and (ranks <= 2 or not torch.version.hip)
    reason = f"needs one GPU, or {ranks}"
    return [pytest.mark.gpu, pytest.mark.skipif(count < ranks and not can_share, reason=reason)]


def long_or_soak(small, large):
    """Parameters for a test that has one size among the long tests, and another as a soak."""
    return [
        pytest.param(small, marks=pytest.mark.long),
        pytest.param(large, marks=pytest.mark.soak),
    ]


def flags(settings):
    """`{"a.b": 1}` as TorchTitan flags. A key with no section is in `fault_tolerance`."""
    result = []
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        section = section or "fault_tolerance"
        if isinstance(value, bool):
            result.append(f"--{section}.{'' if value else 'no-'}{name}")
        elif key == "batch_ramp":
            result += [f"--{section}.{name}", *(str(each) for pair in value for each in pair)]
        else:
            result += [
                f"--{section}.{name}",
                ",".join(value) if type(value) is list else str(value),
            ]
    return result


def recipe_flags(settings):
    """The same for TorchTitan 0.4, whose flags set only our keys. The recipe gets the rest."""
    ours = {key: value for key, value in settings.items() if "." not in key}
    rest = {key: value for key, value in settings.items() if "." in key}
    name = f"probe {json.dumps(rest, default=str)}"
    return ["--module", "probe_recipe", "--config", name, *flags(ours)]


def wait_until(condition, what):
    """Returns the first true result of `condition`."""
    deadline, cpu = time.monotonic() + TIMEOUT, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly condition is checked less often, which leaves the CPU to the job.
        time.sleep(min(0.5, 0.02 + 20 * (time.thread_time() - cpu)))
        cpu = time.thread_time()
    return result


@contextlib.contextmanager
def broken_disk(job, folder=None):
    """A file in the way of the checkpoint folder stops root too."""
    folder, aside = folder or job.checkpoints, job.folder / "aside"
    folder.mkdir(exist_ok=True)
    folder.rename(aside)
    folder.touch()
    yield
    folder.unlink()
    aside.rename(folder)


def job_environment():
    """Returns the environment that all jobs of this test run have in common."""
    environment = {
        **os.environ,
        "HF_HOME": os.path.join(os.environ[RUN_FOLDER], "hf"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",  # Each stand-in host would take all cores for its own.
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process compiles titan-elastic.
    return environment


class Run:
    """What a job has left in its folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._events_before = 0

    def _all_events(self):
        return (
            list(read_raw_events(self.folder)) if (self.folder / "events.jsonl").is_file() else []
        )

    def events(self, type):
        return [e for e in self._all_events()[self._events_before :] if e["type"] == type]

    @property
    def checkpoints(self):
        """The folder to which the last launch writes its checkpoints."""
        started = [each for each in self._all_events() if each["type"] == "job_started"]
        folder, run_dir = Path(started[-1]["checkpoint_dir"]), started[-1]["run_dir"]
        return self.folder / folder.name if folder.is_relative_to(run_dir) else folder

    def faults(self):
        return [(event["replica"], event["kind"]) for event in self.events("fault")]

    def status(self):
        return status_of(read_history(self.folder))

    def incidents(self):
        return [(each.kind, each.replicas) for each, _ in read_history(self.folder).incidents]

    def audit(self):
        """What the model itself recorded at each optimizer step, over all launches."""
        files = (self.folder / "audit").glob("*.jsonl")
        # A last line without its newline is still being written.
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def states(self, but=None):
        """Each rank's state at each step, having checked that all replicas agree on it.

        `but` is a step in whose update a drill has flipped a bit, so that it was taken twice.
        """
        digests = defaultdict(set)
        for entry in self.audit():
            if entry["step"] != but:
                digests[entry["step"], entry["rank"]].add(entry["digest"])
        assert digests, "the model recorded no step"
        assert [key for key, seen in digests.items() if len(seen) > 1] == []
        return {key: seen.pop() for key, seen in digests.items()}

    def rows(self):
        """The numbers of the rows in each step's gradient. It needs the flavor "ledger"."""
        rows = {entry["step"]: entry["rows"] for entry in self.audit()}
        assert rows and all(rows.values()), "the model recorded no rows"
        return rows

    def checksum(self):
        """Returns the checksum of the final state, as the job itself logged it."""
        [ended] = self.events("job_ended")
        assert ended["checksum"]
        return ended["checksum"]


class Job(Run):
    """One launch. Its processes are known by a tag that only they have in their environment."""

    def __init__(
        self,
        folder,
        settings=None,
        toml=PROBE,
        command=None,
        env=None,
        arguments=None,
        warm=True,
        hold_after=None,
        paced=False,
    ):
        """Starts `command TOML ARGUMENTS`, by default the probe with `settings` as its flags.

        `warm=False` has the job do its own imports; see `warm_server.py`. `hold_after` is as the
        method. A `paced` job steps slowly and does not finish until `release` is called, for tests
        that need it to go on stepping while they act.
        """
        super().__init__(folder)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self._gates = Path(f"{self.folder}.gates")
        self._gates.mkdir(exist_ok=True)
        # The job may be running already, under another controller, so no gate opens for a moment.
        if hold_after is None:
            (self._gates / "hold_after").unlink(missing_ok=True)
        else:
            self.hold_after(hold_after)
        if paced:
            (self._gates / "paced").touch()
        else:
            (self._gates / "paced").unlink(missing_ok=True)
        self._tag = uuid.uuid4().hex
        self._console = self.folder.parent / f"console-{self._tag}.txt"
        self._events_before = len(self._all_events())
        command = command or [*COMMAND, "run"]
        if HAS_RECIPES and toml == PROBE:
            toml, arguments = (
                None,
                recipe_flags({"job.dump_folder": self.folder, **(settings or {})}),
            )
        if arguments is None:
            arguments = flags({"job.dump_folder": self.folder, **(settings or {})})
        environment = {**job_environment(), "PYTHONPATH": str(USER_CODE), **(env or {})}
        environment[warm_server.TAG] = self._tag
        if warm and environment["PYTHONPATH"]:
            environment["PYTHONPATH"] += f"{os.pathsep}{warm_server.SITE}"
        with self._console.open("w") as console:
            self.process = subprocess.Popen(
                [*map(str, command), *([str(toml)] if toml else []), *arguments],
                env=environment,
                cwd=self.folder.parent,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    @property
    def console(self):
        return self._console.read_text()

    def hold_after(self, step):
        """Lets the job commit no later step, until it is released or asked to stop."""
        (self._gates / "new").write_text(str(step))
        (self._gates / "new").replace(self._gates / "hold_after")

    def release(self):
        for name in "hold_after", "paced":
            (self._gates / name).unlink(missing_ok=True)
        return self

    def wait(self, code=0):
        try:
            self.process.wait(TIMEOUT)
        finally:
            print(self.console)
        assert self.process.returncode == code
        assert "the status may be wrong" not in self.console
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(warm_server.TAG) == self._tag:
                    found.append(process)
        return found

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def kill_all(self):
        """As a power cut would: no process gets to react to the death of another."""
        while processes := self.processes():
            for number in signal.SIGSTOP, signal.SIGKILL:
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
        self.process.wait()

    def wait_for(self, type, condition=lambda event: True):
        def found():
            running = self.process.poll() is None
            event = next(filter(condition, self.events(type)), None)
            assert event or running, self.console
            return event

        return wait_until(found, f"a {type} event")

    def wait_for_step(self, step):
        return self.wait_for("step", lambda event: event["step"] >= step)

    def scale(self, replicas, *more, code=0):
        """Runs `titan-elastic scale`, and returns what it has printed."""
        command = [*COMMAND, "scale", self.folder, str(replicas), *more]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    def wait_for_replicas(self, replicas):
        """Returns a step that these replicas commit from now on, and no others."""
        seen = max((event["step"] for event in self.events("step")), default=0)
        return self.wait_for("step", lambda e: e["step"] > seen and e["replicas"] == replicas)

    def pids(self, replica):
        return [e["pids"] for e in self.events("replica_started") if e["replica"] == replica][-1]


def clean_run(settings):
    """Returns the run of the probe with these settings. All tests that ask for it share one."""
    name = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    folder = Path(os.environ[RUN_FOLDER], name)
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "finished").exists():
            shutil.rmtree(folder / "run", ignore_errors=True)
            job = Job(folder / "run", settings)
            try:
                assert job.wait().faults() == []
            finally:
                job.kill_all()
            (folder / "run").rename(folder / "finished")
    return Run(folder / "finished")


def scalars(folder, tag):
    """A TensorBoard curve as (step, value) pairs, having checked that there is just one run."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [run] = {file.parent for file in Path(folder).rglob("events.out.tfevents.*")}
    return [(point.step, point.value) for point in EventAccumulator(str(run)).Reload().Scalars(tag)]


def python(code, *arguments, **options):
    """Starts a Python process that runs `code`."""
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **options)


def saved_weights(folder):
    """Returns the tensors of a checkpoint by name."""
    import torch
    import torch.distributed.checkpoint as dcp

    metadata = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size) for name, entry in metadata.items()}
    assert tensors
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors

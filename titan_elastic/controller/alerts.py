"""Runs the user's `on_event` command for each notable event, on threads of its own."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from titan_elastic.job import events
from titan_elastic.job.event_file import to_raw
from titan_elastic.job.holds import Hold

_NOTABLE = (
    events.Fault,
    events.NotFinite,
    events.Corrupt,
    events.BatchSkipped,
    events.Spike,
    events.HostLost,
    events.Quarantined,
    events.Checkpoint,
    events.CheckpointFailed,
    events.Waiting,
    events.Adopted,
    events.JobEnded,
)
# A command is killed after this many seconds.
_TIMEOUT = 60.0
# The one for a checkpoint may evaluate it, so it gets longer. Those run one at a time.
_CHECKPOINT_TIMEOUT = 6 * 3600.0
# Each of these is kept on disk. If there are more, the oldest is dropped.
_MOST_WAITING_CHECKPOINTS = 8
# The next command waits this long for the one before, so that quick ones keep the events' order.
_ORDER_SECONDS = 2.0
# More events than this wait only in a storm of faults. The newest are then dropped.
_MOST_WAITING = 1000
# How long the controller stays for the commands once the job has ended.
_CLOSE_TIMEOUT = 10.0


class Alerts:
    """Nothing here blocks but `close`, and nothing raises."""

    def __init__(self, command: str, job: dict[str, str], warn: Callable[[str], object]) -> None:
        """`job` has the fields to add to each event, such as `run_dir`. Any thread calls `warn`."""
        self._command, self._job, self._warn = command, job, warn
        self._warned: set[str] = set()
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._running: list[threading.Thread] = []
        self._kill_all_at = float("inf")
        # The checkpoints that wait, and the thread that runs for as long as there are any.
        self._checkpoints: deque[tuple[bytes, int, Hold]] = deque()
        self._checkpoint_thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._starter = threading.Thread(target=self._start_each, name="alerts", daemon=True)
        self._starter.start()

    def send(self, event: events.Event, text: str) -> None:
        """Takes any event as it was logged, with its text for people."""
        if not isinstance(event, _NOTABLE):
            return
        line = json.dumps(to_raw(event) | self._job | {"text": text}).encode() + b"\n"
        if isinstance(event, events.Checkpoint):
            self._send_checkpoint(line, event.step)
        elif self._waiting.qsize() < _MOST_WAITING or isinstance(event, events.JobEnded):
            self._waiting.put(line)
        else:
            self._warn_once("cannot keep up, so it misses events")

    @property
    def has_checkpoints_left(self) -> bool:
        return self._checkpoint_thread is not None

    def close(self) -> None:
        """Gives the commands a last while, and then kills them."""
        self._kill_all_at = time.monotonic() + _CLOSE_TIMEOUT
        self._waiting.put(None)
        self._starter.join()
        for thread in filter(None, [*self._running, self._checkpoint_thread]):
            thread.join()

    def _send_checkpoint(self, line: bytes, step: int) -> None:
        with self._lock:
            hold = Hold(Path(self._job["run_dir"]), step, relieves_writer=True)
            self._checkpoints.append((line, step, hold))
            if len(self._checkpoints) > _MOST_WAITING_CHECKPOINTS:
                _, missed, hold = self._checkpoints.popleft()
                hold.release()
                self._warn_once(f"cannot keep up, so it misses the checkpoint of step {missed}")
            if not self._checkpoint_thread:
                self._checkpoint_thread = threading.Thread(
                    target=self._run_checkpoints, daemon=True
                )
                self._checkpoint_thread.start()

    def _run_checkpoints(self) -> None:
        while True:
            with self._lock:
                if not self._checkpoints:
                    self._checkpoint_thread = None
                    return
                line, step, hold = self._checkpoints.popleft()
            with hold:
                if time.monotonic() < self._kill_all_at:
                    self._run(line, _CHECKPOINT_TIMEOUT, f"for step {step} ")

    def _start_each(self) -> None:
        while (line := self._waiting.get()) is not None:
            thread = threading.Thread(target=self._run, args=(line,), daemon=True)
            thread.start()
            self._running = [*filter(threading.Thread.is_alive, self._running), thread]
            # At the end all must have been started in half of the time that is left.
            seconds_left = self._kill_all_at - _CLOSE_TIMEOUT / 2 - time.monotonic()
            thread.join(max(0.0, min(_ORDER_SECONDS, seconds_left)))

    def _run(self, line: bytes, timeout: float = _TIMEOUT, which: str = "") -> None:
        # So that it finds titan-elastic, even if its environment was never activated.
        search = [*os.get_exec_path(), os.path.dirname(sys.executable)]
        try:
            # Files in memory, since a pipe would block if the command does not read or write it.
            with (
                open(os.memfd_create("in"), "w+b") as event,
                open(os.memfd_create("out"), "w+b") as out,
            ):
                event.write(line)
                event.seek(0)
                process = subprocess.Popen(
                    self._command,
                    shell=True,
                    env=os.environ | {"PATH": os.pathsep.join(search)},
                    stdin=event,
                    stdout=subprocess.DEVNULL,
                    stderr=out,
                    start_new_session=True,
                )
                if not self._wait_or_kill(process, timeout):
                    self._warn_once(f"{which}did not end in time, and was killed")
                elif process.returncode:
                    # A traceback ends in its cause.
                    out.seek(max(0, out.seek(0, os.SEEK_END) - 500))
                    said = out.read(500).decode(errors="replace").strip()
                    self._warn_once(f"{which}exited with code {process.returncode}", said)
        except (OSError, ValueError) as error:
            self._warn_once("cannot be started", str(error))

    def _wait_or_kill(self, process: subprocess.Popen[bytes], timeout: float) -> bool:
        """Returns whether the command has ended by itself."""
        kill_at = time.monotonic() + timeout
        while time.monotonic() < min(kill_at, self._kill_all_at):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
                return True
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return False

    def _warn_once(self, problem: str, detail: str = "") -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            self._warn(": ".join(filter(None, [f"the on_event command {problem}", detail])))

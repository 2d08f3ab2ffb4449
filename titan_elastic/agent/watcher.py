"""Watches processes that live and die together: a replica's ranks on one host, or one service."""

import asyncio
import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from titan_elastic.agent.fork_client import Child, read_tail
from titan_elastic.agent.log_copier import LogCopier
from titan_elastic.ipc.agent_messages import (
    ExitCause,
    Exited,
    FailureKind,
    FromAgent,
    Heartbeats,
    Killed,
    Notification,
)
from titan_elastic.ipc.child_messages import (
    CheckJob,
    RankAssignment,
    RankHeartbeat,
    RunLighthouse,
    TaskDone,
    TaskRaised,
    ToChild,
    WriteMetrics,
)
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.policy.hangs import OPEN_ENDED_PHASES, SILENCE, Hang, Heartbeat

# After a communicator error, how long the rank that caused it gets to report its own error.
_ROOT_CAUSE_WAIT = 0.25
_REPORT_INTERVAL = 0.5
_SIGNS_OF_LIFE_INTERVAL = 1.0
_STACK_DUMP_WAIT = 0.3
_LAST_MESSAGES_WAIT = 1.0
_STACK_DUMP_CHARACTERS = 8000
_SIGNAL_NAMES = {known.value: known.name for known in signal.Signals}
# What counts as work between two looks, about a second apart. Heartbeats, logs and idle loader
# workers stay below these.
_CPU_SECONDS = 0.025
_BYTES = 32_000

# The message that sets a child to work. A trainer has had its `PrepareTrainer` before.
FirstMessage = RankAssignment | CheckJob | RunLighthouse | WriteMetrics


@dataclass
class _Rank:
    """What is known of one process."""

    child: Child
    # The offset before which its output is of no interest.
    output_start: int = 0
    is_done: bool = False
    error: TaskRaised | None = None
    # Its last heartbeat, the threads that this named, and what the watcher adds to it.
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    threads: tuple[int, ...] = ()
    silent_seconds: float = 0.0
    is_working: bool = False

    def output(self) -> str:
        """Returns the end of what it has printed since `skip_output`."""
        return read_tail(self.child.output, self.output_start)

    def skip_output(self) -> None:
        self.output_start = os.fstat(self.child.output.fileno()).st_size


class ProcessWatcher:
    """Passes on what a group of processes says, and kills all of them when one fails."""

    def __init__(
        self,
        name: str,
        children: list[Child],
        first_messages: Sequence[FirstMessage],
        notify: Callable[[Notification], None],
    ) -> None:
        """Sends each child its first message. `notify` takes what the controller is to hear."""
        self._name = name
        self._notify = notify
        self._ranks: dict[int, _Rank] = {}
        self._copiers: list[LogCopier] = []
        self._cause: ExitCause | None = None
        self.is_killed = False
        self.devices = {each.device for each in first_messages if isinstance(each, RankAssignment)}
        # The first sign of trouble. A hang began some time before it was found.
        self._failed_at = math.inf
        for child, message in zip(children, first_messages, strict=True):
            number = message.rank if isinstance(message, RankAssignment) else 0
            self._ranks[number] = _Rank(child)
            if not isinstance(message, CheckJob):
                self._copiers.append(LogCopier(child.output, Path(message.log), self._warn))
            child.send(message)

    async def run(self, report_heartbeats: bool) -> None:
        """Returns when all processes are gone or given up, and `Exited` is reported.

        Heartbeats are judged by the controller, because only it sees all hosts of a replica.
        """
        loops = [self._report_heartbeats, self._look_for_signs_of_life] if report_heartbeats else []
        tasks = [asyncio.create_task(loop()) for loop in loops]
        await asyncio.gather(*map(self._await_exit, self._ranks))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(copier.finish() for copier in self._copiers))
        for rank in self._ranks.values():
            rank.child.close()
        cause, age = self._final_cause(), max(0.0, time.monotonic() - self._failed_at)
        self._report(Exited(replace(cause, age=age) if cause else None))

    def send(self, message: ToChild) -> None:
        for rank in self._ranks.values():
            rank.child.send(message)

    def move_logs(self, logs: Sequence[str]) -> None:
        for copier, log in zip(self._copiers, logs, strict=True):
            copier.move_to(Path(log))

    def close_channels(self) -> None:
        for rank in self._ranks.values():
            rank.child.close_channel()

    def signal(self, number: int) -> None:
        for rank in self._ranks.values():
            rank.child.signal(number)

    def kill(self) -> None:
        """Kills all processes. A death from this does not count as a failure."""
        if not self.is_killed:
            self.is_killed = True
            for rank in self._ranks.values():
                rank.child.kill()
            self._report(Killed())

    async def kill_hung(self, hang: Hang) -> None:
        """Kills all processes, once the one that hangs has dumped its stacks."""
        rank = self._ranks[hang.rank]
        if self.is_killed or self._cause or rank.child.exit_code.done():
            return
        if rank.error:  # It is stuck in its exit, and the exception says more.
            self.kill()
            return
        rank.skip_output()
        self._failed_at = min(self._failed_at, time.monotonic() - hang.seconds)
        self._cause = cause = ExitCause(
            rank=hang.rank, kind=FailureKind.HANG, summary=hang.cause, signature=str(hang.stuck_in)
        )
        self.signal(signal.SIGUSR1)
        self.signal(signal.SIGCONT)  # A stopped process dumps its stacks only once it runs.
        deadline = time.monotonic() + _STACK_DUMP_WAIT
        with contextlib.suppress(ValueError):  # It has died meanwhile, and its output is closed.
            while "most recent call first" not in rank.output() and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.005)
            self.kill()
            self._cause = replace(cause, detail=rank.output()[-_STACK_DUMP_CHARACTERS:])

    def _final_cause(self) -> ExitCause | None:
        """Returns the failure. A process that cannot be killed is one, if there was no other."""
        for number, rank in self._ranks.items():
            if rank.child.is_unkillable:
                text = f"SIGKILL does not end process {rank.child.pid}"
                if cause := self._cause:
                    cause = replace(cause, summary=f"{cause.summary}; {text}")
                else:
                    kind = FailureKind.HANG
                    cause = ExitCause(rank=number, kind=kind, summary=text, signature=SILENCE)
                return replace(cause, unkillable_pid=rank.child.pid)
        return self._cause

    def _report(self, message: FromAgent) -> None:
        self._notify(Notification(message, time.monotonic(), self._name))

    def _warn(self, text: str) -> None:
        self._report(Warned(text))

    async def _await_exit(self, number: int) -> None:
        """Waits for one process to exit. If it failed, notes why and kills the others."""
        rank = self._ranks[number]
        listening = asyncio.create_task(self._listen(number))
        code = await rank.child.exit_code
        exited_at = time.monotonic()
        # The channel stays open if something that the rank started has left its process group.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listening, _LAST_MESSAGES_WAIT)
        if rank.is_done:
            return
        self._failed_at = min(self._failed_at, exited_at)
        is_secondary = bool(rank.error and rank.error.is_communicator_error)
        was_killed_here = self.is_killed and code in (-signal.SIGKILL, None) and not rank.error
        is_better_cause = self._cause is None or (
            self._cause.kind is FailureKind.COMMUNICATOR and not is_secondary
        )
        if is_better_cause and not was_killed_here:
            self._cause = explain_exit(number, code, rank.error, rank.output())
        if is_secondary:
            await asyncio.sleep(_ROOT_CAUSE_WAIT)
        self.kill()

    async def _listen(self, number: int) -> None:
        rank = self._ranks[number]
        async for sent in rank.child.messages():
            match message := sent.message:
                case RankHeartbeat(heartbeat, threads):
                    rank.heartbeat, rank.threads, rank.silent_seconds = heartbeat, threads, 0.0
                case TaskDone():
                    rank.is_done = True
                case TaskRaised():
                    rank.error = message
                    self._failed_at = min(self._failed_at, time.monotonic())
                case _:
                    self._notify(Notification(message, sent.at, self._name, number))

    async def _report_heartbeats(self) -> None:
        while not self.is_killed:
            before = time.monotonic()
            # All watchers report at the same moments, so that one call of Monarch carries them all.
            await asyncio.sleep(_REPORT_INTERVAL - before % _REPORT_INTERVAL)
            # Time in which this process did not run either is not held against the ranks.
            seconds = min(time.monotonic() - before, 1.5 * _REPORT_INTERVAL)
            by_rank = {
                number: dataclasses.replace(
                    rank.heartbeat, silent_seconds=rank.silent_seconds, is_working=rank.is_working
                )
                for number, rank in self._ranks.items()
                if not rank.child.exit_code.done()
            }
            self._report(Heartbeats(by_rank))
            for rank in self._ranks.values():
                rank.silent_seconds += seconds

    async def _look_for_signs_of_life(self) -> None:
        probes = [(rank, SignsOfLife(rank.child.pid)) for rank in self._ranks.values()]
        while not self.is_killed:
            await asyncio.sleep(_SIGNS_OF_LIFE_INTERVAL)
            for rank, signs in probes:
                is_needed = rank.heartbeat.phase in OPEN_ENDED_PHASES
                rank.is_working = is_needed and await asyncio.to_thread(signs.look, rank.threads)


class SignsOfLife:
    """Compares the CPU time and I/O of one process and its children from look to look."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cpu: dict[int, float] = {}
        self._bytes: dict[int, float] = {}

    def look(self, threads: Collection[int]) -> bool:
        """Returns whether it or its children have computed, read or written since the last look.

        Of its own threads, only the main one, autograd's and `threads` count for CPU time. Those
        of NCCL and of the GPU's runtime may spin whatever happens.
        """
        cpu: dict[int, float] = {}
        moved: dict[int, float] = {}
        awaits_disk = False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            for thread in process.threads():
                with contextlib.suppress(psutil.Error):
                    task = psutil.Process(thread.id)
                    awaits_disk |= task.status() == psutil.STATUS_DISK_SLEEP  # As in an fsync.
                    if thread.id in (self._pid, *threads) or task.name().startswith("pt_autograd"):
                        cpu[thread.id] = thread.user_time + thread.system_time
            children = process.children(recursive=True)
            for child in children:  # Compilers, loader workers and checkpoint writers.
                with contextlib.suppress(psutil.Error):
                    cpu[child.pid] = sum(child.cpu_times()[:4])
                    awaits_disk |= child.status() == psutil.STATUS_DISK_SLEEP
            for each in process, *children:
                # Some kernels keep no such counts.
                with contextlib.suppress(psutil.Error, AttributeError, ValueError, RuntimeError):
                    counts = each.io_counters()
                    moved[each.pid] = counts.read_chars + counts.write_chars
        has_worked = _growth(self._cpu, cpu) > _CPU_SECONDS or _growth(self._bytes, moved) > _BYTES
        self._cpu, self._bytes = cpu, moved
        return has_worked or awaits_disk


def _growth(before: dict[int, float], now: dict[int, float]) -> float:
    return sum(count - before.get(key, 0) for key, count in now.items())


def explain_exit(rank: int, code: int | None, error: TaskRaised | None, output: str) -> ExitCause:
    """Returns the cause of a failure, from the exit code, any exception, and the last output."""
    if error:
        kind = _kind_of(error)
        summary, signature, detail = error.summary, error.origin, error.traceback
    elif code is None or code < 0:
        kind = FailureKind.SIGNAL
        name = "an unknown signal" if code is None else _SIGNAL_NAMES.get(-code, f"signal {-code}")
        summary = signature = f"killed by {name}"
        crash = output.rfind("Fatal Python error")
        detail = output[crash:][:_STACK_DUMP_CHARACTERS] if crash >= 0 else ""
    else:
        kind, detail = FailureKind.EXIT, output
        summary = signature = f"exited with code {code}"
    return ExitCause(
        rank=rank,
        kind=kind,
        summary=summary,
        signature=signature,
        detail=detail,
        location=error.location if error else "",
        code=code,
    )


def _kind_of(error: TaskRaised) -> FailureKind:
    if error.is_communicator_error:
        return FailureKind.COMMUNICATOR
    if "memoryerror" in error.origin.lower() or "allocate memory" in error.summary:
        return FailureKind.OUT_OF_MEMORY
    return FailureKind.EXCEPTION

"""Processes on one host that live and die together: a replica's ranks, or a single helper."""

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from titan_elastic.agent.fork_client import Child, read_tail
from titan_elastic.agent.liveness import Vitals
from titan_elastic.ipc.channel import Message
from titan_elastic.job.run_folder import open_to_read
from titan_elastic.policy.hangs import PATIENT_PHASES, Hang, Phase

# How long an error that only echoes a sibling's waits for that sibling's own.
_ECHO_WAIT = 0.25
_REPORT_INTERVAL = 0.5
_VITALS_INTERVAL = 1.0
_STACK_DUMP_WAIT = 0.3
_DRAIN_WAIT = 1.0
_DETAIL_CHARACTERS = 8000
_SIGNAL_NAMES = {known.value: known.name for known in signal.Signals}


@dataclass
class _Rank:
    child: Child
    log: str | None
    log_start: int
    done: bool = False
    error: Message | None = None
    # Its last pulse, the threads that this named, and what we add to it.
    pulse: Message = field(default_factory=lambda: {"phase": str(Phase.START)})
    threads: list[int] = field(default_factory=list)
    silence: float = 0.0
    working: bool = False

    def output(self) -> str:
        text = ""
        with contextlib.suppress(OSError), open_to_read(Path(self.log or "")) as log:
            text = read_tail(log, self.log_start)
        return text or read_tail(self.child.output)

    def mark_log(self) -> None:
        with contextlib.suppress(OSError):
            self.log_start = os.path.getsize(self.log or "")


class ProcessWatcher:
    def __init__(
        self,
        children: list[Child],
        orders: list[Message],
        watched: bool,
        emit: Callable[[Message], None],
    ) -> None:
        """If `watched`, the controller gets the pulses. Only it sees all hosts of a replica."""
        self._ranks = [
            _Rank(c, order.get("log"), 0) for c, order in zip(children, orders, strict=True)
        ]
        self._emit = emit
        self._first_rank = orders[0].get("rank", 0)
        self._watched = watched
        self._cause: Message | None = None
        self._killed = False
        # The first sign of trouble. A hang began some time before it was found.
        self._failed_at = math.inf
        for rank, order in zip(self._ranks, orders, strict=True):
            rank.mark_log()
            rank.child.tell(order)

    async def run(self) -> None:
        watching = [self._report, self._look_for_life] if self._watched else []
        tasks = [asyncio.create_task(each()) for each in watching]
        await asyncio.gather(*map(self._follow, range(len(self._ranks))))
        for task in tasks:
            task.cancel()
        for rank in self._ranks:
            rank.child.close()
        if self._cause:  # As an age, because hosts' clocks differ.
            self._cause["age"] = time.monotonic() - self._failed_at
        self._emit({"type": "exited", "cause": self._cause})

    def tell(self, message: Message) -> None:
        for rank in self._ranks:
            rank.child.tell(message)

    def hang_up(self) -> None:
        for rank in self._ranks:
            rank.child.hang_up()

    def signal(self, number: int) -> None:
        for rank in self._ranks:
            rank.child.signal(number)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self.signal(signal.SIGKILL)
            self._emit({"type": "down"})

    async def _follow(self, index: int) -> None:
        rank = self._ranks[index]
        listening = asyncio.create_task(self._listen(index))
        code = await rank.child.code
        exited = time.monotonic()
        # The link stays open if something that the rank started has left its process group.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(listening, _DRAIN_WAIT)
        if rank.done:
            return
        self._failed_at = min(self._failed_at, exited)
        echo = bool(rank.error and rank.error["echo"])
        ours = self._killed and code == -signal.SIGKILL and not rank.error
        if not ours and (
            self._cause is None or (self._cause["kind"] == "communicator" and not echo)
        ):
            self._cause = {"rank": self._first_rank + index, "code": code, **_explain(rank, code)}
        if echo:
            await asyncio.sleep(_ECHO_WAIT)
        self.kill()

    async def _listen(self, index: int) -> None:
        rank = self._ranks[index]
        async for message in rank.child.messages():
            match message.pop("type"):
                case "pulse":
                    rank.threads = message.pop("threads", [])
                    rank.pulse, rank.silence = message, 0.0
                case "done":
                    rank.done = True
                case "error":
                    rank.error = message
                    self._failed_at = min(self._failed_at, time.monotonic())
                case other:
                    self._emit({"type": other, "rank": self._first_rank + index, **message})

    async def _report(self) -> None:
        while not self._killed:
            before = time.monotonic()
            await asyncio.sleep(_REPORT_INTERVAL)
            # Time in which this process did not run either is not held against the ranks.
            seconds = min(time.monotonic() - before, 1.5 * _REPORT_INTERVAL)
            pulses = [
                (number, rank.pulse | {"silence": rank.silence, "working": rank.working})
                for number, rank in enumerate(self._ranks, self._first_rank)
                if not rank.child.code.done()
            ]
            self._emit({"type": "pulses", "pulses": pulses})
            for rank in self._ranks:
                rank.silence += seconds

    async def _look_for_life(self) -> None:
        vitals = [Vitals(rank.child.pid) for rank in self._ranks]
        while not self._killed:
            await asyncio.sleep(_VITALS_INTERVAL)
            for rank, own in zip(self._ranks, vitals, strict=True):
                is_wanted = rank.pulse["phase"] in PATIENT_PHASES
                rank.working = is_wanted and await asyncio.to_thread(own.show_life, rank.threads)

    async def put_down(self, hang: Hang) -> None:
        """Kills all ranks, once the one that hangs has dumped its stacks."""
        rank = self._ranks[hang.rank - self._first_rank]
        if self._killed or self._cause or rank.child.code.done():
            return
        rank.mark_log()
        self._failed_at = min(self._failed_at, time.monotonic() - hang.seconds)
        self._cause = {"rank": hang.rank, "code": None, "kind": "hang"}
        self._cause |= {"summary": hang.cause, "signature": hang.place, "detail": ""}
        self.signal(signal.SIGUSR1)
        # A stopped process dumps its stacks only once it runs.
        self.signal(signal.SIGCONT)
        deadline = time.monotonic() + _STACK_DUMP_WAIT
        with contextlib.suppress(ValueError):  # It has died meanwhile, and its output is closed.
            while "most recent call first" not in rank.output() and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.005)
            self.kill()
            self._cause["detail"] = rank.output()[-_DETAIL_CHARACTERS:]


def _explain(rank: _Rank, code: int) -> Message:
    if error := rank.error:
        out_of_memory = (
            "memoryerror" in error["origin"].lower() or "allocate memory" in error["summary"]
        )
        kind = (
            "communicator" if error["echo"] else "out of memory" if out_of_memory else "exception"
        )
        detail, summary, signature = error["traceback"], error["summary"], error["origin"]
    elif code < 0:
        kind, output = "signal", rank.output()
        summary = signature = f"killed by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        crash = output.rfind("Fatal Python error")
        detail = output[crash:][:_DETAIL_CHARACTERS] if crash >= 0 else ""
    else:
        kind, detail = "exit", rank.output()
        summary = signature = f"exited with code {code}"
    return {"kind": kind, "summary": summary, "signature": signature, "detail": detail}

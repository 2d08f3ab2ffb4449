"""Processes on one host that live and die together: a replica's ranks, or a single helper."""

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from titan_elastic.controller.children import Child, read_tail
from titan_elastic.link import Message
from titan_elastic.protocol.hangs import PULSE_INTERVAL, Hang, HangDetector, Phase, Pulse

# How long an error that only echoes a sibling's waits for that sibling's own.
_ECHO_WAIT = 0.25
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

    def output(self) -> str:
        text = ""
        with contextlib.suppress(OSError), open(self.log or "", "rb") as log:
            text = read_tail(log, self.log_start)
        return text or read_tail(self.child.output)

    def mark_log(self) -> None:
        with contextlib.suppress(OSError):
            self.log_start = os.path.getsize(self.log or "")


class Crew:
    def __init__(
        self,
        children: list[Child],
        orders: list[Message],
        hang_timeout: float | None,
        emit: Callable[[Message], None],
    ) -> None:
        """`hang_timeout` is None for no watch, and zero for one that adapts."""
        self._ranks = [
            _Rank(c, order.get("log"), 0) for c, order in zip(children, orders, strict=True)
        ]
        self._emit = emit
        self._first_rank = orders[0].get("rank", 0)
        self._watched = hang_timeout is not None
        self._detector = HangDetector(list(range(len(children))), hang_timeout)
        self._cause: Message | None = None
        self._killed = False
        # The first sign of trouble. A hang began some time before it was found.
        self._failed_at = math.inf
        for rank, order in zip(self._ranks, orders, strict=True):
            rank.mark_log()
            rank.child.tell(order)

    async def run(self) -> None:
        watch = asyncio.create_task(self._watch())
        await asyncio.gather(*map(self._follow, range(len(self._ranks))))
        watch.cancel()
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
        self._detector.forget(index)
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
                    pulse = Pulse(Phase(message.pop("phase")), **message)
                    self._detector.pulse(index, pulse)
                case "done":
                    rank.done = True
                case "error":
                    rank.error = message
                    self._failed_at = min(self._failed_at, time.monotonic())
                case other:
                    self._emit({"type": other, "rank": self._first_rank + index, **message})

    async def _watch(self) -> None:
        while self._watched and not self._killed:
            before = time.monotonic()
            await asyncio.sleep(PULSE_INTERVAL)
            # Time in which this process did not run either is not held against the ranks.
            if hang := self._detector.tick(min(time.monotonic() - before, 2 * PULSE_INTERVAL)):
                await self._put_down(hang)

    async def _put_down(self, hang: Hang) -> None:
        rank = self._ranks[hang.rank]
        rank.mark_log()
        self._failed_at = min(self._failed_at, time.monotonic() - hang.seconds)
        self._cause = {"rank": self._first_rank + hang.rank, "code": None, "kind": "hang"}
        self._cause |= {"summary": hang.cause, "signature": "hang", "detail": ""}
        self.signal(signal.SIGUSR1)
        # A stopped process dumps its stacks only once it runs.
        self.signal(signal.SIGCONT)
        deadline = time.monotonic() + _STACK_DUMP_WAIT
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

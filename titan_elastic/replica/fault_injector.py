"""Carries out the faults that a drill has scheduled for this rank."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

import torch

from titan_elastic.ipc.trainer_messages import FaultInjected
from titan_elastic.job.faults import Fault
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.comm.reduce import Tensors


class FaultInjector:
    def __init__(
        self,
        agent: AgentLink,
        rank: int,
        abort: Callable[[], None],
        weights: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        self._agent = agent
        self._rank = rank
        self._abort = abort
        self._weights = weights
        # Whether every replica took part in the last step.
        self.all_present = False

    def strike(self, phase: str, step: int, gradients: Tensors | None = None) -> None:
        pending = self._agent.faults  # Another thread may add to it.
        for fault in [f for f in pending if f.phase == phase and f.step <= step]:
            if fault.rank != self._rank or not self._can_strike(fault, gradients):
                continue
            pending.remove(fault)
            # Told first, so that a replacement does not inherit it.
            self._agent.send(FaultInjected(fault.number, step))
            self._carry_out(fault, gradients or [])

    def _can_strike(self, fault: Fault, gradients: Tensors | None) -> bool:
        """A drill holds back what no system could survive: a flip that nobody can contradict,
        and a NaN in the second try of a slot."""
        if fault.kind == "bit_flip":
            return self.all_present
        return fault.kind != "nan" or gradients is not None

    def _carry_out(self, fault: Fault, gradients: Tensors) -> None:
        match fault.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                ctypes.string_at(0)
            case "exception":
                raise RuntimeError(f"injected fault {fault.number}")
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "gil_hang":
                while True:
                    ctypes.PyDLL(None).pause()  # Calls through PyDLL keep the GIL.
            case "hang":
                threading.Event().wait()
            case "slow":
                time.sleep(fault.seconds)
            case "abort":
                self._abort()
            case "nan":
                next(g for g in gradients if g is not None and g.numel()).fill_(torch.nan)
            case "bit_flip":
                weight = next(w for w in self._weights() if w.numel() and w.is_contiguous())
                # A different place for each fault: two equal flips would outvote the truth.
                bits = weight.view(-1).view(torch.uint8)
                bits[4 * fault.number % len(bits)] ^= 1 << fault.number % 7

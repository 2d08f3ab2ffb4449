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
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.tensors import OptionalTensors


class FaultInjector:
    """Breaks this rank on purpose, at the points of a step where the session calls it."""

    def __init__(
        self,
        context: RankContext,
        abort: Callable[[], None],
        weights: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        """`abort` closes the group between replicas. `weights` gives the tensors to corrupt."""
        self._context = context
        self._abort = abort
        self._weights = weights
        # Whether every replica took part in the last step.
        self.all_are_present = False

    def inject_due(self, phase: str, step: int, gradients: OptionalTensors | None = None) -> None:
        """Carries out this rank's faults that are scheduled for this phase, up to this step."""
        agent = self._context.agent
        for fault in [each for each in agent.faults if each.phase == phase and each.step <= step]:
            if fault.rank != self._context.rank or not self._is_survivable(fault, gradients):
                continue
            agent.faults.remove(fault)
            # The controller hears of it first, so that a replacement does not inherit the fault.
            agent.send(FaultInjected(fault.number, step))
            self._carry_out(fault, gradients or [])

    def _is_survivable(self, fault: Fault, gradients: OptionalTensors | None) -> bool:
        """Returns False for a fault that no system could survive now. It is then put off.

        Those are a bit flip while the others cannot outvote it, and a NaN in a unit's second try.
        """
        if fault.kind == "bit_flip":
            return self.all_are_present
        return fault.kind != "nan" or gradients is not None

    def _carry_out(self, fault: Fault, gradients: OptionalTensors) -> None:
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

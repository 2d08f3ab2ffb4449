"""Carries out the faults that a drill has scheduled for this rank."""

import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from titan_elastic.ipc.trainer_messages import FaultInjected
from titan_elastic.job.faults import FALSIFYING_KINDS, ScheduledFault
from titan_elastic.protocol.messages import SharedSettings
from titan_elastic.replica.algorithms.base import PassResult
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.tensors import OptionalTensors

# What a pass's loss and gradient are multiplied by.
_ERROR_FACTORS = {"wrong_result": 1.01, "spike": 1000.0, "bad_batch": math.nan}
# Without determinism, the error is raised by this many times what an audit lets pass.
_TIMES_TOLERANCE = 10


class FaultInjector:
    """Breaks this rank on purpose, at the points of a step where the session calls it."""

    def __init__(
        self,
        context: RankContext,
        settings: SharedSettings,
        cross_replica: CrossReplicaGroup,
        weights: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        """`weights` gives the tensors to corrupt."""
        self._context = context
        self._settings = settings
        # The numbers of the lasting faults that the controller has been told of.
        self._reported: set[int] = set()
        self._cross_replica = cross_replica
        self._weights = weights
        # Whether every replica took part in the last step.
        self.all_are_present = False

    def inject_due(self, phase: str, step: int, gradients: OptionalTensors | None = None) -> None:
        """Carries out this rank's faults that are scheduled for this phase, up to this step."""
        agent = self._context.agent
        for fault in [each for each in agent.faults if each.phase == phase and each.step <= step]:
            if fault.kind in FALSIFYING_KINDS:
                continue
            if fault.rank != self._context.rank or not self._is_survivable(fault, gradients):
                continue
            agent.faults.remove(fault)
            # The controller hears of it first, so that a replacement does not inherit the fault.
            agent.send(FaultInjected(fault.number, step))
            self._carry_out(fault, gradients or [])

    def falsify(self, step: int, units: Sequence[int], result: PassResult) -> PassResult:
        """Returns the result of a pass as this rank's due faults of `FALSIFYING_KINDS` make it."""
        agent, settings = self._context.agent, self._settings
        for fault in [each for each in agent.faults if each.kind in FALSIFYING_KINDS]:
            if fault.rank != self._context.rank or fault.step > step:
                continue
            if fault.kind == "bad_batch":
                unit = settings.first_unit(fault.replica % settings.group_size)
                if fault.step < step or unit not in units:
                    continue
            elif fault.kind == "spike":
                agent.faults.remove(fault)
            if fault.number not in self._reported:
                self._reported.add(fault.number)
                agent.send(FaultInjected(fault.number, step))
            # A different error for each fault: two equal ones would outvote the truth.
            factor = _ERROR_FACTORS[fault.kind] * (1 + fault.number / 1000)
            factor += _TIMES_TOLERANCE * settings.audit_tolerance
            for gradient in result.gradients:
                if gradient is not None and gradient.is_floating_point():
                    gradient.mul_(factor)
            each = [(factor * loss, tokens) for loss, tokens in result.totals.by_microbatch]
            loss_sum = factor * result.totals.loss_sum
            totals = replace(result.totals, loss_sum=loss_sum, by_microbatch=each)
            result = replace(result, totals=totals)
        return result

    def _is_survivable(self, fault: ScheduledFault, gradients: OptionalTensors | None) -> bool:
        """Returns False for a fault that no system could survive now. It is then put off.

        Those are a bit flip or a broken link while a replica is out, and a NaN in a second try.
        """
        if fault.kind in ("bit_flip", "broken_link"):
            return self.all_are_present
        return fault.kind != "nan" or gradients is not None

    def _carry_out(self, fault: ScheduledFault, gradients: OptionalTensors) -> None:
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
                self._cross_replica.close()
            case "broken_link":
                self._cross_replica.is_cut = True
            case "nan":
                next(g for g in gradients if g is not None and g.numel()).fill_(torch.nan)
            case "bit_flip":
                weight = next(w for w in self._weights() if w.numel() and w.is_contiguous())
                # A different place for each fault: two equal flips would outvote the truth.
                bits = weight.view(-1).view(torch.uint8)
                bits[5 * fault.number % len(bits)] ^= 1 << fault.number % 7

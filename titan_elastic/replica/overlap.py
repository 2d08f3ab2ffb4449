"""Adds the replicas' gradients up while the backward pass is still computing them.

A thread runs the usual exchange over the gradients in reverse order, and waits for each until the
last microbatch's backward pass has made it final. The step's cursors are one more tensor of the
sum, and its digest goes into the report. So the round that follows is all that a commit needs.

Over NCCL that thread never runs beside the backward pass. Each gradient's hook lets it go on, and
returns once it has queued all the kernels that it can. So every bucket is launched at the same
place among FSDP's collectives, as in HSDP, and only streams wait for it.

The sum overwrites the gradients. So a replica that dies during the pass can cost the others
their finished work, which is why gloo uses this only where the exchange takes long.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from titan_elastic.compat.dtensor import gradient_template, local
from titan_elastic.compat.gradient_access import watch_access
from titan_elastic.ipc.trainer_messages import Warned
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.deal import passes
from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.plans import Commit
from titan_elastic.replica.comm import reduce
from titan_elastic.replica.comm.cross_replica import CrossReplicaGroup, PeersLost
from titan_elastic.replica.comm.payloads import CursorTable
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.engine import Engine
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.surveys import Survey
from titan_elastic.replica.tensors import OptionalTensors, Pending, to_device

# With "auto", even the quickest of the last few exchanges must have taken this part of a slot's
# time, and this many seconds.
_EXCHANGES_TIMED = 3
_WORTHWHILE_PART = 0.15
_WORTHWHILE_SECONDS = 0.1
# After this many failures in a row, the exchange follows the backward pass for good.
_MAX_FAILURES = 3
# A cursor may be twice as large as the last step's largest, plus its share of the spare bytes.
# The sum has a float for each byte, so there is a limit. Larger cursors follow the round.
_SPARE_CURSOR_BYTES = 64 << 10
_MOST_CURSOR_BYTES = 1 << 20
# These stand for the end of the pass and for the table of cursors, in place of a tensor's index.
_END, _CURSORS = -1, -2


class EarlyOutcome(NamedTuple):
    """What an early sum has left on all ranks."""

    # After a failure, whether the last pass's gradient is still all its own.
    is_gradient_intact: bool
    digest: int
    # They are None unless the step needs no further exchange.
    cursors: dict[int, bytes] | None


class Overlap:
    """Decides whether this replica wants early sums, and starts them."""

    def __init__(
        self,
        context: RankContext,
        options: ReplicaOptions,
        engine: Engine,
        cross_replica: CrossReplicaGroup,
    ) -> None:
        self._context, self._engine, self._cross_replica = context, engine, cross_replica
        self._settings = options.settings
        self._mode: Literal["auto", "on", "off"] = options.overlap
        self._exchange_seconds: deque[float] = deque(maxlen=_EXCHANGES_TIMED)
        self._latencies: deque[float] = deque(maxlen=_EXCHANGES_TIMED)
        self._failures = 0

    def is_preferred(self, slot_seconds: float) -> bool:
        if self._mode != "auto":
            return self._mode == "on"
        if self._cross_replica.is_nccl:
            return True
        if len(self._exchange_seconds) < _EXCHANGES_TIMED:
            return False
        # An overlapped sum has many buckets, and each pays the latency. If latency is what makes
        # the exchange slow, as with a small model on many replicas, that makes it slower still.
        added_seconds = reduce.FEWEST_OVERLAPPED_BUCKETS * min(self._latencies)
        least = max(_WORTHWHILE_SECONDS, _WORTHWHILE_PART * slot_seconds, added_seconds)
        return min(self._exchange_seconds) > least

    def patience(self, slot_seconds: float) -> float:
        """Returns this replica's `Report.overlap_patience`."""
        return self._cross_replica.timeout / 2 if self.is_preferred(slot_seconds) else 0.0

    def add_exchange(self, seconds: float, latency: float) -> None:
        """Takes the time of an exchange that was not overlapped, and that of a small collective."""
        self._exchange_seconds.append(seconds)
        self._latencies.append(latency)

    def begin(
        self, plan: Commit, earlier: reduce.TensorsByUnits, cursor_after: Callable[[int], bytes]
    ) -> "EarlySum":
        """Starts the sum of the step after `plan`, before this replica's last pass.

        The group must be that of the plan, and the `earlier` passes' tensors in host memory.
        """
        settings, cross_replica = self._settings, self._cross_replica
        groups = {replica: passes(settings, units) for replica, units in plan.units.items()}
        *earlier_units, last_units = groups[self._context.replica]
        largest = max(each.cursor_bytes for each in plan.in_unit_order)
        size = 2 * largest + _SPARE_CURSOR_BYTES // settings.group_size
        size = min(size, _MOST_CURSOR_BYTES // settings.group_size)
        room = [(replica, units, size) for replica, units in plan.units.items()]

        def add_up(
            templates: Sequence[torch.Tensor],
            earlier: reduce.TensorsByUnits,
            last: reduce.LateTensors,
        ) -> reduce.Sum:
            lacking: OptionalTensors = [None] * len(templates)  # For a pass that has failed.
            own = dict.fromkeys(earlier_units if settings.fixed_order else (), lacking)
            total = reduce.Sum(cross_replica, templates, {**own, **earlier, last_units: last})
            if settings.fixed_order:
                return reduce.sum_in_unit_order(total, groups, settings.units_per_slot)
            return reduce.sum_in_any_order(total, any(each[1:] for each in groups.values()))

        table = CursorTable(cross_replica, settings, room)
        return EarlySum(
            self._context, self._engine, cross_replica, add_up, earlier, table, cursor_after
        )

    def add_outcome(self, has_worked: bool) -> None:
        """Takes whether an early sum has worked on all ranks."""
        self._failures = 0 if has_worked else self._failures + 1
        if self._failures == _MAX_FAILURES:
            self._mode = "off"
            text = "the exchange no longer overlaps the backward pass, because that kept failing"
            self._context.send_from_rank_0(Warned(text))


class EarlySum:
    """One step's sum. Call `watch_gradients`, and then `finish` and `survey`, or else `abandon`."""

    def __init__(
        self,
        context: RankContext,
        engine: Engine,
        cross_replica: CrossReplicaGroup,
        add_up: Callable[..., reduce.Sum],
        earlier: reduce.TensorsByUnits,
        table: CursorTable,
        cursor_after: Callable[[int], bytes],
    ) -> None:
        self._heartbeat = context.heartbeat
        self._engine, self._cross_replica = engine, cross_replica
        self._earlier, self._table = earlier, table
        # For each tensor in the order of the sum, its index among the gradients and the counters.
        every = [*engine.parameters, *engine.frozen_parameters, *engine.counters]
        counters = range(len(every) - len(engine.counters), len(every))
        self._indices = [*reversed(range(len(engine.parameters))), *counters]
        self._order, self._count = [*self._indices, _CURSORS], len(every)
        # By that index, the tensors that are final, and on a GPU the events after which they are.
        self._final: dict[int, torch.Tensor | None] = {}
        self._events: dict[int, Any] = {}
        # Each gradient that a hook has seen, with its count of changes at that time.
        self._versions: list[tuple[torch.Tensor, int]] = []
        # The index that the thread has last had to wait for, or `_END` once it has ended.
        self._awaited: int | None = None
        self._changed = threading.Condition()
        # These remove the hooks and the watches.
        self._undoings: list[Callable[[], None]] = []
        # Why the sum is of no use, once that is known.
        self._failure = ""
        self._own = reduce.LateTensors(self._wait_for)
        self._sums: Future[reduce.Unconfirmed] = Future()
        # It is set if the sum has worked on this rank.
        self._result: reduce.Unconfirmed | None = None
        cursors = to_device(table.fill(cursor_after).float(), cross_replica.device)
        self._set_final(_CURSORS, cursors)
        templates = [*(gradient_template(every[index]) for index in self._indices), cursors]
        in_order = {
            units: [*(own[index] for index in self._indices), None]
            for units, own in earlier.items()
        }
        run = partial(self._run, partial(add_up, templates, in_order, self._own))
        self._thread = threading.Thread(target=run, name="early sum", daemon=True)
        self._thread.start()

    def watch_gradients(self) -> None:
        """Call before the last microbatch. FSDP runs these hooks after each reduce-scatter."""
        self._undoings = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)).remove
            for index, parameter in enumerate(self._engine.parameters)
            if parameter.requires_grad
        ]

    def finish(self, tensors: OptionalTensors) -> None:
        """Replaces the pass's tensors with the sums, or raises PeersLost."""
        for index, tensor in enumerate(tensors):
            if index not in self._final:
                self._set_final(index, tensor)
            elif (seen := self._final[index]) is not None and not _is_same(seen, tensor):
                self._fail("a gradient was replaced after the backward pass")
        if any(gradient._version != version for gradient, version in self._versions):
            self._fail("a gradient was changed after its hook had run")
        self._set_final(_END, None)
        self._join()
        try:
            result = self._sums.result()
        finally:
            del self._sums  # Its exception refers to the frames, and so to the gradients.
        if self._failure:
            raise PeersLost(self._failure)
        for index, total in zip(self._indices, result.sums[:-1], strict=True):
            tensors[index] = total
        self._result = result

    def survey(self, tensors: OptionalTensors) -> Survey:
        """Returns the survey that gives an `EarlyOutcome`. It drops the sums that nobody had."""
        result, self._result = self._result, None
        is_intact, cursors = not self._own.is_overwritten, dict[int, bytes]()
        table = Pending(result.sums[-1:] if result else [], self._table.read)

        def figures() -> Sequence[float]:
            if not result:
                return is_intact, 0, False
            for index, is_there in zip(self._indices, result.is_there.value()[:-1], strict=True):
                tensors[index] = tensors[index] if is_there else None
            with contextlib.suppress(PeersLost):  # One was too large, or the sum is garbage.
                cursors.update(table.value())
            return is_intact, result.digest.value(), bool(cursors) and self._is_all_of(tensors)

        def conclude(*by_rank: Sequence[float]) -> EarlyOutcome:
            are_intact, digests, are_complete = by_rank
            digest = digest_number([int(each) for each in digests])
            return EarlyOutcome(all(are_intact), digest, cursors if all(are_complete) else None)

        return Survey(figures, conclude, [table, result.is_there, result.digest] if result else [])

    def drop_earlier(self) -> None:
        """Frees what the sum has taken in of the earlier passes. Call it if the sum is to count."""
        for own in self._earlier.values():
            for index in self._indices:
                own[index] = None

    def abandon(self) -> None:
        """Stops the sum after an exception in the pass."""
        self._fail("the pass has raised an exception")
        self._join()

    def _is_all_of(self, tensors: OptionalTensors) -> bool:
        """Returns False if `Synchronous` has a second sum, for generators or unfrozen weights."""
        unfrozen = tensors[self._count - 1] if self._engine.frozen_parameters else None
        return len(tensors) == self._count and (unfrozen is None or not unfrozen.any())

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if index in self._final:
            return self._fail("a gradient was added to twice in one backward pass")
        assert parameter.grad is not None
        if (gradient := local(parameter.grad)).is_contiguous():
            self._versions.append((parameter.grad, parameter.grad._version))
            too_late = partial(self._fail, "the model uses a gradient late in the backward pass")
            self._undoings.append(watch_access(parameter, too_late))
            self._set_final(index, gradient.data)  # The sum's own writes are then not counted.
            if self._cross_replica.is_nccl:
                with self._changed:  # Each launch of that thread has a timeout.
                    self._changed.wait_for(self._has_nothing_to_launch)

    def _has_nothing_to_launch(self) -> bool:
        return self._awaited is not None and self._awaited not in self._final

    def _set_final(self, index: int, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.is_cuda:
            self._events[index] = torch.cuda.current_stream().record_event()
        with self._changed:
            self._final[index] = tensor
            self._changed.notify_all()

    def _wait_for(self, place: int) -> torch.Tensor | None:
        """Returns the tensor at that place in the sum's order, once it is final."""
        index = self._order[place] if place < len(self._order) else _END
        with self._changed:
            if index not in self._final:
                self._set_awaited(index)
            self._changed.wait_for(lambda: self._failure or index in self._final)
        if self._failure:
            raise PeersLost(self._failure)
        if event := self._events.pop(index, None):
            torch.cuda.current_stream().wait_event(event)
        return self._final[index]

    def _set_awaited(self, index: int) -> None:
        with self._changed:
            self._awaited = index
            self._changed.notify_all()

    def _fail(self, reason: str) -> None:
        with self._changed:
            self._failure = reason
            self._changed.notify_all()
        self._cross_replica.interrupt(reason)

    def _run(self, add_up: Callable[[], reduce.Sum]) -> None:
        try:
            with self._cross_replica.used_beside_the_trainer():
                self._wait_for(0)  # An earlier pass's part must not be launched before a hook.
                sums = add_up().unconfirmed()
            self._sums.set_result(sums)
        except Exception as error:
            self._sums.set_exception(error)
        finally:
            self._set_awaited(_END)

    def _join(self) -> None:
        while self._undoings:
            self._undoings.pop()()
        with self._heartbeat(Phase.WAITING):  # Each wait of that thread for a peer has a timeout.
            self._thread.join()
        self._cross_replica.take_back()
        self._final.clear()
        self._versions.clear()
        # That function refers back to this object, and TorchTitan turns the garbage collector off.
        del self._own.wait_for


def _is_same(seen: torch.Tensor, tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.data_ptr() == seen.data_ptr()

"""The process group that joins this rank to the same rank of the other replicas."""

import contextlib
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupGloo

from titan_elastic.compat.nccl import MAX_TIMEOUT, NcclGroup
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.history import digest, digest_number
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.comm.signing import sign, verify
from titan_elastic.replica.heartbeat import HeartbeatSender

# NCCL's init loads kernels and probes the network, so it gets this many transfer timeouts.
_NCCL_INIT_TIMEOUTS = 6
_CLOCK_INTERVAL = 0.25
# In the words of torch's allocators, and of NCCL and RCCL.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|Failed to (CUDA|HIP) [\w ]*alloc")


class PeersLost(Exception):
    """The group is gone. Its buffers may still be written to, so they must not be used again."""


def _for_the_trainer(error: Exception) -> Exception:
    """Returns what the trainer should raise. It is a new error, since a traceback holds tensors."""
    text = str(error) or repr(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        return torch.OutOfMemoryError(f"out of memory in a transfer between replicas\n{text}")
    return PeersLost(text)


class _Group:
    """Makes every call on a thread of its own, so that the trainer can walk away from one.

    Nothing wakes a gloo wait or NCCL's init early, and a dead host sends no reset.
    """

    def __init__(self, plan: Plan, is_nccl: bool, device: torch.device, timeout: float) -> None:
        self.name = plan.group
        self.tokens = [member.token for member in plan.members]
        self.results: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self.calls: queue.SimpleQueue[Callable[[Any], Any] | None] = queue.SimpleQueue()
        # For each transfer that has not ended, its call and its work. Those hold the buffers,
        # which the allocator must not hand out again while a kernel may still write to them.
        self.in_flight: deque[list[object]] = deque()
        kind = NcclGroup if is_nccl else ProcessGroupGloo
        # The backend's own timeout only cleans up after a call that was walked away from.
        self._backend = kind(timeout=timedelta(seconds=timeout + 1))
        self._device = device
        self.closed = threading.Event()
        # When a call last began or got further, and how long it may then take.
        self.progressed, self.timeout = time.monotonic(), timeout
        self._aborter = None
        if is_nccl:
            self._aborter = threading.Thread(target=self._abort_at_close, name="abort", daemon=True)
            self._aborter.start()
        self.thread = threading.Thread(target=self._serve, name="peers", daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Returns at once. Any thread may call it."""
        self.closed.set()
        self.calls.put(None)

    def holding(self, begin: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns `begin`, changed so that its transfer is `in_flight` until that is popped."""
        held: list[object] = [begin]
        self.progressed = time.monotonic()
        self.in_flight.append(held)

        def begin_and_hold(backend: Any) -> Any:
            held.append(work := begin(backend))
            return work

        return begin_and_hold

    def _use_own_device(self) -> None:
        """A new thread starts on GPU 0, and would take memory there for a context."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _abort_at_close(self) -> None:
        """Frees the device from a kernel that waits, and the serving thread from that kernel."""
        while not self.closed.wait(_CLOCK_INTERVAL):
            # The trainer keeps the time too, but it may be waiting for the device.
            if self.in_flight and time.monotonic() > self.progressed + self.timeout + 1:
                self.close()
        self._use_own_device()
        self._abort()

    def _abort(self) -> None:
        with contextlib.suppress(RuntimeError):  # The failure that closed the group, once more.
            self._backend.abort(errored=False)

    def _serve(self) -> None:
        self._use_own_device()
        for call in iter(self.calls.get, None):
            try:
                self.results.put((call(self._backend), None))
            except Exception as error:
                self.results.put((None, _for_the_trainer(error)))
            del call  # It holds tensors.
        if self._aborter:
            self._aborter.join()
        # Closing our sockets fails the peers that were waiting on us rather than on the dead one.
        # Under NCCL this also ends a communicator that the last call made after the first abort.
        self._abort()
        self.in_flight.clear()
        del self._backend  # Its destructor may block, so the trainer's thread must not run it.


class CrossReplicaGroup:
    def __init__(
        self,
        backend: str,
        device: torch.device,
        timeout: float,
        activity: HeartbeatSender,
        secret: str = "",
    ) -> None:
        # Where tensors must be in order to travel.
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._own_device = device
        self.replicas: list[int] = []
        self.index = 0
        self._is_nccl = backend == "nccl"
        self._secret = secret
        self._group_name: str | None = None
        self._plan_name = ""
        self.timeout = timeout
        self._activity = activity
        self._group: _Group | None = None
        self.lost: set[str] = set()
        self.background_ended = 0.0
        self._timed_out_with: list[str] | None = None

    @property
    def can_overlap(self) -> bool:
        """Whether a transfer may run beside the trainer's own collectives.

        Two NCCL or RCCL communicators can deadlock if ranks launch on them in different orders.
        """
        return not self._is_nccl

    def connect(self, plan: Plan, replica: int, rank: int, store: str) -> None:
        """Joins the plan's group, unless this rank is in it already. Call it for every plan."""
        self._plan_name = digest(plan.group, [member.round for member in plan.members])
        if self._group and self._group.name == plan.group:
            return
        self.close()
        self._group_name = plan.group
        self.replicas = [member.replica for member in plan.members]
        self.index = index = self.replicas.index(replica)
        if (size := len(self.replicas)) == 1:
            return
        # A timeout after which nobody is missing was too short for this network.
        if self._timed_out_with == [member.token for member in plan.members]:
            self.timeout = max(self.timeout, min(2 * self.timeout, MAX_TIMEOUT))
        self._timed_out_with = None
        timeout = self.timeout * (_NCCL_INIT_TIMEOUTS if self._is_nccl else 1)
        self._group = _Group(plan, self._is_nccl, self._own_device, timeout)
        prefix = f"{store}/{plan.group}/{rank}"
        self._call(lambda backend: backend.configure(prefix, str(replica), index, size), timeout)
        if self._is_nccl:  # The first collective makes the communicator.
            first = [torch.empty(1, device=self.device)]
            self.run(lambda group: group.allreduce(first, dist.AllreduceOptions()), timeout)

    def start(self, begin: Callable[[Any], Any]) -> Any:
        """Starts a transfer and returns its work. Pass works to `wait` in the order of starting."""
        return self._call(self._living_group().holding(begin), self.timeout)

    def wait(self, work: Any) -> None:
        group = self._living_group()
        self._call(lambda backend: finish(backend, work), self.timeout)
        group.in_flight.popleft()

    def run(self, begin: Callable[[Any], Any], timeout: float | None = None) -> None:
        """Starts a transfer and waits for it."""
        group = self._living_group()
        held = group.holding(begin)
        self._call(lambda backend: finish(backend, held(backend)), timeout or self.timeout)
        group.in_flight.popleft()

    def in_background(self, steps: Callable[[Any], Iterator[None]]) -> Callable[[], None]:
        """Returns the way to wait for it, which must come before any other call.

        Each yield renews the timeout, and is where it stops if the group has been closed. Where
        transfers cannot overlap, it is complete on return.
        """
        group = self._living_group()
        stream = None
        if self._own_device.type == "cuda":  # Or the transfer would queue up with the compute.
            stream = torch.cuda.Stream(self._own_device)
            stream.wait_stream(torch.cuda.current_stream())

        def run(backend: Any) -> None:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                for _ in steps(backend):
                    if group.closed.is_set():
                        raise PeersLost("the transfer was given up")
                    group.progressed = time.monotonic()
            self.background_ended = time.monotonic()

        def wait() -> None:
            self._result(group, self.timeout)
            group.in_flight.popleft()

        group.calls.put(group.holding(run))
        if self.can_overlap:
            return wait
        wait()
        return lambda: None

    def _living_group(self) -> _Group:
        if self._group is None or self.lost.intersection(self._group.tokens):
            raise PeersLost("a peer is gone")
        if self._group.closed.is_set():
            raise PeersLost(f"no answer from the peers in {self._group.timeout:g} s")
        return self._group

    def _call(self, function: Callable[[Any], Any], timeout: float) -> Any:
        group = self._living_group()
        group.calls.put(function)
        return self._result(group, timeout)

    def _result(self, group: _Group, timeout: float) -> Any:
        group.progressed, group.timeout = time.monotonic(), timeout
        with self._activity(Phase.WAITING):
            while (left := group.progressed + timeout - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    result, error = group.results.get(timeout=left)
                    if error:
                        # A copy, or this frame and the error would keep each other alive.
                        raise type(error)(*error.args)
                    return result
        self._timed_out_with = group.tokens
        raise PeersLost(f"no answer from the peers in {timeout:g} s")

    def proof(self, *facts: object) -> int:
        """Returns a 48-bit number that only peers with the same plan and facts arrive at."""
        return digest_number(self._plan_name, facts)

    def sign(self, purpose: object, payload: bytes) -> bytes:
        return sign(self._secret, (self._group_name, purpose), payload)

    def verify(self, purpose: object, sealed: bytes) -> bytes:
        """Nothing from a peer is unpickled before it has passed here."""
        if (payload := verify(self._secret, (self._group_name, purpose), sealed)) is None:
            raise PeersLost("a peer sent something that is not sealed with this run's secret")
        return payload

    def lose(self, token: str) -> None:
        """Wakes a wait on a replica that is known to be dead. Any thread may call it."""
        self.lost.add(token)
        group = self._group
        if group and token in group.tokens:
            group.results.put((None, PeersLost("a peer is gone")))
            if self._is_nccl:  # The trainer may be waiting for the device, behind a stuck kernel.
                group.close()

    def close(self, linger: float = 0) -> None:
        group, self._group = self._group, None
        if group:
            group.close()
            group.thread.join(linger)


def finish(backend: Any, work: Any) -> None:
    """Waits for a transfer on the group's own thread."""
    # Before the wait too: an abort misses a communicator that was still being made.
    if not backend.errored():
        work.wait()
    if error := backend.errored():
        raise PeersLost(str(error))

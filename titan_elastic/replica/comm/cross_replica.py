"""The process group that joins this rank to the same rank of other replicas, and its calls.

Nothing wakes a gloo wait or NCCL's init early, and a dead host does not close its connections. The
trainer's own thread therefore makes no such call. It waits for a `GroupThread`, with a timeout.
"""

import contextlib
import queue
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupGloo

from titan_elastic.compat import socket_keys
from titan_elastic.compat.nccl import MAX_TIMEOUT, NcclGroup
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.digest import digest, digest_number
from titan_elastic.protocol.plans import Quorum
from titan_elastic.replica.heartbeat import HeartbeatSender

_CLOCK_INTERVAL = 0.25
# The words of torch's allocators, and of NCCL and RCCL.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|Failed to (CUDA|HIP) [\w ]*alloc")
# NCCL's init loads kernels and probes the network, so it gets this many transfer timeouts.
_NCCL_INIT_TIMEOUTS = 6
_SHORTEST_PROBE = 3.0
# A link may lose only large packets, so a probe sends this many floats.
_PROBE_LENGTH = 1 << 16
# Starts one collective on the backend that it is given, and returns the work.
Collective = Callable[[Any], Any]


class PeersLost(Exception):
    """A transfer has failed. Its buffers may still be written to, so they must not be reused."""


def _for_the_trainer(error: Exception) -> Exception:
    """Returns what the trainer should raise. It is a new error, since a traceback holds tensors."""
    text = str(error) or repr(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        return torch.OutOfMemoryError(f"out of memory in a transfer between replicas\n{text}")
    return PeersLost(text)


class GroupThread:
    """One gloo, NCCL or RCCL group, and the thread that makes all calls to it."""

    def __init__(
        self,
        quorum: Quorum,
        is_nccl: bool,
        device: torch.device,
        timeout: float,
        note_progress: Callable[[], None],
    ) -> None:
        self.name = quorum.group_name
        self.incarnation_ids = quorum.incarnation_ids
        # The thread takes functions of the backend from `calls`, until None. For each it puts a
        # value or an error into `results`.
        self.results: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self.calls: queue.SimpleQueue[Callable[[Any], Any] | None] = queue.SimpleQueue()
        # For each transfer that has not ended, its call and its work. Those hold the buffers,
        # which the allocator must not hand out again while a kernel may still write to them.
        self.in_flight: deque[list[Any]] = deque()
        socket_keys.expect_store("peers", quorum.members[0].store_address)
        kind = NcclGroup if is_nccl else ProcessGroupGloo
        # The backend's own timeout only cleans up after a call that was abandoned.
        self._backend = kind(timeout=timedelta(seconds=timeout + 1))
        self._device, self._note_progress = device, note_progress
        self.closed = threading.Event()
        # Whether it was closed because a kernel took too long.
        self.is_overdue = False
        # When a call last began or got further, and how long it may then take.
        self.progressed, self.timeout = time.monotonic(), timeout
        # How many transfers have begun, and under NCCL how many have ended on the device.
        self._begun = self._ended = 0
        self._launched: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._aborter = None
        if is_nccl:
            threading.Thread(target=self._watch_kernels, name="kernels", daemon=True).start()
            self._aborter = threading.Thread(target=self._abort_at_close, name="abort", daemon=True)
            self._aborter.start()
        self.thread = threading.Thread(target=self._serve, name="peers", daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Has the thread close the group. It returns at once, and any thread may call it."""
        self.closed.set()
        self.calls.put(None)

    def track(self, begin: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns `begin`, changed so that its transfer is `in_flight` until that is popped."""
        held: list[Any] = [begin]
        self.progressed = time.monotonic()
        self.in_flight.append(held)
        self._begun += 1

        def begin_and_hold(backend: Any) -> Any:
            held.append(work := begin(backend))
            if self._aborter:
                self._launched.put([work.ended] if work else [])
            return work

        return begin_and_hold

    def _use_own_device(self) -> None:
        """Selects this rank's GPU. A new thread would otherwise make a context on GPU 0."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _watch_kernels(self) -> None:
        """Counts the transfers that end. A query could hang, with the GIL, during a device wait."""
        self._use_own_device()
        with contextlib.suppress(RuntimeError):  # The device has failed.
            for events in iter(self._launched.get, None):
                for event in events:
                    event.synchronize()
                self.progressed = time.monotonic()
                self._ended += 1

    def _abort_at_close(self) -> None:
        """Aborts NCCL's kernels once the group is closed or overdue, which frees the device."""
        while not self.closed.wait(_CLOCK_INTERVAL):
            if self._ended == self._begun:
                continue
            # The trainer may be waiting for the device behind such a kernel, which is no hang.
            self._note_progress()
            if time.monotonic() > self.progressed + self.timeout + 1:
                self.is_overdue = True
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
        self._launched.put(None)
        del self._backend  # Its destructor may block, so the trainer's thread must not run it.


def wait_for_work(backend: Any, work: Any) -> None:
    """Waits for a transfer on the group's own thread."""
    # Before the wait too: an abort misses a communicator that was still being made.
    if not backend.errored():
        work.wait()
    if error := backend.errored():
        raise PeersLost(str(error))


class CrossReplicaGroup:
    """Carries transfers between replicas, in a process group that is made anew for each term.

    A method that waits raises PeersLost if a peer fails or is silent for the timeout. The caller
    must then `close` the group.
    """

    def __init__(
        self,
        backend: str,
        device: torch.device,
        timeout: float,
        heartbeat: HeartbeatSender,
        secret: str = "",
        rehearse: "Callable[[CrossReplicaGroup], Iterable[Collective]]" = lambda group: (),
    ) -> None:
        """`rehearse` gives collectives like a step's, which each new NCCL group runs first."""
        # The device that tensors must be on in order to be sent.
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._own_device = device
        # The group's replicas in the order of their ranks in it, this replica, and its rank there.
        self.replicas: list[int] = []
        self.replica = 0
        self.index = 0
        self.is_nccl = backend == "nccl"
        self._secret, self._rehearse = secret, rehearse
        self._group_name: str | None = None
        self._round_digest = ""
        self.timeout = timeout
        self._probe_timeout = max(timeout / 2, _SHORTEST_PROBE)
        # A drill sets this. No call then reaches the backend, as if all packets vanished.
        self.is_cut = False
        self._heartbeat = heartbeat
        self._group: GroupThread | None = None
        # The incarnations that the controller has given up.
        self.lost_peers: set[str] = set()
        # When the last transfer in the background ended.
        self.background_ended = 0.0
        # How many transfers `wait` and `run` have seen to their end, in any group.
        self.transfers_ended = 0
        self._timed_out_with: tuple[str, ...] | None = None
        # While another thread uses the group, its waits are not the trainer's.
        self._is_beside_the_trainer = False

    @property
    def can_run_in_background(self) -> bool:
        """Returns whether a transfer may run beside the trainer's collectives, in no fixed order.

        Two NCCL or RCCL communicators can deadlock if ranks launch on them in different orders.
        """
        return not self.is_nccl

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream | None:
        """Keeps transfers from queueing up behind the compute.

        There is only one, because the allocator reuses memory only on the stream that freed it.
        """
        return torch.cuda.Stream(self._own_device) if self._own_device.type == "cuda" else None

    def connect(self, quorum: Quorum, replica: int, rank: int) -> None:
        """Joins the quorum's group, unless this rank is in it already. Call it for every plan."""
        round_numbers = [member.round_number for member in quorum.members]
        self._round_digest = digest(quorum.group_name, round_numbers)
        if self._group and self._group.name == quorum.group_name:
            return
        self.close()
        self._group_name = quorum.group_name
        self.replicas = [member.replica for member in quorum.members]
        self.replica = replica
        self.index = index = self.replicas.index(replica)
        if (size := len(self.replicas)) == 1:
            return
        # A timeout after which nobody is missing was too short for this network.
        if self._timed_out_with == quorum.incarnation_ids:
            self.timeout = max(self.timeout, min(2 * self.timeout, MAX_TIMEOUT))
        self._timed_out_with = None
        timeout = self.timeout * (_NCCL_INIT_TIMEOUTS if self.is_nccl else 1)
        self._group = GroupThread(
            quorum, self.is_nccl, self._own_device, timeout, self._heartbeat.note_progress
        )
        prefix = f"{quorum.members[0].store_address}/{quorum.group_name}/{rank}"
        self._call(lambda backend: backend.configure(prefix, str(replica), index, size), timeout)
        if self.is_nccl:  # The first collective makes the communicator.
            self.run(all_reduce(torch.empty(1, device=self.device)), timeout)
            # NCCL connects and allocates for each kind and size of collective when it first runs.
            for collective in self._rehearse(self):
                self.run(collective, timeout)

    def has_timed_out(self, quorum: Quorum) -> bool:
        """Returns whether the last transfer among these members has got no answer in time."""
        return self._timed_out_with == quorum.incarnation_ids

    def probe(self, pair: Quorum, replica: int, rank: int) -> bool:
        """Returns whether a small transfer works in a group of only these two.

        That group stays open until the next, since the peer may still be receiving.
        """
        usual = self.timeout, self._timed_out_with
        self.timeout, self._timed_out_with = self._probe_timeout, None
        try:
            self.connect(pair, replica, rank)
            self.run(all_reduce(torch.zeros(_PROBE_LENGTH, device=self.device)))
        except PeersLost:
            self.close()
            return False
        finally:
            self.timeout, self._timed_out_with = usual
        return True

    def start(self, begin: Callable[[Any], Any]) -> Any:
        """Starts a transfer and returns its work. Pass works to `wait` in the order of starting."""
        return self._call(self._open_group().track(self._on_callers_stream(begin)), self.timeout)

    def wait(self, work: Any) -> None:
        """Waits for the oldest transfer that `start` has begun."""
        group = self._open_group()
        self._call(lambda backend: wait_for_work(backend, work), self.timeout)
        group.in_flight.popleft()
        self.transfers_ended += 1

    def follow(self, work: Any) -> None:
        """Has the caller's next operations come after a transfer. `wait_for_all` must end this.

        Beside the trainer and over NCCL, only the stream waits. Otherwise it is `wait`.
        """
        if self.is_nccl and self._is_beside_the_trainer:
            torch.cuda.current_stream().wait_event(work.ended)
        else:
            self.wait(work)

    def wait_for_all(self) -> None:
        """Waits for the transfers that only the stream has followed. They end in order."""
        if self._group and self._group.in_flight:
            group = self._open_group()
            _, last = group.in_flight[-1]
            self.wait(last)
            group.in_flight.clear()

    def run(self, begin: Callable[[Any], Any], timeout: float | None = None) -> None:
        """Starts a transfer and waits for it."""
        group = self._open_group()
        held = group.track(self._on_callers_stream(begin))
        self._call(lambda backend: wait_for_work(backend, held(backend)), timeout or self.timeout)
        group.in_flight.popleft()
        self.transfers_ended += 1

    def run_unless_alone(self, collective: Collective) -> None:
        """Like `run`, but for a lone replica the tensors stay as they are."""
        if len(self.replicas) > 1:
            self.run(collective)

    def in_background(self, steps: Callable[[Any], Iterator[None]]) -> Callable[[], None]:
        """Starts a transfer of many steps, and returns a function that waits for it.

        That function must be called before any other method. Each yield of `steps` renews the
        timeout, and is where the transfer stops if the group has been closed. Unless it
        `can_run_in_background`, the transfer is complete on return.
        """
        group = self._open_group()
        if stream := self._side_stream:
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

        tracked = group.track(run)
        if not self.is_cut:
            group.calls.put(tracked)
        if self.can_run_in_background:
            return wait
        wait()
        return lambda: None

    @contextlib.contextmanager
    def used_beside_the_trainer(self) -> Iterator[None]:
        """Lends the group to the calling thread, while the trainer computes and leaves it alone.

        The trainer must call `take_back` once this has ended.
        """
        self._is_beside_the_trainer = True
        try:
            if stream := self._side_stream:
                torch.cuda.set_device(self._own_device)
                stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                yield
        except Exception:
            if self.is_nccl and self._group:  # The stream may be behind a kernel that is stuck.
                self._group.close()
            raise
        finally:
            self._is_beside_the_trainer = False

    def take_back(self) -> None:
        """Has the trainer's next kernels come after those that were queued beside it."""
        if self._side_stream:
            torch.cuda.current_stream().wait_stream(self._side_stream)

    def interrupt(self, reason: str) -> None:
        """Has the wait under way, or else the next one, raise PeersLost. Any thread may call it."""
        if group := self._group:
            group.results.put((None, PeersLost(reason)))

    def _on_callers_stream(self, begin: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """NCCL orders a transfer after the work on the stream that is current when it starts."""
        if not (self._is_beside_the_trainer and self._side_stream):
            return begin

        def begin_on_stream(backend: Any) -> Any:
            with torch.cuda.stream(self._side_stream):
                return begin(backend)

        return begin_on_stream

    def _open_group(self) -> GroupThread:
        if self._group is None or self.lost_peers.intersection(self._group.incarnation_ids):
            raise PeersLost("a peer is gone")
        if self._group.closed.is_set():
            if self._group.is_overdue:
                self._timed_out_with = self._group.incarnation_ids
            raise PeersLost(f"no answer from the peers in {self._group.timeout:g} s")
        return self._group

    def _call(self, function: Callable[[Any], Any], timeout: float) -> Any:
        group = self._open_group()
        if not self.is_cut:
            group.calls.put(function)
        return self._result(group, timeout)

    def _result(self, group: GroupThread, timeout: float) -> Any:
        group.progressed, group.timeout = time.monotonic(), timeout
        waiting = self._heartbeat(Phase.WAITING)
        with contextlib.nullcontext() if self._is_beside_the_trainer else waiting:
            while (left := group.progressed + timeout - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    result, error = group.results.get(timeout=left)
                    if error:
                        # A copy, or this frame and the error would keep each other alive.
                        raise type(error)(*error.args)
                    return result
        self._timed_out_with = group.incarnation_ids
        raise PeersLost(f"no answer from the peers in {timeout:g} s")

    def proof(self, *facts: object) -> int:
        """Returns a 48-bit number that only peers with the same round and facts arrive at."""
        return digest_number(self._round_digest, facts)

    def sign(self, purpose: object, payload: bytes) -> bytes:
        """Signs a payload for this purpose, in this group only."""
        return sign(self._secret, (self._group_name, purpose), payload)

    def verify(self, purpose: object, signed: bytes) -> bytes:
        """Returns the payload that a peer has signed. Nothing may be unpickled without this."""
        if (payload := verify(self._secret, (self._group_name, purpose), signed)) is None:
            raise PeersLost("a peer sent something that is not signed with this run's secret")
        return payload

    def lose_peer(self, incarnation_id: str) -> None:
        """Ends any wait for an incarnation that is known to be dead. Any thread may call it."""
        self.lost_peers.add(incarnation_id)
        group = self._group
        if group and incarnation_id in group.incarnation_ids:
            self._break_off(group, "a peer is gone")

    def break_off(self, reason: str) -> None:
        """Ends any wait in the present group, whose peers may be gone. Any thread may call it."""
        if group := self._group:
            self._break_off(group, reason)

    def _break_off(self, group: GroupThread, reason: str) -> None:
        group.results.put((None, PeersLost(reason)))
        if self.is_nccl:  # The trainer may be waiting for the device, behind a stuck kernel.
            group.close()

    def close(self, linger: float = 0) -> None:
        """Leaves the group, and waits up to `linger` seconds for its thread to end."""
        group, self._group = self._group, None
        if group:
            group.close()
            group.thread.join(linger)


def all_reduce(tensor: torch.Tensor) -> Collective:
    """Replaces the tensor with its sum over all replicas."""
    return lambda group: group.allreduce([tensor], dist.AllreduceOptions())


def all_to_all(outgoing: torch.Tensor, senders: list[bool], arrived: torch.Tensor) -> Collective:
    """Sends each replica an equal slice. `arrived` gets a row from each one that sends."""
    arriving = [arrived.shape[1] * sends for sends in senders]
    leaving = [len(outgoing) // len(senders)] * len(senders)
    options = dist.AllToAllOptions()
    return lambda group: group.alltoall_base(arrived.view(-1), outgoing, arriving, leaving, options)


def all_gather(own: torch.Tensor, rows: torch.Tensor) -> Collective:
    """Fills each row with the `own` of the replica at that index."""
    options = dist.distributed_c10d.AllgatherOptions()
    return lambda group: group.allgather([list(rows)], [own], options)


def open_store(host: str) -> dist.TCPStore:
    """Returns a store on a free port of this address. By itself it would listen on all."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family)
    socket_keys.add_key(listener)
    listener.bind((host, 0))
    listener.listen(socket.SOMAXCONN)
    port = listener.getsockname()[1]
    socket_keys.expect_store(f"own {port}", f"{host}:{port}")  # It is its own first client.
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )

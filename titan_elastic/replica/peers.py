"""The process group that joins this rank to the same rank of the other replicas."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torchft.process_group import ProcessGroupGloo, ProcessGroupNCCL

from titan_elastic.protocol.hangs import Phase
from titan_elastic.protocol.messages import Plan
from titan_elastic.replica.activity import Activity
from titan_elastic.replica.secret import seal, unseal

_MAX_TIMEOUT = 600.0


class PeersLost(Exception):
    """The group is gone. Its buffers may still be written to, so they must not be used again."""


class _Group:
    """Makes every call on a thread of its own, so that the trainer can walk away from one.

    Nothing wakes a gloo wait or a `configure` early, and a dead host sends no reset.
    """

    def __init__(self, plan: Plan, backend: str, device: torch.device, timeout: float) -> None:
        self.name = plan.group
        self.tokens = [member.token for member in plan.members]
        self.results: queue.SimpleQueue[tuple[Any, str | None]] = queue.SimpleQueue()
        self.calls: queue.SimpleQueue[Callable[[Any], Any] | None] = queue.SimpleQueue()
        kind = ProcessGroupNCCL if backend == "nccl" else ProcessGroupGloo
        # The backend's own timeout only cleans up after a call that was walked away from.
        self._backend = kind(timeout=timedelta(seconds=timeout + 1))
        self._device = device
        self.closed = self.in_background = False
        # When a call in the background last got further.
        self.progressed = 0.0
        self.thread = threading.Thread(target=self._serve, name="peers", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self.closed = True
        self.calls.put(None)
        if self._device.type == "cuda":
            self._backend.abort(errored=False)  # Frees the device from a kernel that waits.

    def _serve(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        for call in iter(self.calls.get, None):
            try:
                self.results.put((call(self._backend), None))
            except Exception as error:
                self.results.put((None, str(error) or repr(error)))
            del call  # It holds tensors.
        # Closing our sockets fails the peers that were waiting on us rather than on the dead one.
        self._backend.abort(errored=False)


class Peers:
    def __init__(
        self,
        backend: str,
        device: torch.device,
        timeout: float,
        activity: Activity,
        secret: str = "",
    ) -> None:
        # Where tensors must be in order to travel.
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._own_device = device
        self.replicas: list[int] = []
        self.index = 0
        self._backend = backend
        self._secret = secret
        self._group_name: str | None = None
        self.timeout = timeout
        self._activity = activity
        self._group: _Group | None = None
        self.lost: set[str] = set()
        self.background_ended = 0.0
        self._timed_out_with: list[str] | None = None
        if backend == "nccl":
            # Read as each group is made, and TorchTitan's own exist by now. It sets 3, under which
            # a peer's death ends this process; under 2 torchft would not learn of the abort.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
            # torchft would fix this at the first timeout, which may be too short for a large group.
            os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(_MAX_TIMEOUT)))

    def connect(self, plan: Plan, replica: int, rank: int, store: str) -> None:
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
            self.timeout = max(self.timeout, min(2 * self.timeout, _MAX_TIMEOUT))
        self._timed_out_with = None
        self._group = _Group(plan, self._backend, self.device, self.timeout)
        prefix = f"{store}/{plan.group}/{rank}"
        self.call(lambda backend: backend.configure(prefix, str(replica), index, size))

    def call(self, function: Callable[[Any], Any]) -> Any:
        group = self._living_group()
        group.calls.put(function)
        return self._result(group)

    def wait(self, work: Any) -> None:
        self.call(lambda backend: finish(backend, work))

    def run(self, start: Callable[[Any], Any]) -> None:
        self.call(lambda backend: finish(backend, start(backend)))

    def in_background(self, steps: Callable[[Any], Iterator[None]]) -> Callable[[], None]:
        """Returns the way to wait for it, which must come before any other call.

        Each yield renews the timeout, and is where it stops if the group has been closed.
        """
        group = self._living_group()
        stream = None
        if self._own_device.type == "cuda":  # Or the transfer would queue up with the compute.
            stream = torch.cuda.Stream(self._own_device)
            stream.wait_stream(torch.cuda.current_stream())

        def run(backend: Any) -> None:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                for _ in steps(backend):
                    if group.closed:
                        raise PeersLost("the transfer was given up")
                    group.progressed = time.monotonic()
            group.in_background = False
            self.background_ended = time.monotonic()

        group.in_background = True
        group.calls.put(run)
        return lambda: self._result(group)

    def _living_group(self) -> _Group:
        if self._group is None or self.lost.intersection(self._group.tokens):
            raise PeersLost("a peer is gone")
        return self._group

    def _result(self, group: _Group) -> Any:
        since = time.monotonic()
        with self._activity(Phase.WAITING):
            while (left := max(since, group.progressed) + self.timeout - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    result, error = group.results.get(timeout=left)
                    if error:
                        raise PeersLost(error)
                    return result
        self._timed_out_with = group.tokens
        raise PeersLost(f"no answer from the peers in {self.timeout:g} s")

    def seal(self, purpose: object, payload: bytes) -> bytes:
        return seal(self._secret, (self._group_name, purpose), payload)

    def unseal(self, purpose: object, sealed: bytes) -> bytes:
        """Nothing from a peer is unpickled before it has passed here."""
        if (payload := unseal(self._secret, (self._group_name, purpose), sealed)) is None:
            raise PeersLost("a peer sent something that is not sealed with this run's secret")
        return payload

    def lose(self, token: str) -> None:
        """Wakes a wait on a replica that is known to be dead. Any thread may call it."""
        self.lost.add(token)
        group = self._group
        if group and token in group.tokens:
            group.results.put((None, "a peer is gone"))
            if group.in_background:  # A kernel that waits for it could hold up the compute.
                group.close()

    def close(self, linger: float = 0) -> None:
        group, self._group = self._group, None
        if group:
            group.close()
            group.thread.join(linger)


def finish(backend: Any, work: Any) -> None:
    work.wait()
    # On a GPU `wait` only orders streams; this waits for the device and reports an abort.
    if error := backend.errored():
        raise error

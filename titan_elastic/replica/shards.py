"""Moves this rank's shard of the state to and from the keepers' buffers."""

import contextlib
import ctypes
import mmap
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import msgspec
import torch

from titan_elastic.ipc import keeper
from titan_elastic.ipc.keeper import (
    Answer,
    Drop,
    Get,
    Label,
    ListShards,
    Put,
    Refused,
    Reserve,
    Seal,
)
from titan_elastic.ipc.signing import sign, verify
from titan_elastic.ipc.trainer_messages import UseKeepers
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.options import ReplicaOptions
from titan_elastic.replica.outline import TensorSpec
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.tensors import Digest

_ALIGNMENT = 64
_LARGE_BYTES = 1 << 20
_MOST_KEEPERS_AT_ONCE = 64
# Work in the background is taken to slow training by this part, through the buses and the network.
_LEAST_SLOWDOWN = 0.05


def _offsets(specs: Sequence[TensorSpec]) -> list[int]:
    """Returns where each tensor begins in a buffer, and where the last one ends."""
    sizes = (torch.Size(each.shape).numel() * each.dtype.itemsize for each in specs)
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _views(memory: torch.Tensor, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    """They have the tensors' own strides, so that a GPU copies them with no temporary."""
    typed = {dtype: memory.view(dtype) for dtype in {each.dtype for each in specs}}
    return [
        typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)
        for (shape, strides, dtype, _), offset in zip(specs, _offsets(specs), strict=False)
    ]


def _bytes_of(descriptor: int, size: int, flags: int = 0) -> torch.Tensor:
    """Maps the start of a file, for as long as the tensor or a view of it lives."""
    mapping = mmap.mmap(descriptor, size, mmap.MAP_SHARED | flags)
    mapping.madvise(mmap.MADV_DONTFORK)  # A loader's workers must not keep it.
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _copy_on_one_core(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """torch would copy a large tensor on all the trainer's cores."""
    views, small = [], []
    for view, tensor in pairs:
        if tensor.nbytes >= _LARGE_BYTES and tensor.is_contiguous():
            ctypes.memmove(view.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        else:
            views.append(view)
            small.append(tensor)
    if small:  # In one call, since each has to win the GIL back from the trainer.
        torch._foreach_copy_(views, small)


class _Buffer:
    """A keeper's buffer on this host."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDWR)
        self.memory = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False

    def make_room(self, size: int, device: torch.device) -> None:
        """Maps at least that much. That takes long, unless it has been done before."""
        if size <= len(self.memory):
            return
        self._unpin()
        size += size // 1000 + -(size + size // 1000) % mmap.PAGESIZE
        os.posix_fallocate(self.descriptor, 0, size)  # A page fault could only end the process.
        self.memory = _bytes_of(self.descriptor, size, mmap.MAP_POPULATE)
        if device.type == "cuda":  # If this fails, a copy only takes longer.
            torch.cuda.set_device(device)
            result = torch.cuda.cudart().cudaHostRegister(self.memory.data_ptr(), size, 0)
            self._is_pinned = not int(result)

    def close(self) -> None:
        self._unpin()
        os.close(self.descriptor)

    def _unpin(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self.memory.data_ptr())
        self._is_pinned = False


class Shards:
    """`Snapshots` says when to call what. What returns a future runs on a thread, in order."""

    def __init__(
        self,
        context: RankContext,
        options: ReplicaOptions,
        state: TrainingState,
        device: torch.device,
    ) -> None:
        self._context, self._options, self._state, self._device = context, options, state, device
        self._thread = ThreadPoolExecutor(1, "snapshots")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # The last two that were reserved. The next copy goes into the last.
        self._buffers: list[_Buffer] = []
        # Of the last copy: its size, its signed description, and what waits for its end.
        self._tensor_bytes, self._description = 0, b""
        self._waits: list[Callable[[], object]] = []
        self._digest: Future[int] = Future()
        # What its work in the background has cost training so far, in seconds.
        self.background_cost = 0.0
        self._fetched: tuple[torch.Tensor, Label] | None = None

    def reserve(self, term: int, keep: StateVersion | None) -> Future[str]:
        """Gets a buffer ready for `copy`. The future raises OSError, or gives an empty warning."""
        size = self._tensor_bytes or sum(each.nbytes + _ALIGNMENT for each in self._state.tensors())
        return self._thread.submit(self._reserve, self._room(term, keep, size), size)

    def copy(self, midway: Callable[[], None]) -> None:
        """Begins to copy the state. Its `tensors` must not change until `wait_for_copy` returns."""
        self.background_cost = 0.0
        description, tensors = self._state.describe(), self._state.tensors()
        specs = [*description.value_specs, *map(TensorSpec.of, tensors)]
        whole = pickle.dumps((replace(description, values=()), specs))
        self._description = sign(self._context.identity.secret, "snapshot", whole)
        self._tensor_bytes, buffer = _offsets(specs)[-1], self._buffers[-1]
        if self._tensor_bytes > len(buffer.memory):
            self._thread.submit(buffer.make_room, self._tensor_bytes, self._device).result()
        views, count = _views(buffer.memory, specs), len(description.values)
        for view, value in zip(views, description.values, strict=False):  # A pass may change these.
            view.copy_(value.detach())
        pairs = list(zip(views[count:], tensors, strict=True))
        copied = None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for view, tensor in (pair for pair in pairs if not pair[1].is_cpu):
                    view.copy_(tensor, non_blocking=True)
            copied = self._stream.record_event()
            self._waits.append(copied.synchronize)
        on_host = [pair for pair in pairs if pair[1].is_cpu]
        self._waits.append(self._thread.submit(self._copy_on_host, on_host, midway).result)
        self._digest = self._thread.submit(self._finish_copy, buffer, copied)

    def wait_for_copy(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def seal(
        self, version: StateVersion, term: int, keep: StateVersion | None, unsaved_seconds: float
    ) -> Future[str]:
        """Hands the copy to this host's keeper and to its partner, and reserves the next buffer.

        The future gives a warning if the partner has not taken it, or raises OSError.
        """
        return self._thread.submit(self._seal, version, term, keep, unsaved_seconds)

    def free(self) -> None:
        """Lets go of buffers that the keeper has freed."""
        if self._buffers:
            self._thread.submit(self._free)

    def survey_keepers(self) -> dict[str, tuple[Label, ...] | None]:
        """Returns the labels that each keeper has, or None for one that does not answer."""

        def labels_at(address: str) -> tuple[Label, ...] | None:
            with contextlib.suppress(OSError):
                return self._ask(address, ListShards()).labels
            return None

        keepers = self._context.agent.keepers
        addresses = keepers.in_use if keepers else ()
        with ThreadPoolExecutor(_MOST_KEEPERS_AT_ONCE) as threads:
            return dict(zip(addresses, threads.map(labels_at, addresses), strict=True))

    def fetch(self, version: StateVersion, address: str, term: int) -> Label:
        """Brings this rank's shard to this host, and verifies it for `load`. Raises OSError."""
        return self._thread.submit(self._fetch, version, address, term).result()

    def load(self) -> None:
        """Replaces the state with the shard that was fetched, as a heal would."""
        assert self._fetched
        (memory, label), self._fetched = self._fetched, None
        signed = memory[label.tensor_bytes :].numpy().tobytes()
        if not (whole := verify(self._context.identity.secret, "snapshot", signed)):
            raise PermissionError("its description is not signed with this run's secret")
        description, specs = pickle.loads(whole)
        views, count = _views(memory[: label.tensor_bytes], specs), len(description.value_specs)
        pairs = zip(description.value_specs, views, strict=False)
        values = [spec.allocate().copy_(view) for spec, view in pairs]
        self._state.prepare(replace(description, values=values))
        for tensor, view in zip(self._state.tensors(), views[count:], strict=True):
            tensor.copy_(view)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    @property
    def _keepers(self) -> UseKeepers:
        assert self._context.agent.keepers
        return self._context.agent.keepers

    def _asking(
        self, address: str, request: keeper.Request
    ) -> contextlib.AbstractContextManager[keeper.Link]:
        secret, timeout = self._context.identity.secret, self._options.transfer_timeout
        return keeper.asking(address, secret, timeout, request)

    def _ask(self, address: str, request: keeper.Request) -> Answer:
        with self._asking(address, request) as link:
            return link.answer()

    def _room(self, term: int, keep: StateVersion | None, size: int) -> Reserve:
        """`keep` must be whole."""
        host_bytes = size * self._options.shards_on_a_host
        return Reserve(self._context.rank, term, keep, keep.term if keep else 0, host_bytes)

    def _open(self, room: Reserve) -> _Buffer:
        """Reserves a buffer. It stays open from one snapshot to the next, as pinning is slow."""
        new = _Buffer(self._ask(self._keepers.own, room).path)
        for old in self._buffers:
            if os.path.sameopenfile(old.descriptor, new.descriptor):
                new.close()
                new = old
        self._buffers = [*(each for each in self._buffers if each is not new), new]
        if len(self._buffers) > 2:  # The keeper has freed it.
            self._buffers.pop(0).close()
        return new

    def _free(self) -> None:
        while self._buffers:
            self._buffers.pop().close()

    def _reserve(self, room: Reserve, size: int) -> str:
        self._open(room).make_room(size, self._device)
        return ""

    @contextlib.contextmanager
    def _charged(self) -> Iterator[None]:
        """Surrounds work in the background. It slows a trainer on a CPU while that computes."""
        started, others = time.monotonic(), time.process_time() - time.thread_time()
        yield
        seconds = time.monotonic() - started
        computed = 0.0 if self._stream else time.process_time() - time.thread_time() - others
        self.background_cost += min(max(computed, _LEAST_SLOWDOWN * seconds), seconds)

    def _copy_on_host(
        self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], midway: Callable[[], None]
    ) -> None:
        with self._charged():
            _copy_on_one_core(pairs[: len(pairs) // 2])
            midway()
            _copy_on_one_core(pairs[len(pairs) // 2 :])

    def _finish_copy(self, buffer: _Buffer, copied: torch.cuda.Event | None) -> int:
        """Appends the description, and returns the digest. The pass leaves the host time for it."""
        with self._charged():
            if copied:
                copied.synchronize()
            with open(buffer.descriptor, "r+b", closefd=False) as file:
                file.seek(self._tensor_bytes)
                file.write(self._description)
            description = torch.frombuffer(bytearray(self._description), dtype=torch.uint8)
            return Digest([buffer.memory[: self._tensor_bytes], description]).value()

    def _seal(
        self, version: StateVersion, term: int, keep: StateVersion | None, unsaved_seconds: float
    ) -> str:
        buffer, keepers, start, warning = self._buffers[-1], self._keepers, self._tensor_bytes, ""
        size, digest = start + len(self._description), self._digest.result()
        label = Label(version, self._context.rank, start, size, digest, unsaved_seconds)
        with self._charged():
            self._ask(keepers.own, Seal(buffer.path, label))
            if keepers.partner:
                try:
                    with self._asking(
                        keepers.partner, Put(self._room(term, keep, size), label)
                    ) as to:
                        to.answer()
                        to.send_bytes(buffer.descriptor, size)
                        to.answer()
                except OSError as error:
                    warning = f"{keepers.partner} does not take a second copy: {error}"
        self._reserve(msgspec.structs.replace(self._room(term, keep, start), keep=version), start)
        return warning

    def _fetch(self, version: StateVersion, address: str, term: int) -> Label:
        rank, own = self._context.rank, self._keepers.own
        with self._asking(address, Get(rank, version, sends_bytes=address != own)) as link:
            answer = link.answer()
            [label] = answer.labels
            path = answer.path or self._ask(own, self._room(term, None, label.size)).path
            with open(path, "r+b") as file:
                if address != own:
                    link.receive_bytes(file.fileno(), label.size)
                is_whole = os.fstat(file.fileno()).st_size >= label.size
                memory = _bytes_of(file.fileno(), label.size) if is_whole else torch.empty(0)
        parts = memory[: label.tensor_bytes], memory[label.tensor_bytes :]
        if Digest(parts).value() != label.digest:
            self._ask(address, Drop(rank, version))
            raise Refused("it is damaged")
        if address != own:
            self._ask(own, Seal(path, label))
        self._fetched = memory, label
        return label

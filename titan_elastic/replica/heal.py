"""Copies the training state from donors to a joiner, rank to rank, a chunk at a time."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from titan_elastic.replica.peers import Peers
from titan_elastic.replica.state import TrainingState

_CHUNK_BYTES = 4 << 20
_CHUNKS_IN_FLIGHT_PER_DONOR = 3


def _chunks(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Cuts contiguous tensors into lists of byte views, each list a chunk long."""
    chunk: list[torch.Tensor] = []
    room = _CHUNK_BYTES
    for tensor in tensors:
        rest = tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor
        while rest.numel():
            piece, rest = rest[:room], rest[room:]
            chunk.append(piece)
            room -= len(piece)
            if not room:
                yield chunk
                chunk, room = [], _CHUNK_BYTES
    if chunk:
        yield chunk


def donate(
    peers: Peers,
    state: TrainingState,
    joiner: int,
    donors: Sequence[int],
    midway: Callable[[], None],
) -> None:
    """Sends this donor's stripe. The first donor also sends the description."""
    target = peers.replicas.index(joiner)
    stripe = donors.index(peers.replicas[peers.index])
    sending: deque[tuple[Any, torch.Tensor]] = deque()

    def send(tensor: torch.Tensor) -> None:
        tensor = tensor.to(peers.device)
        sending.append((peers.call(lambda group: group.send([tensor], target, 0)), tensor))
        if len(sending) == _CHUNKS_IN_FLIGHT_PER_DONOR:
            peers.wait(sending.popleft()[0])

    if stripe == 0:
        description = bytearray(peers.seal("heal", pickle.dumps(state.describe())))
        send(torch.tensor([len(description)]))
        send(torch.frombuffer(description, dtype=torch.uint8))
    midway()
    chunks = list(_chunks([tensor.contiguous() for tensor in state.tensors()]))
    for chunk in chunks[stripe :: len(donors)]:
        send(chunk[0] if len(chunk) == 1 else torch.cat([p.to(peers.device) for p in chunk]))
    for work, _ in sending:
        peers.wait(work)


def receive(
    peers: Peers, state: TrainingState, donors: Sequence[int], midway: Callable[[], None]
) -> None:
    """Receives into buffers of its own: an abandoned receive may be completed much later."""
    sources = [peers.replicas.index(donor) for donor in donors]

    def post(buffer: torch.Tensor, source: int) -> Any:
        return peers.call(lambda group: group.recv([buffer], source, 0))

    size = torch.empty(1, dtype=torch.int64, device=peers.device)
    peers.wait(post(size, sources[0]))
    description = torch.empty(int(size), dtype=torch.uint8, device=peers.device)
    peers.wait(post(description, sources[0]))
    state.prepare(pickle.loads(peers.unseal("heal", description.cpu().numpy().tobytes())))

    tensors = state.tensors()
    contiguous = [tensor.contiguous() for tensor in tensors]
    chunks = list(_chunks(contiguous))
    depth = min(len(chunks), _CHUNKS_IN_FLIGHT_PER_DONOR * len(sources))
    buffers = torch.empty(depth, _CHUNK_BYTES, dtype=torch.uint8, device=peers.device)
    arriving: deque[tuple[Any, torch.Tensor]] = deque()
    for index in range(len(chunks) + depth):
        if index >= depth:
            work, buffer = arriving.popleft()
            peers.wait(work)
            chunk = chunks[index - depth]
            for piece, values in zip(chunk, buffer.split([len(p) for p in chunk]), strict=True):
                piece.copy_(values)
        if index == depth:
            midway()
        if index < len(chunks):
            buffer = buffers[index % depth, : sum(map(len, chunks[index]))]
            arriving.append((post(buffer, sources[index % len(sources)]), buffer))
    for tensor, values in zip(tensors, contiguous, strict=True):
        if values is not tensor:
            tensor.copy_(values)

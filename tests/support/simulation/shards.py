"""Stands in for `Shards`, and for the keepers. Each rank of a replica has a host of its own."""

from concurrent.futures import Future
from dataclasses import dataclass

from titan_elastic.ipc.keeper import Label, Refused
from titan_elastic.ipc.trainer_messages import UseKeepers


@dataclass(eq=False)
class Buffer:
    label: Label | None = None
    # What the model's `snapshot` has given, or None if it is torn or damaged.
    content: tuple | None = None


class Keepers:
    """By host and rank, the buffers. A host is a replica's number and a rank."""

    def __init__(self, ranks):
        self.ranks, self.buffers, self.spoiled_term = ranks, {}, 0
        # For each of the next requests of a restore, whether it gets no answer.
        self.silences = []

    def stalls(self):
        return self.silences and self.silences.pop(0)

    def message(self, replica, rank):
        partner = (replica, 1 - rank) if self.ranks == 2 else (int(not replica), 0)
        in_use = tuple({host: None for host, _ in self.buffers})
        return UseKeepers((replica, rank), partner, in_use, self.spoiled_term)

    def reserve(self, host, rank, keep):
        two = self.buffers.setdefault((host, rank), [Buffer(), Buffer()])
        free = [each for each in two if not (each.label and each.label.version == keep)]
        return min(free, key=lambda each: _age(each.label))

    def find(self, host, rank, version):
        labelled = (each for each in self.buffers.get((host, rank), ()) if each.label)
        return next((each for each in labelled if each.label.version == version), None)

    def lose(self, host):
        self.buffers = {key: two for key, two in self.buffers.items() if key[0] != host}


def _age(label):
    return (label.version.term, label.version.step) if label else (0, 0)


def _done(warning=""):
    future = Future()
    future.set_result(warning)
    return future


class Shards:
    """A copy tears its buffer at once, and has the state as it is at the copy's end."""

    background_cost = 0.0

    def __init__(self, rank):
        self._rank, self._keepers = rank, rank.job.keepers
        self._buffer = self._fetched = None
        self._is_copying = False

    def reserve(self, term, keep):
        self._buffer = self._keepers.reserve(self._rank.agent.keepers.own, self._rank.rank, keep)
        return _done()

    def copy(self, midway):
        self._buffer.content, self._is_copying = None, True

    def wait_for_copy(self):
        if self._is_copying:
            self._buffer.content, self._is_copying = self._rank.model.snapshot(), False

    def seal(self, version, term, keep, unsaved_seconds):
        rank, job = self._rank.rank, self._rank.job
        if (self._rank.replica, rank) in job.stuck_seals:
            return Future()
        if rank == 0:
            job.check_snapshot(version, self._buffer.content[0])
        self._buffer.label = label = Label(version, rank, 0, 0, 0, unsaved_seconds)
        second = self._keepers.reserve(self._rank.agent.keepers.partner, rank, keep)
        second.label, second.content = label, self._buffer.content
        return self.reserve(term, version)

    def survey_keepers(self):
        labels = {}
        if self._keepers.stalls():
            return {"any": None}
        for (host, _), two in self._keepers.buffers.items():
            labels.setdefault(host, []).extend(each.label for each in two if each.label)
        return labels

    def free(self):
        self._buffer = None

    def fetch(self, version, address, term):
        if self._keepers.stalls():
            raise TimeoutError
        if not (buffer := self._keepers.find(tuple(address), self._rank.rank, version)):
            raise Refused("it is gone")
        if not buffer.content:
            buffer.label = None
            raise Refused("it is damaged")
        self._fetched = buffer.content
        return buffer.label

    def load(self):
        self._rank.model.load(*self._fetched)

    def close(self):
        pass

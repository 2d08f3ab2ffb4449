"""Decides which replicas a job should have, as it is scaled and as its hosts come and go.

Replicas numbered below `wanted` are *regular*. Higher numbers are *extra* replicas on spare hosts,
or are left over from a larger size and have to retire.
"""

from dataclasses import dataclass, field
from itertools import count


@dataclass
class JobSize:
    """The replicas that are wanted, and those that have a place."""

    # The number of regular replicas.
    wanted: int
    # The most extra replicas that may run beside them.
    max_extras: int = 0
    # The replicas that occupy devices: from their start until they have exited and may start again.
    placed: set[int] = field(default_factory=set)
    # Those of them that have been told to retire. That cannot be taken back, so a number that is
    # wanted again must first exit.
    retiring: set[int] = field(default_factory=set)

    @property
    def waiting(self) -> list[int]:
        """The regular replicas that have no place."""
        return [replica for replica in range(self.wanted) if replica not in self.placed]

    @property
    def surplus(self) -> list[int]:
        """The replicas that should retire, and have not been told yet. The highest numbers go."""
        return self._beyond_wanted()[self.max_extras :]

    @property
    def expected(self) -> list[int]:
        """The replicas that the job counts on, so that it misses one that does not train.

        A regular replica with no place is not missed if a higher one does its work. Swapping the
        two would only cost a restart.
        """
        others = self._beyond_wanted()
        excused = self.retiring.union(self.waiting[: len(others)])
        return [replica for replica in range(self.wanted) if replica not in excused] + others

    def to_start(self, first: int | None = None) -> list[int]:
        """Returns the replicas to start as far as there is room: regular ones, and then extras.

        `first` has just left its place, and gets it back unless it is an extra.
        """
        room = self.max_extras - sum(replica >= self.wanted for replica in self.placed)
        unused = (replica for replica in count(self.wanted) if replica not in self.placed)
        regular = sorted(self.waiting, key=lambda replica: replica != first)
        return regular + [next(unused) for _ in range(room)]

    def vacate(self, replica: int) -> None:
        """Notes that a replica has given back its devices."""
        self.placed.discard(replica)
        self.retiring.discard(replica)

    def _beyond_wanted(self) -> list[int]:
        return sorted(each for each in self.placed - self.retiring if each >= self.wanted)

"""Keeps a second copy of the state in host memory while this replica is its only holder.

A snapshot is copied beside the pass after a commit, and sealed once the next round has found that
state sound. It is whole once a later survey shows that every rank has sealed its shard. Until then
the snapshot before it stays, so a death at any moment leaves one that is whole.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from enum import IntEnum
from functools import partial

from titan_elastic.ipc.keeper import Label, Refused
from titan_elastic.policy.hangs import Phase
from titan_elastic.protocol.messages import SnapshotSearch, StateVersion
from titan_elastic.protocol.plans import Commit, Plan
from titan_elastic.replica.checkpoints.errors import describe_error
from titan_elastic.replica.context import SessionParts
from titan_elastic.replica.shards import Shards

# The seconds from a failure until the next try.
_RETRY_INTERVAL = 30.0
# How often a keeper that does not answer is asked for a restore, and the seconds in between.
_TRIES, _PAUSE = 5, 1.0


class Progress(IntEnum):
    """How far a rank is with its last task: to reserve a buffer, or to seal one and then that."""

    FAILED = -1
    BUSY = 0
    DONE = 1
    # It is done, and the budget allows another snapshot.
    DUE = 2


class Snapshots:
    """Call every method on all ranks. No failure of a snapshot disturbs training."""

    def __init__(
        self, parts: SessionParts, shards: Shards, inject: Callable[[str, int], None]
    ) -> None:
        """`inject` carries out a drill's faults of a phase and a step."""
        self.context, self.member, self.options = parts.context, parts.member, parts.options
        self._shards, self._inject = shards, inject
        # The newest whole snapshot that this replica has taken or loaded, while it trains alone.
        self.kept: StateVersion | None = None
        # The snapshots under way, and whether the next commit gets one. All ranks agree on these.
        self._copying: StateVersion | None = None
        self._sealing: StateVersion | None = None
        self._is_due = False
        self._task: Future[str] | None = None
        self._has_copy_failed = False
        # When the last snapshot began, and for how long it has held training up.
        self._began = self._paused = 0.0
        self._retry_at = 0.0
        # What this rank would warn of, and whether any has warned. Once is enough.
        self._warning, self._has_warned = "", False
        # On rank 0: the last search, and for each whole snapshot the keepers of each rank's shard.
        self.search = SnapshotSearch()
        self._found: dict[StateVersion, list[list[str]]] = {}
        self._passed_over: set[StateVersion] = set()

    @property
    def can_search(self) -> bool:
        """Whether any keeper may have a snapshot."""
        keepers = self.context.agent.keepers
        return bool(keepers and keepers.in_use)

    def follow(self, plan: Commit, passes_change_state: bool) -> None:
        """Call before the first pass after a commit. Begins a snapshot if one is due."""
        member, is_due, self._is_due = self.member, self._is_due, False
        keepers, self.search = self.context.agent.keepers, SnapshotSearch()
        if len(plan.quorum.holders) > 1:  # Another replica may be the next to use the buffers.
            self.kept = self._sealing = self._task = None
            if keepers and keepers.own not in keepers.in_use:
                self._shards.free()
        elif is_due and plan.units and not plan.donors:
            self._began, self._paused = time.monotonic(), 0.0
            self._copying, self._has_copy_failed = member.state_version, False
            self._pause_for(self._shards.copy, partial(self._inject, "snapshot", member.step + 1))
            if passes_change_state:
                self.end_copy()
        elif keepers and self._is_idle():
            self._task = self._shards.reserve(member.term, self.kept)

    def end_copy(self) -> None:
        """Call before the checksums for a vote are taken, so that those vouch for the copy."""
        if self._copying:
            self._pause_for(self._shards.wait_for_copy)

    def observe(self, plan: Plan, unsaved_seconds: Callable[[], float]) -> None:
        """Call for every plan."""
        version, self._copying = self._copying, None
        if not version:
            return
        own = [each for each in plan.quorum.holder_reports if each.replica == self.context.replica]
        self._task = None
        if own and own[0].state_version == version and not own[0].weights_have_changed:
            self._sealing = version
            if not self._has_copy_failed:
                term = self.member.term
                self._task = self._shards.seal(version, term, self.kept, unsaved_seconds())

    def figures(self) -> tuple[Progress, bool]:
        """Returns this rank's figures for `agree_on`."""
        return self._progress(), bool(self._warning)

    def agree_on(self, progress: Sequence[float], warns: Sequence[float]) -> None:
        """Each argument has a figure of every rank."""
        if self._sealing and Progress.BUSY not in progress:
            if Progress.FAILED in progress:  # The buffer that it has reserved may hold `kept`.
                self._task = None
            else:
                self.kept = self._sealing
            self._sealing = None
        self._is_due = min(progress) == Progress.DUE
        if any(warns) and not self._has_warned:
            self._has_warned = True
            if warns.index(True) == self.context.rank:
                self.context.agent.warn(self._warning)

    def look(self, term: int) -> None:
        """Finds the newest whole snapshot, for the next report."""
        self._found = {}
        with self.context.heartbeat(Phase.WAITING):
            for _ in range(_TRIES if self.context.rank == 0 else 0):
                labels = self._shards.survey_keepers()
                self._found = self._whole_snapshots(labels)
                if self._found or None not in labels.values():
                    break
                time.sleep(_PAUSE)
        keepers = self.context.agent.keepers
        newest = max(self._found, key=lambda each: (each.term, each.step), default=None)
        is_near = bool(newest and keepers and keepers.own in self._found[newest][0])
        self.search = SnapshotSearch(term, newest, is_near)

    def load(self, version: StateVersion) -> Label | None:
        """Replaces the state with a snapshot that `look` has found, or returns None.

        The member keeps its state, unless the load has failed half way.
        """
        intra_replica = self.context.intra_replica
        places = intra_replica.broadcast(self._found.get(version, []))[self.context.rank]
        self.search, self.kept = SnapshotSearch(), None
        self._is_due, self._sealing, self._task = False, None, None
        label = self._fetch(version, places)
        if intra_replica.all(label is not None):
            self.member.adopt(None)
            try:
                self._shards.load()
            except Exception as error:  # A replacement would fail too, where a checkpoint may work.
                self._pass_over(version, "that was fetched", error)
                label = None
            if intra_replica.all(label is not None):
                self.kept = version
                return label
        self._passed_over.add(version)
        return None

    def close(self) -> None:
        self._shards.close()

    def _whole_snapshots(
        self, labels: Mapping[str, Sequence[Label] | None]
    ) -> dict[StateVersion, list[list[str]]]:
        keepers, ranks = self.context.agent.keepers, self.context.intra_replica.size
        places: dict[StateVersion, list[list[str]]] = defaultdict(
            lambda: [[] for _ in range(ranks)]
        )
        for address, own in labels.items():
            for label in own or ():
                places[label.version][label.rank].append(address)
        return {
            version: by_rank
            for version, by_rank in places.items()
            if all(by_rank) and version not in self._passed_over
            if keepers and version.term > keepers.spoiled_term
        }

    def _fetch(self, version: StateVersion, places: Sequence[str]) -> Label | None:
        """Tries this host's copy first, so that only shards which it lacks cross the network."""
        keepers = self.context.agent.keepers
        tries = deque(
            (each, 1)
            for each in sorted(places, key=lambda each: not (keepers and each == keepers.own))
        )
        while tries:
            address, count = tries.popleft()
            try:
                return self._shards.fetch(version, address, self.member.term)
            except OSError as error:
                if isinstance(error, Refused) or count == _TRIES:
                    self._pass_over(version, f"at {address}", error)
                else:
                    tries.append((address, count + 1))
                    time.sleep(_PAUSE)
        return None

    def _progress(self) -> Progress:
        if not self._task:
            return Progress.FAILED
        if self._copying or not self._task.done():
            return Progress.BUSY
        if error := self._task.exception():
            self._fail(error)
            self._task = None
            return Progress.FAILED
        if warning := self._task.result():
            self._warning = f"a snapshot would not outlive its host, since {warning}"
        cost = self._paused + self._shards.background_cost
        is_due = (time.monotonic() - self._began) * self.options.snapshot_budget >= cost
        return Progress.DUE if is_due else Progress.DONE

    def _is_idle(self) -> bool:
        return not (self._task or self._sealing) and time.monotonic() >= self._retry_at

    def _pause_for(self, call: Callable[..., None], *arguments: object) -> None:
        started = time.monotonic()
        with self.context.heartbeat(Phase.SNAPSHOT):
            try:
                call(*arguments)
            except Exception as error:  # It runs the user's `state_dict` methods.
                self._has_copy_failed = True
                self._fail(error)
        self._paused += time.monotonic() - started

    def _fail(self, error: BaseException) -> None:
        self._retry_at = time.monotonic() + _RETRY_INTERVAL
        cause = describe_error(error)
        self._warning = f"a snapshot has failed, so a fault may go back to the disk: {cause}"

    def _pass_over(self, version: StateVersion, which: str, error: Exception) -> None:
        shard, cause = f"rank {self.context.rank}'s shard {which}", describe_error(error)
        self.context.agent.warn(
            f"of the snapshot of step {version.step}, {shard} is passed over: {cause}"
        )

"""How a replica reaches its checkpoints. An adapter implements `Storage`, or only `Serializer`."""

from collections.abc import Callable, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from titan_elastic.job.places import Place
from titan_elastic.protocol.messages import Ending, Rollback


@dataclass(frozen=True)
class LoadedCheckpoint:
    """What the protocol must know of a checkpoint that has been loaded."""

    # Its step, or zero for initial weights.
    step: int
    # For each slot, how many commits had trained on its data stream.
    positions: tuple[int, ...]
    # Whether it had already finished the job.
    is_final: bool


@dataclass(frozen=True)
class SaveRequest:
    """Asks for a checkpoint of the training state as it is now."""

    step: int
    # As in `LoadedCheckpoint`.
    positions: tuple[int, ...]
    # The term of the state, by which a rollback may find it spoiled.
    term: int = 0
    # Set if the replica exits after this save, and so will have no later chance.
    ending: Ending | None = None
    # Whether a later state may exist elsewhere. The checkpoint then gets a name of its own, and is
    # used only if nothing later is on disk.
    fenced: bool = False
    # If it is not None, the newest checkpoint up to that step must be kept, since an audit may find
    # the later ones spoiled.
    trusted_step: int | None = None
    # Rank 0 must call this with the step when the checkpoint is written but not yet published. If
    # it raises OSError, the save has failed.
    before_publishing: Callable[[int], None] = lambda step: None


@dataclass(frozen=True)
class SaveFailure:
    """Why a save failed."""

    # The cause in one line, for the user.
    reason: str
    # Whether the cause is an OSError, such as a full disk, which an operator may be able to mend.
    is_disk_error: bool


# It gives None once the checkpoint is published.
SaveResult = Future[SaveFailure | None]


class Storage(Protocol):
    """A replica's checkpoints. Call `load` and `save` on all ranks of one replica.

    Whatever changes the checkpoints or the state first waits for a save in the background.
    """

    def wait_for_staging(self) -> None:
        """Returns once no background save is still reading the live state."""

    def wait_unless_down(self, step: int) -> SaveFailure | None:
        """Call on all ranks before a save of `step` that can be put off.

        It waits for a background save, but not while the storage is out of reach. It then returns
        why `step` cannot be saved.
        """

    def loadable_step(self) -> int | None:
        """Returns the step of the checkpoint to go on from, if any. Call it on rank 0."""

    def oldest_step(self) -> int | None:
        """Returns the step of the oldest checkpoint that could be loaded. Call it on rank 0."""

    def abandon(self, rollback: Rollback) -> None:
        """Waits for a background save, and keeps all later checkpoints from being loaded.

        From then on no replica can publish a state that the rollback spoils, even if it has not
        heard of that. Call it on all ranks. Several replicas may call it at once.
        """

    def ignore_past_rollbacks(self) -> None:
        """Call when a heal or a load brings a new state, which earlier rollbacks do not spoil."""

    def load(self, step: int) -> LoadedCheckpoint | None:
        """Loads a checkpoint into the training state.

        Returns None, with the state untouched, if it is damaged or gone. `loadable_step` then
        gives another.
        """

    def save(self, request: SaveRequest) -> SaveResult:
        """Starts a save, and for an ending waits for it. Only rank 0's result is reliable."""

    def save_disputed(self, step: int, positions: tuple[int, ...]) -> str:
        """Writes this replica's side of a dispute that has no majority, and waits for that.

        The checkpoint has a name of its own, and is never loaded, removed or counted as saved.
        Several replicas may call this at once. It never raises, and tells the user how it went.
        Returns the path on rank 0, or nothing if it failed.
        """


class Serializer(Protocol):
    """Writes the training state as a torch distributed checkpoint, and reads it back.

    It decides nothing about when or where. Every method is called on all ranks of a replica.
    """

    def rehearse(self) -> None:
        """Raises what collecting the state for `write` would raise on this rank."""

    def write(self, checkpoint: Place, step: int, is_export: bool) -> None:
        """Writes the state's files to a new checkpoint, or in an async mode starts to.

        That leaves the state as it was. `is_export` asks for the final export in its place.
        """

    def is_writing_in_background(self) -> bool:
        """Returns whether the last `write` left work that `wait_for_write` must wait for."""

    def wait_for_staging(self) -> None:
        """Returns once a background write no longer reads the live state. Raises if it failed."""

    def wait_for_write(self) -> None:
        """Waits for a background write, and raises its error. Any thread may call this."""

    def read(
        self,
        checkpoint: Place,
        keys: Set[str],
        excluded: Sequence[str],
        weights_only: bool,
        is_initial: bool,
        changed: Sequence[str],
    ) -> int:
        """Replaces the training state with a checkpoint's, and returns the step it is then at.

        `keys` names all that the checkpoint holds, and is empty if `weights_only` is set. Parts
        that are not loaded must return to their untrained values. `is_initial` says that the
        checkpoint is `CheckpointOptions.initial_path`. `changed` names the settings that the user
        has changed since it was written. Raises torch's `CheckpointException`.
        """

    def reconcile_with_config(self) -> list[str]:
        """Fits the state that was just read to the config, and returns warnings for the user.

        Raises `ConfigError` if it cannot be made to fit.
        """

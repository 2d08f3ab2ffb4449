"""What TorchTitan 0.4's checkpoint manager needs around a save and a load.

It gives moments to each parameter that has none, as one that never had a gradient. They are dropped
again, or the replica that saves would differ from the others, and a resumed job from one that ran.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from titan_elastic.adapters.titan.checkpoints.serializer import TitanSerializer


class Serializer(TitanSerializer):
    def write(self, workspace: Path, step: int, finishes_job: bool) -> None:
        unused = [
            (optimizer, parameter)
            for optimizer in self._state.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if not optimizer.state.get(parameter)
        ]
        try:
            super().write(workspace, step, finishes_job)
        finally:
            for optimizer, parameter in unused:
                optimizer.state.pop(parameter, None)

    def wait_for_write(self) -> None:
        try:
            super().wait_for_write()
        finally:
            self._manager.save_future = None  # Or its failure would be raised again at the end.

    def _forget_staging(self) -> None:
        self._manager.staging_future = None

    @contextmanager
    def _loading(self, keys: Set[str], has_moments: bool) -> Iterator[None]:
        with self._cursors.loading(keys):
            yield
        for optimizer in self._state.optimizers:
            for parameter, state in list(optimizer.state.items()):
                if "step" in state and not state["step"]:
                    del optimizer.state[parameter]

"""Agreement among the ranks of one replica."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from titan_elastic.policy.hangs import PATIENT_TIMEOUT, Phase
from titan_elastic.replica.heartbeat import HeartbeatSender

# Short, because a rank that raises alone holds the whole job up for this long.
_RAISING_TOGETHER = timedelta(seconds=2)


class IntraReplicaGroup:
    """Ranks wait for other replicas here, on the CPU, never inside TorchTitan's own groups.

    That is why `comm.train_timeout_seconds` need not outlast any timeout between replicas.
    """

    def __init__(self, activity: HeartbeatSender) -> None:
        self.rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._activity = activity
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=PATIENT_TIMEOUT))
        # A rank that has raised cannot use the first group, where the others may be waiting.
        self._after_errors = dist.new_group(backend="gloo") if self._size > 1 else None

    def gather(self, *values: float) -> Sequence[Sequence[float]]:
        """Returns, for each value, what every rank passed."""
        if self._size == 1:
            return [[value] for value in values]
        own = torch.tensor(values, dtype=torch.float64)
        rows = torch.empty(self._size, len(values), dtype=torch.float64)
        with self._activity(Phase.WAITING):
            dist.all_gather(list(rows), own, group=self._group)
        return rows.T.tolist()

    def all(self, condition: bool) -> bool:
        return all(self.gather(condition)[0])

    def all_have_raised(self) -> bool:
        """Call after an exception. Returns whether the other ranks soon get here too."""
        if self._size > 1:
            # Not `monitored_barrier`, which keeps to its timeout on rank 0 only.
            dist.distributed_c10d._set_pg_timeout(_RAISING_TOGETHER, self._after_errors)
            try:
                with self._activity(Phase.WAITING):
                    work = dist.all_reduce(torch.zeros(1), group=self._after_errors, async_op=True)
                    work.wait(_RAISING_TOGETHER)
            except RuntimeError:
                return False
        return True

    def share(self, value: Any) -> Any:
        """Returns rank 0's value, which must be JSON."""
        if self._size == 1:
            return value
        text = bytearray(json.dumps(value).encode())
        size = torch.tensor(len(text))
        with self._activity(Phase.WAITING):
            dist.broadcast(size, 0, group=self._group)
            if self.rank:
                text = bytearray(int(size))
            dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0, group=self._group)
        return json.loads(text)

"""The doctor's trial of a recovery, with probe processes as the replicas."""

import time
from collections.abc import Callable

from titan_elastic.doctor.probe_process import TIMEOUT, ProbeFailed, ProbeProcess

# Stands in for the missed heartbeats, and lets the survivors get stuck before they are told.
_NOTICE_DELAY = 0.3


def try_regroup(start: Callable[[str], ProbeProcess], store: str, backend: str, size: int) -> str:
    """Sums over `size` replicas, kills the last inside a collective, and sums again without it.

    Returns a line on how that went. Raises `ProbeFailed` if a probe fails or a sum is wrong.
    """

    def start_replica(replica: int, device: int) -> ProbeProcess:
        probe = start(f"replica {replica}")
        # A shorter timeout than ours, so that the backend's own account of a failure gets out.
        probe.tell("prepare", replica, backend, device, TIMEOUT / 2)
        return probe

    def reduce(group: str) -> None:
        for probe in replicas.values():
            probe.tell("reduce", store, group, list(replicas))
        for probe in replicas.values():
            if not probe.answer():
                raise ProbeFailed(f"{probe.name} got a wrong sum {group} the kill")

    replicas = {replica: start_replica(replica, replica) for replica in range(size)}
    for probe in replicas.values():
        probe.answer()
    reduce("before")

    for probe in replicas.values():
        probe.tell("reduce_until_lost")
    for probe in replicas.values():
        probe.answer()
    dead, victim = replicas.popitem()
    victim.kill()
    killed_at = time.monotonic()
    time.sleep(_NOTICE_DELAY)
    for probe in replicas.values():
        probe.tell("lose", dead)
    for probe in replicas.values():
        probe.answer()

    who = f"the {len(replicas)} survivors"
    if len(replicas) == 1:  # Alone, it would make no new group.
        who = "the survivor and a replacement"
        replicas[size] = start_replica(size, dead)
        replicas[size].answer()
    reduce("after")
    seconds = time.monotonic() - killed_at
    return f"1 of {size} killed in a collective; {who} had the right sum {seconds:.1f} s later"

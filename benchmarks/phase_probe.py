"""The workload, with a line in `phases` for each pass, sum and optimizer step of a rank.

It uses only names that earlier commits have too, so it can be copied into their checkouts.
"""

import time

from benchmarks.workload import note
from titan_elastic.replica.algorithms.synchronous import Synchronous

PASS, SUM, OPTIMIZER = range(3)


def _timed(method, phase):
    def timed(*arguments):
        began = time.time()
        result = method(*arguments)
        note("phases", phase, round(1e6 * began))
        return result

    return timed


Synchronous.compute = _timed(Synchronous.compute, PASS)
Synchronous.exchange = _timed(Synchronous.exchange, SUM)
Synchronous.apply = _timed(Synchronous.apply, OPTIMIZER)

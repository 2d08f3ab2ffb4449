"""Makes a request that nothing could wake if the other end were frozen or cut off."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

_POLL_INTERVAL = 0.1


class Request:
    """Runs a function on a thread that may be abandoned."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._outcomes: queue.SimpleQueue[tuple[Any, Exception | None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=[function], name="request", daemon=True).start()

    def result(self, should_give_up: Callable[[], bool]) -> Any:
        """Returns or raises what the function does. Raises TimeoutError if it is given up."""
        while True:
            with contextlib.suppress(queue.Empty):
                if outcome := self._outcomes.get(timeout=_POLL_INTERVAL):
                    value, error = outcome
                    break
            if should_give_up():
                raise TimeoutError("there was no answer in time")
        if error:
            raise error
        return value

    def wake(self) -> None:
        """Has `result` ask at once whether it should give up. Any thread may call it."""
        self._outcomes.put(None)

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self._outcomes.put((function(), None))
        except Exception as error:
            self._outcomes.put((None, error))

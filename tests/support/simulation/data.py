"""Stands in for the data loaders, and for the processes that read them ahead."""

import pickle

from greenlet import getcurrent

from titan_elastic.replica.data.loading import OpenLoader
from titan_elastic.replica.data.reader import Failure, StepBatches, Window


class Loader:
    """Yields (slot, row) for each row of a slot's stream."""

    def __init__(self, slot, rows):
        self.slot, self.rows, self.row = slot, rows, 0

    def __iter__(self):
        while self.row < self.rows:
            self.row += 1
            yield self.slot, self.row - 1

    def state_dict(self):
        return self.row

    def load_state_dict(self, row):
        self.row = row


class Reader:
    """Stands in for `Reader`. Its seek takes the job's `seek_seconds`, on its process's clock."""

    def __init__(self, server, source, slot, position, cursor, schedule, lag):
        self.place = position, cursor.key
        self.failure = Failure()
        self.has_delivered = self.has_ended = False
        self._process, self._slot = getcurrent(), slot
        self._schedule, self._lag = schedule, lag
        self._loader = OpenLoader(source, slot, cursor)
        self._window = Window(position, steps=1, size=0)
        self._ready_at = self._process.now + (self._process.job.seek_seconds if cursor.key else 0)
        self._has_run_out = False

    def allow(self, window):
        self._window = window

    def take(self, timeout=0.0):
        process, (position, before) = self._process, self.place
        if timeout and process.now < self._ready_at:
            process.job.reached["wait for a seek"] += 1
            process.now = self._ready_at
        self.has_ended = self._has_run_out
        is_allowed = position < self._window.position + self._window.capacity(1)
        if self.has_ended or process.now < self._ready_at or not is_allowed:
            return None
        portion = self._schedule.portion(position + self._lag)
        batches, move = self._loader.read(position, portion)
        process.job.steps_read[self._slot, position] += process.rank == 0
        self._has_run_out = len(batches) < portion.microbatches
        self.place, self.has_delivered = (position + 1, self._loader.cursor.key), True
        pickled = pickle.dumps(batches)
        return StepBatches(
            position, before, self.place[1], move, pickled, portion, self._has_run_out
        )

    def log_stacks(self):
        pass

    def close(self):
        pass

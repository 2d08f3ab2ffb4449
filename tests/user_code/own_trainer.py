"""A user's script with a Trainer subclass of its own."""

import sys
from pathlib import Path

from torchtitan.train import Trainer

import titan_elastic


class CountingTrainer(Trainer):
    """Has state of its own, which a heal must carry."""

    updates = 0

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        self.updates += 1

    def state_dict(self):
        return {**super().state_dict(), "updates": self.updates}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.updates = state_dict["updates"]

    def close(self):
        name = f"updates-{self.job_config.fault_tolerance.replica_id}"
        Path(self.job_config.job.dump_folder, name).write_text(str(self.updates))
        super().close()


if __name__ == "__main__":
    sys.exit(titan_elastic.launch(CountingTrainer))

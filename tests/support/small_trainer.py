"""A one-rank trainer in this process, that saves and loads through the real storage."""

import hashlib
from functools import reduce
from types import SimpleNamespace

import torch
from msgspec.structs import asdict
from torchtitan.components.checkpoint import CheckpointManager
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.protocols.state_dict_adapter import StateDictAdapter

from titan_elastic.adapters.titan.batch_schedule import batch_schedule
from titan_elastic.adapters.titan.checkpoints.options import checkpoint_options
from titan_elastic.adapters.titan.other_state import Schedules
from titan_elastic.adapters.titan_0_2.checkpoints import ManagerSerializer, SlotCursors, enabled
from titan_elastic.adapters.titan_0_2.config import ElasticJobConfig
from titan_elastic.adapters.titan_0_2.job import TomlJob
from titan_elastic.protocol.batches import BatchSchedule
from titan_elastic.protocol.messages import Ending, Roster
from titan_elastic.protocol.plans import Supply
from titan_elastic.replica.agent_link import AgentLink
from titan_elastic.replica.checkpoints.storage import FolderStorage
from titan_elastic.replica.context import ReplicaIdentity
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.data.streams import SlotStreams
from titan_elastic.replica.heartbeat import HeartbeatSender
from titan_elastic.replica.main import connect_ranks
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.storage import SaveRequest

WIDTH = 64
DEFAULTS = {
    "checkpoint.enable": True,
    "checkpoint.interval": 10,
    "training.steps": 40,
    "lr_scheduler.warmup_steps": 15,
}


class SameNames(StateDictAdapter):
    """Exports to Hugging Face's format without renaming any weight."""

    def to_hf(self, state_dict):
        return state_dict

    def from_hf(self, hf_state_dict):
        return hf_state_dict


class SmallTrainer:
    """One incarnation of a replica. `launch_id` is None for one under torchrun."""

    def __init__(
        self,
        folder,
        settings=None,
        launch_id=None,
        incarnation_id="a1",
        unused_parameter=False,
        optimizer=torch.optim.AdamW,
    ):
        self.config = config = ElasticJobConfig()
        for key, value in (DEFAULTS | {"job.dump_folder": str(folder)} | (settings or {})).items():
            *sections, name = key.split(".")
            setattr(reduce(getattr, sections, config), name, value)
        job = TomlJob(config)
        self.options = checkpoint_options(job, 1, batch_schedule(job, 1, 1), launch_id)
        self.folder = self.options.path
        self.step = self.ntokens_seen = 0
        self.finished = False
        self.messages = []
        # More fields for its `SaveRequest`s, and the step and the result of each save so far.
        self.request_fields, self.saves = {}, []

        torch.manual_seed(0)
        self.model = torch.nn.Linear(WIDTH, WIDTH)
        if unused_parameter:
            self.model.unused = torch.nn.Parameter(torch.ones(3))
        options = {"lr": config.optimizer.lr, "weight_decay": config.optimizer.weight_decay}
        self.optimizers = OptimizersContainer([self.model], optimizer, options)
        self.schedule = build_lr_schedulers(
            self.optimizers, config.lr_scheduler, config.training.steps
        )
        self.streams = SlotStreams(
            1, DataSource(self._open_loader), BatchSchedule(), HeartbeatSender(None)
        )
        objects = {"trainer": self, "schedule": Schedules(self.schedule), "data": self.streams}
        self.state = TrainingState(list(self.model.parameters()), list(self.optimizers), objects)
        self.manager = CheckpointManager(
            self._open_loader(0),
            [self.model],
            self.optimizers,
            self.schedule,
            {"train_state": self},
            config.checkpoint,
            SameNames(None, None),
            str(folder),
        )
        if not job.has_checkpoints:
            self.manager = enabled(self.manager, job.checkpoint)
        channel = SimpleNamespace(send=self.messages.append)
        identity = ReplicaIdentity(0, incarnation_id, "", "", Roster(0, 1, 1), launch_id=launch_id)
        cursors = SlotCursors(self.streams, [0], 1, has_usual_form=True)
        self.agent = AgentLink(channel)
        self.storage = FolderStorage(
            connect_ranks(identity, self.agent, HeartbeatSender(None)),
            self.options,
            ManagerSerializer(job.checkpoint, self.manager, self.state, cursors, {}),
            slots=1,
        )

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": self.ntokens_seen}

    def load_state_dict(self, state):
        self.step, self.ntokens_seen = state["step"], state["ntokens_seen"]

    def resume(self):
        """Asks for checkpoints as a session does, until one loads or there is none."""
        for _ in range(10):
            if (step := self.storage.loadable_step()) is None:
                return self
            before = self.digest()
            if restored := self.storage.load(step):
                self.step, self.finished = restored.step, restored.is_final
                return self
            assert self.digest() == before
        raise AssertionError("it never settles on a checkpoint")

    def train(self, until=None):
        """Trains and saves up to a step, or to the job's end."""
        steps, interval = self.config.training.steps, self.options.interval
        while self.step < (until or steps):
            self.streams.follow(Supply(readers={0: 0}), 0, self.step + 1, self.step + 1)
            [rows] = self.streams.read(0, 1)
            self.model(torch.sin(rows * torch.arange(WIDTH))).square().mean().backward()
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedule.step()
            self.streams.advance({0: self.streams.cursor_after(0)})
            self.step += 1
            if self.step < steps and interval and self.step % interval == 0:
                self.save()
        return self if until or self.finished else self.save(Ending.FINISH)

    def save(self, ending=None, fenced=False):
        """Saves the current step, and waits for all that goes on in the background."""
        fields = {"ending": ending, "fenced": fenced} | self.request_fields
        result = self.storage.save(SaveRequest(self.step, (self.step,), **fields))
        self.storage.close()
        self.saves.append((self.step, result.result(timeout=0)))
        return self

    @property
    def failure(self):
        """Why the last save failed, or None."""
        return self.saves[-1][1]

    def digest(self):
        """Returns a digest of the weights and the optimizer's state."""
        tensors = (
            tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            for tensor in self.state.tensors()
        )
        return hashlib.sha256(b"".join(tensors)).hexdigest()

    def learning_rate(self):
        return self.optimizers.optimizers[0].param_groups[0]["lr"]

    def names(self):
        """Lists the checkpoint folder."""
        return sorted(path.name for path in self.folder.iterdir())

    def sent(self, tag):
        """Returns the fields of each message with that tag that it has sent to its agent."""
        return [asdict(each) for each in self.messages if each.__struct_config__.tag == tag]

    def warnings(self):
        return "\n".join(fields["text"] for fields in self.sent("warning"))

    def _open_loader(self, slot):
        workers = self.config.training.dataloader.num_workers
        return ParallelAwareDataloader(range(1000), 0, 1, batch_size=1, num_workers=workers)

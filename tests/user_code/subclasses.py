"""Trainer subclasses for TorchTitan 0.2.2. TRAINER names the one to launch.

Most are mixins, which note what they see after each step. A change that one makes in a single step
is taken back before the test stops the job, since plain TorchTitan's resume would lose it too.
"""

import os
import random
import signal
import sys
from pathlib import Path

import probe
import torch
from observing import observe
from probe_parts import job, row_numbers
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed import utils as dist_utils
from torchtitan.train import Trainer

import titan_elastic

SPIKE_STEP, SPIKE_LIMIT = 6, 20
DICE = random.Random(6)


def whole(weight):
    return weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach()


class Base(Trainer):
    """Saves the attributes that the mixins name."""

    def saved_names(self):
        return [name for each in type(self).__mro__ for name in vars(each).get("saved", ())]

    def state_dict(self):
        return super().state_dict() | {name: getattr(self, name) for name in self.saved_names()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for name in self.saved_names():
            setattr(self, name, state_dict[name])

    @property
    def model(self):
        return self.model_parts[0]

    def over_all_ranks(self, loss):
        return dist_utils.dist_sum(loss.detach(), self.parallel_dims.get_optional_mesh("loss"))

    def spike_factor(self, inputs):
        """The second half of the data set, and so the second of two slots, spikes in one step."""
        is_second_half = row_numbers(inputs)[0] >= self.job_config.probe.rows // 2
        return 10 if self.step == SPIKE_STEP and is_second_half else 1


class SkipsSpikes(Base):
    """Leaves the update out if the whole step's loss is too high."""

    def __init__(self, config):
        super().__init__(config)
        update = self.optimizers.step

        def update_unless_spike():
            self.total = self.over_all_ranks(sum(self.losses))
            if self.total <= SPIKE_LIMIT:
                update()

        self.optimizers.step = update_unless_spike

    def train_step(self, data_iterator):
        self.losses = []
        super().train_step(data_iterator)
        observe("SkipsSpikes", self.step, [self.total, *map(self.over_all_ranks, self.losses)])

    def forward_backward_step(self, *, input_dict, labels, global_valid_tokens):
        loss = super().forward_backward_step(
            input_dict=input_dict,
            labels=labels,
            global_valid_tokens=global_valid_tokens / self.spike_factor(input_dict["input"]),
        )
        self.losses.append(loss.detach())
        return loss


class ShrinksWeights(Base):
    """A renormalisation before the forward pass, which must not run twice."""

    def train_step(self, data_iterator):
        with torch.no_grad():
            self.model.norm.weight.mul_(0.98)
            self.model.output.weight.data *= 0.99
        super().train_step(data_iterator)
        observe("ShrinksWeights", self.step, float(whole(self.model.norm.weight).sum()))


class CountsMicrobatches(Base):
    saved = ("microbatches",)
    microbatches = 0

    def forward_backward_step(self, **arguments):
        self.microbatches += 1
        return super().forward_backward_step(**arguments)

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        observe("CountsMicrobatches", self.step, self.microbatches)


class RateByTokens(Base):
    def train_step(self, data_iterator):
        before = self.ntokens_seen
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.5 + min(1, before / 1000)
        rate = optimizer.param_groups[0]["lr"]
        super().train_step(data_iterator)
        observe("RateByTokens", self.step, [before, self.ntokens_seen, 1000 * rate])


class TightensClipping(Base):
    def train_step(self, data_iterator):
        self.job_config.training.max_norm *= 0.8
        super().train_step(data_iterator)
        observe("TightensClipping", self.step, self.job_config.training.max_norm)

    def state_dict(self):
        return super().state_dict() | {"max_norm": self.job_config.training.max_norm}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.job_config.training.max_norm = state_dict["max_norm"]


class SwapsLoss(Base):
    """Has a lower temperature for a while. The replacement is not there when that begins."""

    usual_loss = None

    def train_step(self, data_iterator):
        if self.step == 2:
            self.usual_loss = usual = self.loss_fn
            self.loss_fn = lambda logits, labels: usual(logits * (1 + self.step / 10), labels)
        if self.step == 12:
            self.loss_fn, self.usual_loss = self.usual_loss, None
        super().train_step(data_iterator)
        observe("SwapsLoss", self.step, int(self.usual_loss is not None))


class FreezesLayer(Base):
    def train_step(self, data_iterator):
        if self.step in (2, 11):
            self.model.layers["0"].attention.requires_grad_(self.step == 11)
        super().train_step(data_iterator)
        frozen = sum(not each.requires_grad for each in self.model.parameters())
        observe("FreezesLayer", self.step, frozen)


class ThawsLayer(Base):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers["1"].feed_forward.requires_grad_(False)

    def train_step(self, data_iterator):
        layer = self.model.layers["1"].feed_forward.requires_grad_(5 <= self.step < 12)
        super().train_step(data_iterator)
        observe("ThawsLayer", self.step, float(whole(layer.w1.weight).abs().sum()))


class WarmsUpLength(Base):
    def train_step(self, data_iterator):
        length, lengths = min(32, 8 + 2 * self.step), []

        def shortened():
            for inputs, labels in data_iterator:
                lengths.append(int((labels[:, :length] != IGNORE_INDEX).sum()))
                yield {"input": inputs["input"][:, :length]}, labels[:, :length]

        super().train_step(shortened())
        observe("WarmsUpLength", self.step, lengths)


class ThrowsDice(Base):
    """Scales a layer's output by a number that is drawn once in each step, for all ranks."""

    def __init__(self, config):
        super().__init__(config)
        self.dice, self.scale = random.Random(5), 1.0
        self.model.layers["1"].attention.register_forward_hook(lambda *call: call[2] * self.scale)

    def train_step(self, data_iterator):
        self.scale = self.dice.uniform(0.5, 2) + DICE.random() / 10
        super().train_step(data_iterator)
        observe("ThrowsDice", self.step, self.scale)

    def state_dict(self):
        return super().state_dict() | {"dice": self.dice.getstate()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.dice.setstate(state_dict["dice"])


class ClampsGradients(Base):
    """Clamps by value after the step's last backward pass, which is not linear."""

    def train_step(self, data_iterator):
        self.left = self.gradient_accumulation_steps
        super().train_step(data_iterator)
        observe("ClampsGradients", self.step, self.left)

    def forward_backward_step(self, **arguments):
        loss = super().forward_backward_step(**arguments)
        self.left -= 1
        if not self.left:
            self.model.output.weight.grad.clamp_(-2e-3, 2e-3)
        return loss


class KeepsAverages(Base):
    """Moves a large tensor, which it saves, and a teacher, which it does not, in place."""

    saved = ("average",)

    def __init__(self, config):
        super().__init__(config)
        self.average, self.teacher = torch.zeros(300_000), torch.nn.LayerNorm(32)
        self.teacher.register_buffer("updates", torch.zeros(()))

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        weight = whole(self.model.norm.weight)
        self.average.lerp_(weight.sum(), 0.1)
        self.teacher.weight.data.lerp_(weight, 1 / self.teacher.updates.add_(1))
        if self.step >= 12:
            self.teacher.reset_parameters()
        sums = self.average[0].item(), self.teacher.weight.sum().item()
        observe("KeepsAverages", self.step, sums)


class StopsAtBudget(Base):
    def should_continue_training(self):
        observe("StopsAtBudget", self.step, self.ntokens_seen)
        return self.ntokens_seen < 16 * 128

    def close(self):
        if self.ntokens_seen >= 16 * 128:
            observe("close", self.step, self.ntokens_seen)
        super().close()


class Wrappers(
    StopsAtBudget,
    ShrinksWeights,
    CountsMicrobatches,
    RateByTokens,
    TightensClipping,
    SwapsLoss,
    FreezesLayer,
    ThawsLayer,
    WarmsUpLength,
    ThrowsDice,
    ClampsGradients,
    KeepsAverages,
    SkipsSpikes,
):
    pass


class CopiedMicrobatch(Base):
    """A copy of TorchTitan's method, with a z-loss. It keeps figures for the log, and counts."""

    saved = ("passes",)
    passes = 0

    def forward_backward_step(self, *, input_dict, labels, global_valid_tokens):
        inputs, labels, _, _ = self.post_dataloading_process(input_dict, labels)
        logits = self.model(inputs)
        z_loss = 1e-3 * (1 + self.passes % 3) * logits.logsumexp(-1).square().sum()
        loss = (self.loss_fn(logits, labels) + z_loss) / global_valid_tokens
        loss = loss * self.spike_factor(inputs)
        loss.backward()
        self.passes += 1
        self.kept_loss, self.z_loss = loss.detach(), z_loss.detach()
        return loss


class CopiedStep(Base):
    """A copy of TorchTitan's method, which skips the update by the loss that it has kept."""

    def train_step(self, data_iterator):
        self.optimizers.zero_grad()
        inputs, labels = next(data_iterator)
        mesh = self.parallel_dims.get_optional_mesh("batch")
        tokens = dist_utils.dist_sum((labels != IGNORE_INDEX).sum(), mesh)
        loss = self.forward_backward_step(
            input_dict=inputs, labels=labels, global_valid_tokens=tokens
        )
        norm = dist_utils.clip_grad_norm_(list(self.model.parameters()), 1.0, foreach=True)
        if self.should_update():
            self.optimizers.step()
        self.lr_schedulers.step()
        total = self.over_all_ranks(loss)
        self.metrics_processor.should_log(self.step)
        self.metrics_processor.log(self.step, total, total, norm.item())
        observe("CopiedStep", self.step, total)
        observe("CopiedMicrobatch", self.step, [self.passes, float(self.z_loss)])

    def should_update(self):
        return self.over_all_ranks(self.kept_loss) <= SPIKE_LIMIT


class MasksByStep(Base):
    """A curriculum in the generator, which also counts its rows."""

    saved = ("rows",)
    rows = 0

    def batch_generator(self, data_iterable):
        for inputs, labels in super().batch_generator(data_iterable):
            self.rows += len(labels)
            yield inputs, labels.index_fill(1, torch.arange(self.step % 7), IGNORE_INDEX)

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        observe("MasksByStep", self.step, self.rows)


class CorruptsInputs(Base):
    saved = ("processed",)
    processed = 0

    def post_dataloading_process(self, input_dict, labels):
        self.processed += 1
        input_dict["input"][:, 8 + self.processed] += 1
        return super().post_dataloading_process(input_dict, labels)

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        observe("CorruptsInputs", self.step, self.processed)


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state_dict):
        self.value.copy_(state_dict["value"])


class AddsToCheckpoints(Base):
    def __init__(self, config):
        super().__init__(config)
        self.checkpointer.states["average"] = Average()

    def train_step(self, data_iterator):
        super().train_step(data_iterator)
        average = self.checkpointer.states["average"].value
        average.lerp_(whole(self.model.norm.weight).sum(), 0.5)
        observe("AddsToCheckpoints", self.step, float(average))


class OwnLoop(Base):
    """Never asks `should_continue_training`, and changes the model between two steps."""

    def train(self):
        probe.train_with_gates(self, OwnLoop.loop)

    def loop(self):
        self.checkpointer.load(step=self.job_config.checkpoint.load_step)
        batches = self.batch_generator(self.dataloader)
        while self.step < self.job_config.training.steps:
            self.step += 1
            self.gc_handler.run(self.step)
            self.model.norm.eps = 1e-2 * self.step
            self.train_step(batches)
            observe("OwnLoop", self.step, self.model.norm.eps)
            self.checkpointer.save(curr_step=self.step)
            if self.validator.should_validate(self.step):
                self.validator.validate(self.model_parts, self.step)


class Copies(OwnLoop, AddsToCheckpoints, MasksByStep, CorruptsInputs, CopiedStep, CopiedMicrobatch):
    pass


class RampsBatch(ShrinksWeights):
    def train_step(self, data_iterator):
        self.gradient_accumulation_steps = min(4, 1 + self.step // 4)
        super().train_step(data_iterator)

    def close(self):
        observe("close", self.step, self.ntokens_seen)
        super().close()


class DecidesByOneSlot(ShrinksWeights, CopiedStep, CopiedMicrobatch):
    def should_update(self):
        return self.step < 4 or self.over_all_ranks(self.z_loss) < 1e9


class LogsOwnFigure(Base):
    """After the optimizer's step, it reads a figure that its own forward pass has kept."""

    def forward_backward_step(self, *, input_dict, labels, global_valid_tokens):
        logits = self.model(input_dict["input"])
        loss = self.loss_fn(logits, labels) / global_valid_tokens
        loss.backward()
        self.largest = logits.detach().max()
        return loss

    def train_step(self, data_iterator):
        self.optimizers.zero_grad()
        batches = [next(data_iterator) for _ in range(self.gradient_accumulation_steps)]
        tokens = sum((labels != IGNORE_INDEX).sum() for _, labels in batches)
        tokens = dist_utils.dist_sum(tokens, self.parallel_dims.get_optional_mesh("batch"))
        for inputs, labels in batches:
            self.forward_backward_step(input_dict=inputs, labels=labels, global_valid_tokens=tokens)
        dist_utils.clip_grad_norm_(list(self.model.parameters()), 1.0, foreach=True)
        self.optimizers.step()
        observe("LogsOwnFigure", self.step, float(self.largest))
        self.lr_schedulers.step()


class DiesTwice(SwapsLoss, FreezesLayer):
    """Replica 0 dies in a validation, and later all replicas die in the same step."""

    def __init__(self, config):
        super().__init__(config)
        self.model.register_forward_pre_hook(self.before_forward)

    def before_forward(self, model, inputs):
        section = job.config.fault_tolerance
        if not model.training:
            observe("validated", self.step, section.replica_id)
        is_due = self.step == 10 if model.training else (self.step, section.replica_id) == (4, 0)
        marker = Path(job.config.job.dump_folder, f"died-{self.step}-{section.replica_id}")
        if section.enable and is_due and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(titan_elastic.launch(globals()[os.environ["TRAINER"]]))

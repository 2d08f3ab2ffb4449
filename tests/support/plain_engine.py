"""A second framework for `replica/`: two linear layers in plain PyTorch, with no TorchTitan.

The loss is the squared error of each row, and a row counts as one token. Some rows are not valid,
so that the slots of a step differ in weight.
"""

import copy
from concurrent.futures import Future

import torch

from titan_elastic.protocol.messages import Ending
from titan_elastic.replica.data.source import DataSource
from titan_elastic.replica.engine import BackwardResult, OptimizerFigures, PassTotals
from titan_elastic.replica.state import TrainingState
from titan_elastic.replica.storage import LoadedCheckpoint, SaveFailure
from titan_elastic.replica.tensors import shaped_like, take_gradient

ROWS, WIDTH = 4, 8


def batch_at(slot, position):
    """Returns the inputs, the targets and the mask of valid rows at that place in a stream."""
    dice = torch.Generator().manual_seed(1000 * slot + position)
    inputs = torch.randn(ROWS, WIDTH, generator=dice)
    return inputs, inputs.sum(1).sin(), torch.arange(ROWS) >= (slot + position) % 3


def summed_loss(model, batch):
    device = next(model.parameters()).device
    inputs, targets, is_valid = (each.to(device, non_blocking=True) for each in batch)
    return ((model(inputs).squeeze(1) - targets) * is_valid).square().sum()


def valid_rows(batches):
    return sum(int(is_valid.sum()) for _, _, is_valid in batches)


def build(seed, device="cpu", shard=None):
    """Returns a model, its optimizer and its schedule. SGD shows a wrong scale, unlike Adam."""
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1)
    model, dice = torch.nn.Sequential(*layers), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():  # Threads share the global generator.
        torch.nn.init.normal_(parameter, std=0.3, generator=dice)
    model.to(device)
    if shard:
        shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Loader:
    """One slot's endless stream."""

    def __init__(self, slot):
        self.slot, self.position = slot, 0

    def __iter__(self):
        while True:
            self.position += 1
            yield batch_at(self.slot, self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state_dict):
        self.position = state_dict["position"]


class PlainEngine:
    """Implements `LocalStepEngine`."""

    counters = frozen_parameters = ()

    def __init__(self, seed, device="cpu", shard=None):
        self.device = torch.device(device)
        self.model, self.optimizer, self.schedule = build(seed, device, shard)
        self.parameter_names, self.parameters = zip(*self.model.named_parameters(), strict=True)
        self.averaged_buffers = {}
        self.state = TrainingState(self.parameters, [self.optimizer], {"schedule": self.schedule})
        # The `StepStats` of each commit.
        self.log = []
        self._local_loss_sum = 0.0
        self.data, self.reader_server = DataSource(Loader), None

    def seed_key(self, slot):
        return (slot,)

    def generators(self):
        return [each for each in vars(self.model).values() if isinstance(each, torch.Generator)]

    def count_divisors(self, batches):
        return ()

    def count_loading_time(self, seconds):
        pass

    def warm_up(self, batch):
        self._backward([batch], 1)
        self.clean_up()

    def warm_up_optimizer(self):
        """Ruins the weights, as the interface allows."""
        for parameter in self.parameters:
            parameter.detach().fill_(torch.nan)

    def forward_backward(self, step, batches, normaliser, before_microbatch):
        loss_sum = 0.0
        for index, batch in enumerate(batches):
            before_microbatch(index)
            loss_sum += self._backward([batch], normaliser)
        gradients = [take_gradient(parameter) for parameter in self.parameters]
        return BackwardResult(gradients, [], self._totals(batches, loss_sum))

    def optimizer_step(self, gradients, counts, stats):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = shaped_like(parameter, gradient)
        self._step()
        self.log.append(stats)

    def optimizer_figures(self):
        return OptimizerFigures()

    def clean_up(self):
        self.optimizer.zero_grad()

    def validates_after(self, step):
        return False

    def local_step(self, step, batches):
        self._local_loss_sum += self._backward(batches, valid_rows(batches))
        self._step()

    def end_local_steps(self, batches):
        loss_sum, self._local_loss_sum = self._local_loss_sum, 0.0
        return self._totals(batches, loss_sum)

    def schedule_state(self):
        return copy.deepcopy(self.schedule.state_dict())

    def rewind_schedule(self, step, schedule_state):
        self.schedule.load_state_dict(schedule_state)
        [self.optimizer.param_groups[0]["lr"]] = self.schedule.get_last_lr()

    def commit_local_steps(self, stats, were_taken_here):
        if not were_taken_here:
            for _ in range(stats.previous_step, stats.step):
                self._step()  # With no gradients, only the schedule moves.
        self.log.append(stats)

    def _backward(self, batches, normaliser):
        """Adds the batches' gradients to the parameters', and returns their summed loss."""
        loss_sum = sum(summed_loss(self.model, batch) for batch in batches)
        (loss_sum / normaliser).backward()
        return loss_sum.item()

    def _step(self):
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()

    def _totals(self, batches, loss_sum):
        valid = valid_rows(batches)
        return PassTotals(ROWS * len(batches), valid, loss_sum, loss_sum / valid)


class MemoryStorage:
    """Implements `Storage` on a dict that the replicas share. It saves in the foreground."""

    def __init__(self, checkpoints, algorithm):
        self._checkpoints, self._state = checkpoints, algorithm.state

    def wait_for_staging(self):
        """Returns at once, since no save outlasts its call."""

    def wait_unless_down(self, step):
        """The same."""

    def ignore_past_rollbacks(self):
        """Does nothing, since these jobs have no faulty devices."""

    def loadable_step(self):
        return max(self._checkpoints, default=None)

    def oldest_step(self):
        return min(self._checkpoints, default=None)

    def load(self, step):
        loaded, description, tensors = copy.deepcopy(self._checkpoints[step])
        self._state.prepare(description)
        for tensor, values in zip(self._state.tensors(), tensors, strict=True):
            tensor.copy_(values)
        return loaded

    def save(self, request):
        result = Future()
        result.set_result(self._write(request))
        return result

    def _write(self, request):
        step = request.step
        loaded = LoadedCheckpoint(step, request.positions, is_final=request.ending is Ending.FINISH)
        checkpoint = copy.deepcopy((loaded, self._state.describe(), self._state.tensors()))
        try:
            if not request.fenced:
                request.before_publishing(step)
        except OSError as error:
            return SaveFailure(str(error), is_disk_error=True)
        if not (request.fenced and step in self._checkpoints):
            self._checkpoints[step] = checkpoint
        return None

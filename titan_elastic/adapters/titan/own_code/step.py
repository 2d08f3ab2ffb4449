"""Lets a user's own training step take effect once, although it is called for every pass too.

A pass is a *trial*. It gives the slot's gradient, and all else that it has changed is undone. The
call that commits is the real one, and is the same on every replica: it gets the first slot's
batches, and the losses and the gradient of the whole step.

A *call* here is one of the method that runs the forward and backward passes. In the commit, a
user's version of that method is handled in one of three ways:

- If it only wraps TorchTitan's, it runs, and TorchTitan's hands over the results.
- Otherwise it is left out, and what it has changed in the first slot's trial is copied.
- If not all can be copied, it first runs in full, and its gradient is thrown away.
"""

import contextlib
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from itertools import accumulate, cycle, islice
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from titan_elastic.adapters.titan.own_code import pickling
from titan_elastic.adapters.titan.own_code.generator import make_changes
from titan_elastic.adapters.titan.own_code.snapshot import Change, Scope, TrainerSnapshot
from titan_elastic.adapters.titan.own_code.writes import Conduct, WriteWatch
from titan_elastic.adapters.titan.swap import swapped
from titan_elastic.compat.dtensor import local
from titan_elastic.protocol.digest import digest
from titan_elastic.replica.comm.intra_replica import IntraReplicaGroup
from titan_elastic.replica.engine import Batch, CannotTrain, Note, StepStats

# The changes of one call are sent to every replica in every step.
_MOST_BYTES = 1 << 20
FIXED_ACCUMULATION = (
    "The replicas share a step out beforehand, so gradient_accumulation_steps cannot change. To "
    "change the batch size, set fault_tolerance.batch_ramp"
)


class _Refused(BaseException):
    """Leaves the user's `train_step`, past its `except Exception`."""


@dataclass
class OwnStep:
    """The user's step, and the trainer that it works on."""

    scope: Scope
    # The names of the user's methods, for messages.
    methods: str
    # TorchTitan's class, and the name of its method that runs the forward and backward passes.
    titans_method: tuple[type, str]
    # Whether the user's code replaces that method, and whether some of it is called by that.
    replaces_method: bool
    is_inside_method: bool
    # Takes the method's result apart into the loss and the rest, and puts one together.
    split: Callable[[Any], tuple[torch.Tensor, Any]]
    join: Callable[[torch.Tensor, Any], Any]
    # The batches that a data rank has in the step in hand.
    batches: int
    model_parts: Sequence[torch.nn.Module]
    optimizers: Any
    schedulers: Iterable[Any]
    device: torch.device
    intra_replica: IntraReplicaGroup
    # The one under way, if any.
    attempts: list["_Attempt"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for part in self.model_parts:
            part.register_forward_pre_hook(self._before_model, prepend=True)
            part.register_forward_hook(self._after_model, always_call=True)

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        return self.attempts[0].watch.paused() if self.attempts else contextlib.nullcontext()

    @torch.compiler.disable
    def _before_model(self, *_: Any) -> None:
        for attempt in self.attempts:
            attempt.enter_model()

    @torch.compiler.disable
    def _after_model(self, *_: Any) -> None:
        for attempt in self.attempts:
            attempt.in_model.pop().close()


@dataclass
class _Call:
    """What one rank has seen in a call of a trial."""

    # The losses that the user's method and TorchTitan's have returned, times the normaliser.
    loss_sum: float = 0.0
    titans_loss_sum: float = 0.0
    # These three are the same on all ranks of the replica.
    only_wraps: bool = True
    can_be_copied: bool = True
    course: tuple[int, bool] = (0, False)
    # By attribute, a digest of what the call has made of it.
    digests: dict[str, str] = field(default_factory=dict)


class _Attempt:
    """One call of the user's `train_step`."""

    def __init__(self, own: OwnStep, batches: Sequence[Batch]) -> None:
        self._own = own
        self._start = TrainerSnapshot(own.scope)
        self.watch = WriteWatch(partial(self._state, batches))
        self.in_model: list[contextlib.ExitStack] = []
        self.drawn: list[Batch] = []
        self._computed = 0

    def items(self, batches: Sequence[Batch], items_of: Callable[[Batch], Any]) -> Iterator[Any]:
        """Returns the data iterator for the user's step, which has a step's worth of batches."""
        for batch in islice(cycle(batches), self._own.batches):
            self.drawn.append(batch)
            with self.watch.paused():
                make_changes(batch, self._start, self._own.device)
            yield from items_of(batch)
        self._refuse_count("asks for more batches")

    def enter_model(self) -> None:
        self.watch.conduct.computes |= not self.watch.is_in_titans_code
        self.watch.forget_gradients()
        self.in_model.append(stack := contextlib.ExitStack())
        stack.enter_context(self.watch.paused())

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._own.attempts.append(self)
        hook = register_optimizer_step_pre_hook(self.before_update)
        try:
            with self.watch:
                yield
        except _Refused as refusal:
            raise self._error(str(refusal)) from None
        finally:
            hook.remove()
            self._own.attempts.clear()

    def before_update(self, *_: Any) -> None:
        """Is called before each optimizer's step, or in place of one that is left out."""
        raise NotImplementedError

    def _undo(self) -> None:
        self.watch.undo_state()
        self._start.restore()

    def _state(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        moments = [list(optimizer.state.values()) for optimizer in self._own.optimizers]
        # A batch may be used again, as for an audit.
        items = [item for batch in batches for item in batch]
        items += [getattr(x, f.name) for x in items if is_dataclass(x) for f in fields(x)]
        others = filter(torch.is_tensor, tree_leaves([moments, items]))
        return [*self._start.tensors, *others]

    def _error(self, problem: str) -> CannotTrain:
        return CannotTrain(f"the trainer's own {self._own.methods} {problem}")

    def _refuse_count(self, what: str) -> NoReturn:
        batches = self._own.batches
        raise _Refused(f"{what} than the {batches} of a data rank's step. {FIXED_ACCUMULATION}")


class Trial(_Attempt):
    """A pass. It is left by an exception once `batches` are computed."""

    def __init__(self, own: OwnStep, batches: Sequence[Batch], normaliser: float) -> None:
        super().__init__(own, batches)
        self._wanted, self._normaliser = len(batches), normaliser
        self._pickled_batches = _pickled(batches)
        self._snapshot = self._start
        self._calls: list[_Call] = []
        self._conducts: list[Conduct] = []
        # For each call, its pickled changes and the rest of its result.
        self._copies: list[tuple[bytes, bytes]] = []
        self._losses: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.note: Note | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the user's `train_step`. It raises CannotTrain, on all ranks or on none."""
        try:
            with self._running():
                yield
                if self._computed < self._wanted:
                    self._refuse_count("computes fewer batches")
            self._conclude()
        finally:
            self._undo()
            self.watch.stop()

    def call(self, method: Callable[[], Any], batches: int) -> Any:
        """Makes a call that computes that many batches, and returns its result."""
        own, watch, call = self._own, self.watch, _Call()
        self._computed += batches
        with watch.paused():
            if self._snapshot.changes():
                self._snapshot = TrainerSnapshot(own.scope)
        watch.conduct = conduct = Conduct()
        watch.forget_gradients()
        titans_class, name = own.titans_method
        results: list[Any] = []
        titans = partial(self._call_titans, getattr(titans_class, name), call, results)
        with swapped(titans_class, name, lambda *args, **named: titans(*args, **named)):
            result = method()
        watch.conduct = Conduct()
        with watch.paused():
            loss, rest = own.split(result)
            call.only_wraps &= len(results) == 1 and not conduct.computes
            call.can_be_copied = not conduct.writes_state
            if (own.is_inside_method or not call.only_wraps) and own.scope.has_steered():
                call.only_wraps = call.can_be_copied = False  # Or the commit would not steer.
            call.course = len(results) + conduct.backward_passes, conduct.writes_gradients
            inner = own.split(results[0])[0] if results else loss
            self._losses.append((local(loss).sum().double(), local(inner).sum().double()))
            self._copies.append((self._pickle_changes(call), self._pickle_rest(rest)))
        self._calls.append(call)
        self._conducts.append(conduct)
        return result

    def valid_tokens(self, passed: Sequence[float], counts: Sequence[int], copies: int) -> int:
        """Returns this rank's share of the count by which the user's step has the loss divided.

        The calls were given `passed`. `counts` are this rank's ways to count, and `copies` ranks
        have the same rows.
        """
        by_rank = self._own.intra_replica.gather(*counts)
        for count, of_ranks in zip(counts, by_rank, strict=True):
            if all(math.isclose(each, sum(of_ranks) / copies, rel_tol=1e-6) for each in passed):
                return count
        raise self._error(
            "has the loss divided by something else than the valid tokens of the step's batches, "
            "which no replica can know for the whole job. Scale the loss itself instead"
        )

    def _call_titans(
        self, method: Any, call: _Call, results: list[Any], *args: Any, **named: Any
    ) -> Any:
        own, watch = self._own, self.watch
        with watch.paused():
            before = self._snapshot
            if own.replaces_method and before.changes():
                before = TrainerSnapshot(own.scope)
        had_written, watch.conduct.writes_state = watch.conduct.writes_state, False
        watch.is_in_titans_code = True
        watch.forget_gradients()
        with contextlib.nullcontext() if own.is_inside_method else watch.paused():
            results.append(method(*args, **named))
        watch.is_in_titans_code = False
        with watch.paused():  # Hooks or a loss function may have left something for the wrapper.
            has_left = watch.conduct.writes_state or before.changes() or own.scope.keep_tensors
            call.only_wraps &= not has_left
        watch.conduct.writes_state |= had_written
        watch.protects_gradients = self._computed >= self._wanted
        return results[-1]

    def _pickle_changes(self, call: _Call) -> bytes:
        if not (changes := self._snapshot.changes()):
            return b""
        losses = _telling_losses([float(each) for each, _ in self._losses])
        pickled = partial(
            pickling.dumps, snapshot=self._snapshot, most_bytes=_MOST_BYTES, losses=losses
        )
        for each in changes:
            with contextlib.suppress(pickling.NotPicklable):
                call.digests[each.name] = digest(pickled([each]).hex())
        call.can_be_copied &= len(call.digests) == len(changes)
        try:
            return pickled([each for each in changes if each.name in call.digests])
        except pickling.NotPicklable:  # Together they are too large.
            call.can_be_copied = False
            return b""

    def _pickle_rest(self, rest: Any) -> bytes:
        with contextlib.suppress(pickling.NotPicklable):
            return pickling.dumps([Change((), None, rest)] * bool(rest), self._start, _MOST_BYTES)
        return b""

    def _conclude(self) -> None:
        own = self._own
        own_flags = [
            flag
            for call, conduct in zip(self._calls, self._conducts, strict=True)
            for flag in (
                call.only_wraps,
                call.can_be_copied,
                *call.course,
                conduct.acts_on_gradients,
            )
        ]
        by_rank = iter(own.intra_replica.gather(*own_flags))
        for call, losses in zip(self._calls, self._losses, strict=True):
            call.only_wraps, call.can_be_copied = all(next(by_rank)), all(next(by_rank))
            call.course = int(max(next(by_rank))), any(next(by_rank))
            call.loss_sum, call.titans_loss_sum = (float(x) * self._normaliser for x in losses)
            is_repeated = call is self._calls[-1] and call.only_wraps
            if any(next(by_rank)) and not is_repeated:
                raise self._error(
                    "changes weights or gradients by the values of a gradient that has only one "
                    "slot's rows. Do that in train_step, after the last microbatch"
                )
            if is_repeated:  # The commit does it, to the whole step's gradient.
                self.watch.undo_gradients()
        if len(self.drawn) < self._wanted:
            raise self._error("computes more microbatches than it takes from its data iterator")
        self.note = Note(
            of_each=pickle.dumps(self._calls),
            of_first=pickle.dumps((self._pickled_batches, self._copies)),
        )

    def before_update(self, *_: Any) -> NoReturn:
        if self._computed:
            self._refuse_count("steps an optimizer after fewer batches")
        raise _Refused(
            f"steps an optimizer before it has called {self._own.titans_method[1]}, which is "
            "where the replicas add up their gradients"
        )


class CommitAttempt(_Attempt):
    """The call that applies a step. `set_gradients` puts the whole step's on the parameters."""

    def __init__(
        self, own: OwnStep, stats: StepStats, any_batch: Batch, set_gradients: Callable[[], None]
    ) -> None:
        self._slots: list[list[_Call]] = [pickle.loads(note.of_each) for note in stats.notes]
        pickled_batches, self._copies = pickle.loads(stats.notes[0].of_first)
        self.batches = pickle.loads(pickled_batches) or [any_batch] * own.batches
        super().__init__(own, self.batches)
        self._valid_tokens, self._set_gradients = stats.valid_tokens, set_gradients
        self._losses: list[float] = []
        # The attributes that differ between the slots, and those of them that have been read.
        self._of_one_slot: set[str] = set()
        self._read: dict[str, bool] = {}
        self._reads = contextlib.ExitStack()
        self.has_updated = False

    @contextlib.contextmanager
    def running(self, has_counted_step: Callable[[], bool]) -> Iterator[None]:
        """Surrounds the user's `train_step`. If it raises CannotTrain, nothing has changed."""
        try:
            with self._running(), self._reads:
                yield
                if not self.has_updated:
                    self._check()
                    if not has_counted_step():
                        raise _Refused("ends without counting the step")
        except CannotTrain as error:
            if self.has_updated:
                raise RuntimeError(f"{error} (after its optimizer step)") from None
            self._undo()
            raise
        finally:
            self.watch.stop()

    def call(self, method: Callable[[], Any], batches: int) -> Any:
        """Stands in for a call that would compute that many batches."""
        own, watch, index = self._own, self.watch, len(self._losses)
        self._computed += batches
        if self._computed > own.batches or any(len(each) <= index for each in self._slots):
            self._refuse_count("computes more batches")
        calls = [each[index] for each in self._slots]
        self._losses.append(sum(each.loss_sum for each in calls) / self._valid_tokens)
        only_wraps = all(each.only_wraps for each in calls)
        is_repeated = only_wraps and self._computed == own.batches
        has_gradient_writes = any(each.course[1] for each in calls)
        if not is_repeated and (
            len({each.course for each in calls}) > 1
            or (has_gradient_writes and len({each.only_wraps for each in calls}) > 1)
        ):
            self._refuse_course()
        if only_wraps:
            return self._replay(method, calls, is_repeated)
        with watch.paused():
            snapshot = TrainerSnapshot(own.scope) if self._copies[index][0] else None
        if not all(each.can_be_copied for each in calls):
            with watch.paused():
                watch.undo_gradients()
                own.optimizers.zero_grad()
            watch.protects_gradients = False
            method()
            with watch.paused():
                own.optimizers.zero_grad()
        if snapshot:  # Also after such a run, which has left the first slot's losses.
            with watch.paused():
                self._copy(snapshot, self._copies[index][0], calls)
        return self._hand_over(self._losses[-1])

    def _replay(self, method: Callable[[], Any], calls: list[_Call], is_last: bool) -> Any:
        loss, handed = sum(each.titans_loss_sum for each in calls) / self._valid_tokens, []

        def hand_over(*_: Any, **__: Any) -> Any:
            handed.append(self._hand_over(loss))
            return handed[-1]

        self.watch.conduct.writes_gradients = False
        with swapped(*self._own.titans_method, hand_over):
            result = method()
        if len(handed) != 1:
            self._refuse_course()
        if not is_last and self.watch.conduct.writes_gradients and not calls[0].course[1]:
            self._refuse_course()
        return result

    def _hand_over(self, loss: float) -> Any:
        """Until the last call, the gradients are only lent: the trials have done the changes."""
        own, watch = self._own, self.watch
        watch.undo_gradients()
        watch.protects_gradients = self._computed < own.batches
        with watch.paused():
            self._set_gradients()
            rest = pickling.loads(self._copies[len(self._losses) - 1][1], self._start, own.device)
            return own.join(torch.tensor(loss, device=own.device), rest[0].value if rest else None)

    def _copy(self, snapshot: TrainerSnapshot, payload: bytes, calls: list[_Call]) -> None:
        losses = _telling_losses(self._losses)
        changes = pickling.loads(payload, snapshot, self._own.device, losses)
        snapshot.apply(changes)
        for change in changes:
            if len({each.digests.get(change.name) for each in calls}) > 1:
                self._watch_reads(change, snapshot)

    def _watch_reads(self, change: Change, snapshot: TrainerSnapshot) -> None:
        """Notes it if the attribute of the trainer or its engine that has the change is read."""
        keys = (*change.path, change.key)
        depth = int(keys[0] == "engine")
        owner, name = snapshot.objects[keys[:depth]], keys[depth]
        titans = self._own.titans_method[0].__annotations__
        if change.name in self._of_one_slot or name in titans or not isinstance(name, str):
            return
        self._of_one_slot.add(change.name)
        has_tensors = any(map(torch.is_tensor, tree_leaves(change.value)))
        steps_before = self._schedule_steps()

        def read(holder: Any) -> Any:
            # If the update is left out, the schedule's step shows that this has been decided.
            if self._schedule_steps() == steps_before:
                self.watch.conduct.unwraps &= bool(self._read)
                self._read[name] = has_tensors
            return vars(holder)[name]

        def write(holder: Any, value: Any) -> None:
            vars(holder)[name] = value

        self._reads.enter_context(swapped(type(owner), name, property(read, write), create=True))

    def _schedule_steps(self) -> list[int]:
        return [each.last_epoch for each in self._own.schedulers]

    def before_update(self, *_: Any) -> None:
        if not self.has_updated:
            self._check()
            self.has_updated = True
            self.watch.stop()

    def _check(self) -> None:
        self._reads.close()
        if self._computed < self._own.batches:
            self._refuse_count("computes fewer batches")
        # A tensor that is only kept, as for the log, decides nothing.
        unwraps = self.watch.conduct.unwraps
        used = [name for name, has_tensors in self._read.items() if unwraps or not has_tensors]
        if all(call.only_wraps for calls in self._slots for call in calls):
            return
        with self.watch.paused():
            if self._own.intra_replica.all(not used):
                return
        raise _Refused(
            f"reads {' and '.join(used) or 'an attribute'} before the optimizer step, but that has "
            "a figure of one slot's rows, which no collective of a replica adds up over the job. "
            f"Use the loss that {self._own.titans_method[1]} returns, or read it after the step"
        )

    def _refuse_course(self) -> NoReturn:
        raise _Refused(
            "runs a backward pass, or changes gradients, for some slots of a step and not for "
            "others. Decide that in train_step, after the last microbatch"
        )


def _telling_losses(losses: Sequence[float]) -> list[float]:
    """Returns the figures that a user may keep of the calls so far: each loss, and their sums."""
    return [*losses, *accumulate(losses)]


def _pickled(batches: Sequence[Batch]) -> bytes:
    try:
        return pickle.dumps(list(batches))
    except (pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(None)

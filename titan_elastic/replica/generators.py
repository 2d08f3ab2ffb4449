"""Makes the generator objects of a user's own code part of the state (promises 4 and 9).

In plain training each data rank has its own, which goes on from one microbatch to the next. So here
each slot has a state for each of them. A pass starts from that, and the commit shares where it
ended. Those whose first state the replicas do not share are seeded for each work unit instead.
"""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy
import torch

from titan_elastic.protocol.digest import digest_number
from titan_elastic.protocol.messages import SharedSettings

KINDS = (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)
# Nobody types so large a seed. It has come from the operating system.
_LARGEST_CHOSEN_SEED = 1 << 48
# The bytes for a state in the table that a commit adds up: a Mersenne Twister's, and any other's.
_LARGE_ROOM, _SMALL_ROOM = 8192, 1024
_LENGTH_BYTES = 2

# One for each generator.
States = list[bytes]


class OwnGenerators:
    """Every method must be called on all ranks, but none uses a collective."""

    def __init__(
        self, find: Callable[[], Sequence[Any]], settings: SharedSettings, can_keep: bool
    ) -> None:
        """Make it before the first pass. Without `can_keep`, all generators are seeded."""
        self._find, self._settings = find, settings
        self.kept = [each for each in find() if can_keep and not _is_unseeded(each)]
        self._seeded: list[tuple[Any, int | None]] = []
        self._look_for_more()
        self._first = self._live()
        self._rooms = [_LARGE_ROOM if len(s) > _SMALL_ROOM else _SMALL_ROOM for s in self._first]
        # The states after the last commit. Between passes the generators have those of slot 0.
        self._by_slot = [list(self._first) for _ in range(settings.group_size)]
        self._are_drawn_from = False
        self._starts: dict[int, States] = {}
        self._ends: dict[int, States] = {}
        self._unit: int | None = None
        # The states after what a user's `train_step` has drawn before the pass's only unit.
        self._drawn_early: States = []
        self._passes = 0

    @property
    def are_in_use(self) -> bool:
        """Returns False for as long as they seem to be for the initial weights only."""
        return self._are_drawn_from or self._by_slot[0] != self._first

    def lacking_starts(self, units: Sequence[int]) -> list[int]:
        """Returns those units of a pass that begin where a unit outside it has ended."""
        size = self._settings.units_per_slot
        return [unit for unit in units if unit % size and unit - 1 not in units]

    @contextmanager
    def in_a_pass(self, slot: int, starts: Mapping[int, States]) -> Iterator[dict[int, States]]:
        """Leaves the generators as they were. It yields a record of where each unit has ended.

        `starts` has the states for the `lacking_starts`.
        """
        self._follow_other_draws()
        self._set(self._by_slot[slot])  # Now, since a user's `train_step` may draw first.
        self._starts, self._ends = dict(starts), {}
        try:
            yield self._ends
            if self._unit is not None:
                self._ends[self._unit] = self._live()
            self._are_drawn_from |= self._live() != self._by_slot[0]
        finally:
            self._unit = None
            self._set(self._by_slot[0])
        self._passes += 1
        if self._passes == 1:  # A model may make one only when it knows its device.
            self._look_for_more()

    def begin_unit(self, unit: int, seed: int, ranks_seed: int) -> None:
        """`seed` is the same on all ranks, since they may have to draw alike, as for LayerDrop."""
        if unit == self._unit:
            return
        if self._unit is not None:
            self._ends[self._unit] = self._live()
        self._drawn_early = self._live() if self._unit is None and unit not in self._starts else []
        self._unit = unit
        if unit in self._starts:
            self._set(self._starts[unit])
        for number, (generator, own_seed) in enumerate(self._seeded):
            _seed(generator, digest_number(number, own_seed or 0, seed if own_seed else ranks_seed))

    def empty_table(self) -> torch.Tensor:
        """Returns room for the states of all slots, as bytes in numbers that can be added up."""
        width = sum(_LENGTH_BYTES + room for room in self._rooms)
        return torch.zeros(self._settings.group_size, width, dtype=torch.float32, device="cpu")

    def table(self, step: int) -> torch.Tensor:
        """Call it at the end of a pass of that step. Only a slot's last unit fills its row in."""
        table, settings = self.empty_table(), self._settings
        slot = settings.slot_of(self._unit or 0)
        if self.kept and self._unit == settings.units_of(slot, step)[-1]:
            states = self._live()
            for number, early in enumerate(self._drawn_early):
                if states[number] == early:  # The commit draws that again.
                    states[number] = self._by_slot[slot][number]
            row = b"".join(
                len(state).to_bytes(_LENGTH_BYTES) + state.ljust(room, b"\0")
                for state, room in zip(states, self._rooms, strict=True)
            )
            values = torch.frombuffer(bytearray(row), dtype=torch.uint8)
            table[slot] = values
        return table

    def commit(self, table: torch.Tensor) -> None:
        """Takes the sum of a step's tables."""
        self._follow_other_draws()
        for states, row in zip(self._by_slot, table.to(torch.uint8), strict=True):
            entries = row.split([_LENGTH_BYTES + room for room in self._rooms])
            for number, entry in enumerate(each.numpy().tobytes() for each in entries):
                if length := int.from_bytes(entry[:_LENGTH_BYTES]):
                    states[number] = entry[_LENGTH_BYTES:][:length]
        self._set(self._by_slot[0])

    def move_on(self, by_slot: Sequence[States]) -> None:
        """Takes each slot's states after draws outside of a step, as in a validation."""
        self._by_slot = [list(states) for states in by_slot]
        self._set(self._by_slot[0])

    @contextmanager
    def unless_it_raises(self) -> Iterator[None]:
        """Surrounds a commit, which the engine may refuse."""
        before = [list(states) for states in self.state_dict()["by_slot"]]
        try:
            yield
        except Exception:
            self.move_on(before)
            raise

    def state_dict(self) -> dict[str, Any]:
        self._follow_other_draws()
        return {"by_slot": self._by_slot}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint of other code, or of another number of slots, leaves them as they are."""
        by_slot = state_dict["by_slot"]
        if (len(by_slot), len(by_slot[0])) == (len(self._by_slot), len(self.kept)):
            self.move_on(by_slot)

    def _follow_other_draws(self) -> None:
        """What is drawn between passes, as by an optimizer's hook, is drawn for all slots."""
        for number, state in enumerate(self._live()):
            if state != self._by_slot[0][number]:
                for states in self._by_slot:
                    states[number] = state

    def _look_for_more(self) -> None:
        known = {id(each) for each in (*self.kept, *(each for each, _ in self._seeded))}
        for generator in self._find():
            if id(generator) not in known:
                own_seed = None if _is_unseeded(generator) else 1 + (_first_seed(generator) or 0)
                self._seeded.append((generator, own_seed))

    def _live(self) -> States:
        return list(map(_state_of, self.kept))

    def _set(self, states: States) -> None:
        for generator, state in zip(self.kept, states, strict=True):
            _set_state(generator, state)


def _bits_of(generator: Any) -> Any:
    """Returns the bit generator in either of NumPy's kinds."""
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _first_seed(generator: Any) -> int | None:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, random.Random):
        return None
    entropy = getattr(_bits_of(generator).seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) else None


def _is_unseeded(generator: Any) -> bool:
    return (_first_seed(generator) or 0) > _LARGEST_CHOSEN_SEED


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        state = type(_bits_of(generator))(seed).state
        _set_state(generator, _as_json(state))


def _as_json(state: Any) -> bytes:
    """Not a pickle, since it travels in a sum, which is not signed."""
    return json.dumps(state, default=numpy.ndarray.tolist, separators=(",", ":")).encode()


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return _as_json(generator.getstate())
    if isinstance(generator, numpy.random.RandomState):
        return _as_json(generator.get_state(legacy=False))
    return _as_json(generator.bit_generator.state)


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = json.loads(state)
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        generator.bit_generator.state = json.loads(state)


def find_generators(owners: Sequence[Any]) -> list[Any]:
    """Returns those in these objects' attributes, and in the globals that their methods name."""
    values = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    classes = dict.fromkeys(kind for owner in owners for kind in type(owner).__mro__)
    for kind in classes:
        if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
            for member in vars(kind).values():
                names = member.__code__.co_names if type(member) is FunctionType else ()
                values += [member, *(member.__globals__.get(name) for name in names)]
    found: dict[int, Any] = {}
    for value in values:
        items = value if type(value) in (list, tuple) else [value]
        items = value.values() if type(value) is dict else items
        found.update((id(each), each) for each in items if issubclass(type(each), KINDS))
    # Those are seeded already, or cannot be.
    globals_ = torch.default_generator, *torch.cuda.default_generators, numpy.random.mtrand._rand
    return [
        each
        for each in found.values()
        if not isinstance(each, random.SystemRandom) and all(each is not own for own in globals_)
    ]

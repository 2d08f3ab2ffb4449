"""Only `Member` changes its own fields, and it crashes rather than take on a wrong state."""

import ast
import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace

import titan_elastic
from titan_elastic.protocol import member as member_module
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import (
    Contribution,
    Roster,
    Round,
    SharedSettings,
    StateVersion,
)

FIELDS = {field.name for field in dataclasses.fields(Member)}
# The methods of a field's value that change nothing.
READERS = {"keys", "values", "items", "get", "slot_of", "units_of", "spike_height", "spike", "size"}


def is_in_a_field(node):
    """Returns whether the expression is `member.FIELD`, or a part of that."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
        if owner.lstrip("_") == "member" and getattr(node, "attr", None) in FIELDS:
            return True
        node = node.value
    return False


def writes(source):
    for node in ast.walk(ast.parse(source)):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        may_mutate = isinstance(node, ast.Call) and getattr(node.func, "attr", "") not in READERS
        if (is_stored and is_in_a_field(node)) or (may_mutate and is_in_a_field(node.func)):
            yield ast.unparse(node)


def test_no_other_module_changes_a_members_fields():
    files = Path(titan_elastic.__file__).parent.glob("replica/**/*.py")
    assert [(file.name, each) for file in files for each in writes(file.read_text())] == []


@pytest.mark.parametrize(
    "line",
    [
        "old, self._member.term = 1, 2",
        "member.passes += 1",
        "self.member.token_counts[0] = ()",
        "parts.member.ledger.suspects.add(1)",
    ],
)
def test_that_check_finds_each_kind_of_write(line):
    assert len(list(writes(line))) == 1


def meet(member, **claims):
    return member.observe(Round(1, (replace(member.report(), **claims),)), True, pytest.fail)


@pytest.fixture
def member():
    """The only replica of a job with two slots. It has finished both for the first step."""
    member = Member(SharedSettings(2, steps=10), 0, "a", Roster(0, 1, 1))
    member.start_history(meet(member).quorum, 0, 0)
    for unit in 0, 1:
        member.add_contribution(Contribution((unit,)), merge=False)
    return member


def test_the_term_never_goes_back(member):
    member.leave_group()
    assert meet(member).quorum.term == 2
    with pytest.raises(AssertionError, match="the term goes back"):
        meet(member, term=1)
    with pytest.raises(AssertionError, match="later term"):
        member.adopt(StateVersion(3, 0, "lineage"))


def test_a_rank_cannot_pass_for_a_holder_of_the_state_that_only_rank_0_has(member):
    with pytest.raises(AssertionError, match="a holder lacks the state"):
        meet(member, state_version=StateVersion(1, 1, "rank 0's"))


def test_a_step_follows_the_state_in_hand_and_is_applied_once(member):
    plan = meet(member)
    with pytest.raises(AssertionError, match="does not follow"):
        member.commit(replace(plan, outcome=replace(plan.outcome, step=2)))
    with pytest.raises(AssertionError, match="another term"):
        member.commit(replace(plan, outcome=replace(plan.outcome, term=0)))
    member.commit(plan)
    assert member.step == 1
    with pytest.raises(AssertionError, match="starts from another state"):
        member.commit(plan)


@pytest.mark.parametrize("units", [(0,), (0, 1, 1)])
def test_each_unit_counts_once(member, monkeypatch, units):
    with pytest.raises(AssertionError, match="finished twice"):
        member.add_contribution(Contribution((1,)), merge=True)
    wrong = replace(meet(member), contributions={0: (Contribution(units),)})
    monkeypatch.setattr(member_module, "decide", lambda settings, round_: wrong)
    with pytest.raises(AssertionError, match="exactly once"):
        meet(member)

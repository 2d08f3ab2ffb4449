"""Single decisions of the protocol."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack
from msgspec.structs import replace

from titan_elastic.protocol import history, links, plans
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.member import Member
from titan_elastic.protocol.messages import (
    MAX_REPLICAS,
    AuditResult,
    Contribution,
    DeathNotice,
    Ending,
    ReaderState,
    Report,
    Roster,
    Round,
    SharedSettings,
    StateVersion,
    StreamStatus,
)
from titan_elastic.protocol.plans import Quorum
from titan_elastic.protocol.step import CATCH_UP_BLOCK, wanted_slots

SETTINGS = SharedSettings(group_size=3, steps=100)
STATE = StateVersion(term=1, step=10, lineage="a")
ROSTER = Roster(revision=0, wanted=3, numbers=3)


def holder(replica, **changes):
    fields = {
        "term": 1,
        "term_members": history.describe_members({0: "0", 1: "1", 2: "2"}),
        "roster": ROSTER,
        "streams": (
            StreamStatus(replica, 9, ReaderState.READING),
            StreamStatus((replica - 1) % 3, 9),
        ),
        "committed_term": 1,
        "state_version": STATE,
        "checksum": 1,
    }
    done = {"contributions": (Contribution((replica,)),)}
    return Report(replica, str(replica), round_number=1, **(fields | done | changes))


def plan_for(*reports, shared=SETTINGS, dead=()):
    return decide(
        shared, Round(1, reports, tuple(DeathNotice(replica, 1, ROSTER) for replica in dead))
    )


def test_survivors_keep_their_gradients_and_compute_only_the_lost_slot():
    plan = plan_for(holder(0), holder(2), dead=[1])
    assert (type(plan), plan.units, list(plan.contributions)) == (plans.Compute, {2: (1,)}, [0, 2])


def test_shrink_commits_what_the_survivors_have():
    plan = plan_for(holder(0), holder(2), dead=[1], shared=replace(SETTINGS, shrink=True))
    assert (type(plan), plan.slots) == (plans.Commit, (0, 2))


def test_fresh_replicas_wait_for_one_that_may_hold_the_state():
    plan = plan_for(Report(0, "x", 1, roster=ROSTER), Report(1, "y", 1))
    assert type(plan) is plans.Wait and "replica 2" in plan.reason


def test_a_leaver_takes_part_in_its_last_step_and_gets_no_slot_of_the_next():
    plan = plan_for(holder(0), holder(1, is_leaving=True), holder(2))
    assert (type(plan), plan.units) == (plans.Commit, {0: (0,), 2: (1, 2)})


def test_a_checkpoint_whose_writer_is_gone_is_written_by_another():
    shared = replace(SETTINGS, checkpoint_interval=4)
    assert (
        plan_for(holder(0, saving_step=8), holder(1), holder(2), shared=shared).outcome.step == 11
    )
    plan = plan_for(holder(1), holder(2), dead=[0], shared=shared)
    assert (type(plan), plan.checkpointer) == (plans.Save, 1)


@pytest.mark.parametrize(
    ("sums", "corrupt"),
    [((1, 1, 1), ()), ((1, 2, 1), (1,)), ((1, 2, 3), (0, 1, 2)), ((1, None, 1), ())],
)
def test_checksums_need_a_strict_majority(sums, corrupt):
    assert plan_for(*(holder(r, checksum=s) for r, s in enumerate(sums))).quorum.corrupt == corrupt


@pytest.mark.parametrize("sums", [(1, 2, None, None), (1, 1, 2, None)])
def test_nobody_is_outvoted_until_all_have_voted(sums):
    plan = plan_for(*(holder(r, checksum=s) for r, s in enumerate(sums)))
    assert (type(plan), plan.quorum.holders) == (plans.Compare, (0, 1, 2, 3))


SAVING = replace(SETTINGS, steps=STATE.step, checkpoint_interval=100)
GAVE_UP = {"failed_saves": 1, "save_error": "out of memory", "final_save_done": Ending.FINISH}


def test_an_ending_gives_up_on_its_save_only_when_the_other_holders_have_tried():
    plan = plan_for(holder(0, **GAVE_UP), holder(1), dead=[2], shared=SAVING)
    assert (type(plan), plan.checkpointer) == (plans.FinalSave, 1)
    plan = plan_for(holder(0, **GAVE_UP), holder(1, failed_saves=1), dead=[2], shared=SAVING)
    assert (type(plan), plan.ending, plan.save_error) == (plans.End, Ending.FINISH, "out of memory")


def test_a_last_holder_that_cannot_save_hands_its_state_to_a_joiner():
    plan = plan_for(holder(0, failed_saves=1), Report(1, "new", 1), dead=[2], shared=SAVING)
    assert (type(plan), plan.donors) == (plans.Heal, {1: (0,)})


def test_at_a_launch_one_odd_replica_cannot_have_the_majority_refused():
    odd, *usual = (
        Member(SETTINGS, r, str(r), ROSTER, config_digest="usual" if r else "odd") for r in range(3)
    )

    def actions(*members):
        round_ = Round(1, tuple(member.report() for member in members))
        return [type(member.observe(round_, True, pytest.fail)) for member in members]

    assert actions(odd, usual[0]) == [plans.Wait, plans.Wait]
    assert actions(odd, *usual) == [plans.Refuse, plans.Wait, plans.Wait]


def test_a_report_does_not_grow_with_the_job():
    def report_bytes(size):
        shared = SharedSettings(size, steps=100)
        members = [Member(shared, r, f"launch.{r:04}", Roster(0, size, size)) for r in range(size)]
        members[0].observe(Round(1, tuple(each.report() for each in members)), True, pytest.fail)
        assert members[0].term
        return len(msgpack.encode(members[0].report(positions=[7] * size)))

    assert report_bytes(MAX_REPLICAS) - report_bytes(2) < 10


def test_donors_serve_one_joiner_each_and_share_the_work():
    assert history.pick_donors([0], [1, 2]) == {1: (0,)}
    assert history.pick_donors([0, 1, 2], [3, 4]) == {3: (0, 2), 4: (1,)}


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 7), min_size=1))
def test_under_shrink_no_stream_falls_far_behind(alive):
    shared, replicas, positions = SharedSettings(8, 1000, shrink=True), sorted(alive), [0] * 8
    for _ in range(100):
        slots = wanted_slots(shared, Roster(0, 8, 8), replicas, positions)
        assert len(slots) == len(replicas)
        for slot in slots:
            positions[slot] += 1
        assert max(positions) - min(positions) <= 2 * CATCH_UP_BLOCK


def probed(*probes):
    current = links.members_digest(Quorum(tuple(map(holder, range(3)))))
    return [
        holder(replica, members_to_probe=current, probes=tuple(own.items()))
        for replica, own in enumerate(probes)
    ]


def test_a_link_that_comes_back_during_the_probes_costs_no_host():
    assert plan_for(*probed({1: False, 2: True}, {0: False}, {0: True})).pairs == ((1, 2),)
    plan = plan_for(*probed({1: False, 2: True}, {0: False, 2: True}, {0: True, 1: True}))
    assert not plan.is_certain


def test_probes_among_other_members_do_not_count():
    stale = holder(0, members_to_probe="others", probes=((7, False),))
    assert plan_for(stale, *probed({}, {}, {})[1:]).pairs == ((0, 1),)


def test_disputes_are_counted_across_the_lesser_divergences_on_the_way_back_to_them():
    last = None
    for turn in range(3):
        for step, checksums in (20, (2, 1, 1)), (50, (1, 2, 3)):
            state = StateVersion(1, step, f"{turn} {step}")
            reports = [
                holder(replica, state_version=state, checksum=checksum, divergence=last)
                for replica, checksum in enumerate(checksums)
            ]
            last = plan_for(*reports).divergence
    assert last.in_a_row == 3


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_vanished_gradient_may_have_hidden_in_overlapped_sums(overlaps):
    results = [AuditResult((0,), n, (float(n),), (1.0,), 2.0 - 1.5 * n) for n in (0, 1, 1)]
    past = {
        "noise": 0.0,
        "unaudited_since": 4,
        "oldest_checkpoint": 1,
        "overlap_patience": overlaps,
    }
    reports = [holder(r, audit_results=(each,), **past) for r, each in enumerate(results)]
    plan = plan_for(*reports, shared=replace(SETTINGS, has_audits=True))
    assert bool(plan.rollback) == overlaps


def test_when_transfers_keep_failing_and_no_probe_does_the_members_exit_in_turn():
    def expelled(failures):
        members = [
            Report(
                replica, f"p{replica}", 1, failed_transfers=failures, probes=((1 - replica, True),)
            )
            for replica in (0, 1)
        ]
        wanted = links.members_digest(Quorum(tuple(members)))
        members = tuple(replace(each, members_to_probe=wanted) for each in members)
        plan = links.plan_probes(SAVING, Quorum(members, holders=(1,)))
        return plan and plan.replicas

    assert [expelled(count) for count in (5, 6, 7, 12, 18)] == [None, (0,), None, (1,), (0,)]

"""Which microbatches each step takes."""

from itertools import count, islice

from hypothesis import given, settings
from hypothesis import strategies as st

from titan_elastic.protocol.batches import BatchSchedule

STEPS = 20
steps = st.integers(1, STEPS)


def taken(schedule):
    """The numbers of each step's microbatches, read as a stream does."""
    stream, result = count(), []
    for step in range(1, STEPS + 1):
        portion = schedule.portion(step)
        gaps = dict(portion.gaps)
        result.append(
            [next(islice(stream, gaps.get(at, 0), None)) for at in range(portion.microbatches)]
        )
    return result


def test_the_steps_go_on_with_the_batches_after_a_range():
    schedule = BatchSchedule(1, ramp=((4, 2),), skipped=((2, 4),))
    assert taken(schedule)[:5] == [[0], [5], [6], [7, 8], [9, 10]]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    first=st.integers(1, 3),
    ramp=st.dictionaries(steps, st.integers(1, 4), max_size=4),
    ranges=st.lists(st.tuples(steps, steps).map(sorted).map(tuple), min_size=1, max_size=4),
)
def test_one_more_range_removes_just_what_its_steps_had(first, ramp, ranges):
    pairs, (start, last) = tuple(sorted(ramp.items())), ranges[-1]
    before = taken(BatchSchedule(first, pairs, tuple(ranges[:-1])))
    schedule = BatchSchedule(first, pairs, tuple(ranges))
    after = taken(schedule)

    sizes = [([first] + [n for at, n in pairs if at <= step])[-1] for step in range(1, STEPS + 1)]
    assert list(map(len, after)) == sizes
    assert [schedule.total(done) for done in (0, start)] == [0, sum(sizes[:start])]
    left = [each for batch in before[: start - 1] + before[last:] for each in batch]
    assert [each for batch in after for each in batch][: len(left)] == left

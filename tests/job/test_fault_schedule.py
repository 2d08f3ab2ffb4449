"""Reading the schedule of faults in `fault_tolerance.inject`."""

import pytest

from titan_elastic.config import ConfigError
from titan_elastic.job.faults import RANDOM_KINDS, parse_schedule


def test_a_random_schedule_follows_its_seed():
    first, again, other = (parse_schedule([f"random:count=200:seed={s}"], 3, 2) for s in (1, 1, 2))
    assert first == again != other
    assert {fault.kind for fault in first} == set(RANDOM_KINDS)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("explode", 'kind "explode" is not one of'),
        ("kill:replica=2", "replica must be a whole number from 0 to 1"),
        ("kill:when=3", 'option "when"'),
        ("nan:phase=load", 'phase "load" is not one of compute'),
        ("random:count=1000000", "count must be"),
    ],
)
def test_a_bad_fault_is_refused(entry, message):
    with pytest.raises(ConfigError, match=message):
        parse_schedule([entry], replicas=2, ranks=1)

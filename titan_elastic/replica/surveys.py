"""Joins several questions to a replica's ranks into one wait for the device and one gather."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from titan_elastic.policy.hangs import Phase
from titan_elastic.replica.context import RankContext
from titan_elastic.replica.tensors import Pending, fetch


class Survey(NamedTuple):
    """One such question. All ranks must give the same number of figures."""

    # Returns this rank's figures.
    figures: Callable[[], Sequence[float]]
    # Takes one argument for each figure, with what every rank has given.
    conclude: Callable[..., Any]
    # What the figures need from the device.
    pending: Sequence[Pending[Any]] = ()


def run_surveys(context: RankContext, *surveys: Survey) -> list[Any]:
    """Returns the conclusion of each. Call it on all ranks."""
    with context.heartbeat(Phase.EXCHANGE):
        fetch([each for survey in surveys for each in survey.pending])
        figures = [survey.figures() for survey in surveys]
    by_rank = iter(context.intra_replica.gather(*chain(*figures)))
    return [
        survey.conclude(*islice(by_rank, len(own)))
        for survey, own in zip(surveys, figures, strict=True)
    ]

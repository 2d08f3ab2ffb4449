"""Tells which passes are so far from the usual that they are audited before they commit."""

from collections import defaultdict, deque

_PASSES_KEPT = 32
_FEWEST_PASSES = 4
# A spike is this many times the usual, which is the third highest of the passes that are kept.
# With fewer than `_FEWEST_PASSES`, it is the highest.
_LOSS_FACTOR = 1.5
_NORM_FACTOR = 3.0


class Spikes:
    """One replica's recent figures. A false alarm costs only the time of an audit."""

    def __init__(self) -> None:
        # By the number of units in a pass, since the norm grows with that.
        self._recent: dict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_PASSES_KEPT)
        )

    def add(self, units: int, mean_loss: float, norm: float) -> bool:
        """Takes a pass's figures, and returns whether either of them may be a spike.

        The first pass of its size always may, since there is nothing to compare it with.
        """
        recent, is_spike = self._recent[units], True
        if recent:
            place = -3 if len(recent) >= _FEWEST_PASSES else -1
            usual_loss, usual_norm = (sorted(each)[place] for each in zip(*recent, strict=True))
            is_spike = (
                abs(mean_loss) > _LOSS_FACTOR * usual_loss or norm > _NORM_FACTOR * usual_norm
            )
        recent.append((abs(mean_loss), norm))
        return is_spike

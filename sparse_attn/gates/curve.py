"""A gate's measured error at some thresholds, by which ``tolerance`` is turned into a threshold."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from sparse_attn.config import store_counts

DEFAULT_SAMPLES = 2  # of the text of a calibration
MAX_SAMPLES = 16  # it holds dense attention's logits for all of them
MARGIN = 0.9  # the share of a tolerance that is aimed at, since other text may be harder
SAMPLING_MARGIN = 0.8  # its error is about proportional to its share, so straight lines leave no room


class Point(NamedTuple):
    """What one rule did, with ``threshold`` as its share."""

    threshold: float
    kl: float  # the mean KL divergence that it added, on the hardest sample
    kept: float  # tokens for a query, on average


@dataclass(frozen=True)
class Curve:
    """The outcome of a calibration.

    Attributes:
        length: Tokens in a sample.
        samples: How many there were.
        points: Each a ``threshold``, the ``kl`` that it added and the tokens ``kept``, by rising threshold.
        sampled: Whether those are the shares of a ``Sampling``, and not of a ``Threshold``.
    """

    length: int
    samples: int
    points: tuple[Point, ...]
    sampled: bool = False

    def __post_init__(self) -> None:
        store_counts(self, "length", "samples")
        points = tuple(sorted(Point(*map(float, point)) for point in self.points))
        if not points or not all(0 <= point.threshold < 1 and 0 <= point.kl < math.inf for point in points):
            raise ValueError(f"a curve needs thresholds from 0 to below 1 and a finite KL, got {self.points}")
        object.__setattr__(self, "points", points)

    def threshold_for(self, tolerance: float) -> float:
        """Return the highest threshold up to which the error stays within ``tolerance``.

        Nothing is extrapolated: below the curve the threshold is 0, which keeps every block, and above it
        the last one measured. Error grows no slower than the threshold, so straight lines are safe.
        """
        aim = (SAMPLING_MARGIN if self.sampled else MARGIN) * tolerance
        if self.points[0].kl > aim:
            return 0.0
        for low, high in pairwise(self.points):
            if high.kl > aim:
                return low.threshold + (high.threshold - low.threshold) * (aim - low.kl) / (high.kl - low.kl)
        return self.points[-1].threshold

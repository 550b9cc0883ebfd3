"""Thresholds by the conformal order statistic."""

import math
from fractions import Fraction
from numbers import Real

import numpy as np

from clip_voso.base.errors import VosoError, expect
from clip_voso.detect.parts import Part


class Threshold(Part, kind="threshold"):
    """Scores at or above `value` are in-distribution. It was the `rank`-th lowest of `images` ID scores."""

    value: float
    accept: float
    rank: int
    images: int

    @classmethod
    def fit(cls, scores: np.ndarray, accept: float) -> "Threshold | None":
        """The highest threshold that accepts at least `accept` of fresh ID images on average, if there is one."""
        rank = math.floor(_rejected(accept) * (len(scores) + 1))
        return (
            cls(value=float(np.sort(scores)[rank - 1]), accept=float(accept), rank=rank, images=len(scores))
            if rank
            else None
        )

    def interval(self) -> tuple[float, float]:
        """Where the true acceptance rate lies, with 95% probability."""
        from scipy.stats import beta

        low, high = beta.interval(0.95, self.images + 1 - self.rank, self.rank)
        return float(low), float(high)

    def __str__(self) -> str:
        low, high = self.interval()
        return (
            f"threshold {self.value:.6g} for {100 * self.accept:g}% acceptance, from {self.images} held-out images "
            f"(95% interval of the true rate: {low:.1%} to {high:.1%})"
        )


def images_needed(accept: float) -> int:
    return math.ceil(1 / _rejected(accept)) - 1


def _rejected(accept: float) -> Fraction:
    expect("accept", accept, Real, "a number between 0 and 1")
    if not 0 < accept < 1:
        raise VosoError(f"`accept`, the acceptance rate, must lie between 0 and 1, such as 0.95, not {accept}")
    return 1 - Fraction(str(accept))  # In floats, (1 - 0.9) * 10 falls short of 1.

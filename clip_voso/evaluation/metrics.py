"""Bootstrap resamples, and how well confidence matches accuracy."""

from collections.abc import Iterator

import numpy as np

CALIBRATION_BINS = 15


def resample_weights(count: int, resamples: int, stream: int) -> Iterator[np.ndarray]:
    """How often each image appears in each bootstrap resample. The same `stream` pairs two comparisons."""
    rng = np.random.default_rng(stream)
    return (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(resamples))


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The share of images, mean confidence and accuracy of each confidence bin that holds any."""
    bins = np.ceil(confidence * CALIBRATION_BINS).astype(int).clip(1, CALIBRATION_BINS)
    counts = np.bincount(bins)
    used = counts > 0
    confidences, hits = np.bincount(bins, confidence)[used], np.bincount(bins, correct)[used]
    return counts[used] / len(bins), confidences / counts[used], hits / counts[used]


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    shares, confidences, accuracies = reliability(confidence, correct)
    return float((shares * np.abs(confidences - accuracies)).sum())

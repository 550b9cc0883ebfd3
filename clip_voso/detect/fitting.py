"""What a detector takes from images after its head is trained: score state, a threshold and a temperature."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.base.console import say, warn
from clip_voso.base.errors import VosoError
from clip_voso.data.samples import Source
from clip_voso.data.stream import decoded_batches
from clip_voso.detect.cache import encode_cached
from clip_voso.detect.detector import Detector
from clip_voso.detect.statistics import ClassStatistics
from clip_voso.detect.threshold import Threshold, images_needed
from clip_voso.features.encoder import Encoder

D = TypeVar("D", bound=Detector)

MAX_NEIGHBOURS = 50_000
REACT_QUANTILE = 0.9


def feature_state(
    batches: Iterable[tuple[Tensor, Tensor]], classes: int, activations: bool = False
) -> dict[str, Tensor]:
    """The state of `mahalanobis`, `knn` and (for raw `activations`) `react`, from features and labels."""
    statistics, kept, lots = None, [], torch.Generator().manual_seed(0)
    for features, labels in batches:
        statistics = statistics or ClassStatistics.empty(classes, features.shape[1])
        statistics.update(features, labels)
        kept.append(torch.column_stack([torch.rand(len(features), generator=lots), features.cpu()]))
        if sum(map(len, kept)) > 1.25 * MAX_NEIGHBOURS:
            kept = [_lowest_lots(kept)]
    if statistics is None:
        raise VosoError("there are no readable images to fit on")
    sample = _lowest_lots(kept)[:, 1:]
    state = statistics.to_state() | {"neighbours": F.normalize(sample, dim=-1).half()}
    if activations:
        state["activation_limit"] = torch.tensor(float(np.quantile(sample.numpy(), REACT_QUANTILE)))
    return state


def _lowest_lots(rows: list[Tensor]) -> Tensor:
    """A uniform sample of bounded size, given rows that start with a random number."""
    joined = torch.cat(rows)
    return joined[joined[:, 0].argsort()[:MAX_NEIGHBOURS]]


def labelled_features(
    encoder: Encoder, source: Source, match: Callable[[Any], int], cache: Path | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Features, class positions and digests of this process's share of a source's readable images."""
    for items, pixels in decoded_batches(source, encoder.preprocess, encoder.runtime, source.name):
        if readable := [item for item in items if item.pixels is not None]:
            with torch.no_grad():
                images = encoder.normalise(encoder.runtime.upload(pixels))
                features = encode_cached(encoder, pixels, images, False, cache).features
            labels = torch.tensor([match(item.label) for item in readable])
            yield features, labels, torch.tensor([item.digest for item in readable])


def fit_state(detector: Detector, source: Source, activations: bool) -> dict[str, Tensor]:
    """`feature_state` from a labelled source, and the record of its images."""
    detector.classes.check(source)
    digests = [detector.state.get("trained_on", torch.empty(0, dtype=torch.int64))]

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for features, labels, seen in labelled_features(detector.encoder, source, detector.classes.matcher(source)):
            digests.append(seen)
            yield features, labels

    state = feature_state(batches(), len(detector.classes), activations)
    return state | {"trained_on": torch.cat(digests).unique()}


@torch.no_grad()
def calibrate(detector: D, source: Source, accept: float, cache: Path | None = None) -> D:
    """Set the threshold on ID images. Those that the detector was trained on are left out."""
    needed, runtime = images_needed(accept), detector.encoder.runtime
    scores, digests, unreadable = [], [], 0
    for items, pixels in decoded_batches(source, detector.encoder.preprocess, runtime, "calibrating"):
        scores += [prediction.score for prediction in detector.predict_pixels(pixels, cache)]
        digests += [item.digest for item in items if item.pixels is not None]
        unreadable += len(items) - len(pixels)
    all_scores = np.concatenate(runtime.gather(np.array(scores, dtype=np.float64)))
    # A copy of an image is no second opinion.
    unique, first = np.unique(np.concatenate(runtime.gather(np.array(digests, dtype=np.int64))), return_index=True)
    fresh = ~detector.has_seen(unique, "trained")
    if unreadable := sum(runtime.gather(unreadable)):
        warn(f"{unreadable} unreadable images of {source.name} are left out")
    if not fresh.all():
        warn(f"{np.count_nonzero(~fresh)} images of {source.name} trained this detector, and are left out")
    threshold = Threshold.fit(all_scores[first][fresh], accept)
    if threshold:
        say(str(threshold))
    else:
        warn(
            f"no threshold: {100 * accept:g}% acceptance needs at least {needed} held-out images, and there are "
            f"{np.count_nonzero(fresh)}; is_id stays empty until `clip-voso calibrate` gets enough"
        )
    used = torch.from_numpy(unique[fresh] if threshold else unique[:0])
    return replace(detector, threshold=threshold, state=detector.state | {"calibrated_on": used})


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature with the best likelihood on held-out images (Guo et al. 2017)."""
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(lambda log: F.cross_entropy(logits / np.exp(log), labels).item(), bounds=(-4, 4))
    return float(np.exp(best.x))

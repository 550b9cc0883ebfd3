"""How far a prompt detector trusts its class names, and how far its training images.

The choice needs no OOD data. Each training image is judged by statistics that left it out: once as ID, and once,
with its class held out, as an outlier. Zero-shot text stands in for the learned prompt, which has seen them all.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.detect.statistics import ClassStatistics
from clip_voso.evaluation.metrics import Ranking
from clip_voso.features.encoder import Head

FOLDS = 5
MOST_VALIDATION_IMAGES = 4000
USUAL_IMAGE_WEIGHT = 0.3
IMAGE_WEIGHTS = 0.1, 0.2, USUAL_IMAGE_WEIGHT, 0.5, 1.0, 2.0
ONE_SHOT_SEPARATION = 0.2  # What one image a class is credited with, since none can be left out.


def image_matches(statistics: ClassStatistics) -> Head:
    """How far a feature lies towards each class mean, in standard deviations."""
    whitening, centre = statistics.whitening(), statistics.centre
    weight = F.normalize((statistics.means - centre) @ whitening, dim=1) @ whitening.T
    weight = weight * (statistics.counts > 0)[:, None]
    return Head(weight.float(), -(weight @ centre).float())


def blended_head(state: dict[str, Tensor]) -> Head:
    """Text logits, plus image matches if the state has weights for them."""
    text = (state["scale"] * state["class_embeddings"]).cpu()
    if "image_weights" not in state:
        return Head(text, torch.zeros(len(text)))
    statistics, weights = ClassStatistics.from_state(state), state["image_weights"].cpu()
    matches = image_matches(statistics)
    if not statistics.counts.all():
        # A match must not outscore a class that has only a name. So it counts from the class's own mean.
        matches = matches._replace(bias=-(matches.weight * statistics.means.float()).sum(dim=1))
    return Head(state["name_trust"].cpu() * text + weights[:, None] * matches.weight, weights * matches.bias)


def choose_blend(batches: Iterable[tuple[Tensor, Tensor]], zero_shot: Tensor) -> dict[str, Tensor]:
    """`name_trust` and `image_weights`, from shuffled training features and scaled zero-shot class embeddings."""
    labels, text, matches, has_mean = _cross_validate(batches, zero_shot.cpu())
    by_name = _separation(text, labels)
    by_image = _separation(matches[has_mean], labels[has_mean]) if has_mean.any() else ONE_SHOT_SEPARATION
    trust = min(1.0, max(by_name, 0.0) / max(by_image, 0.05)) ** 2

    def cost(weight: float) -> float:
        logits = (trust * text + weight * matches)[has_mean]
        surprise = 2 * math.log(weight / USUAL_IMAGE_WEIGHT) ** 2  # It takes evidence to leave the usual weight.
        return F.cross_entropy(logits, labels[has_mean], reduction="sum").item() + surprise

    weights = torch.full((len(zero_shot),), min(IMAGE_WEIGHTS, key=cost))
    return {"name_trust": torch.tensor(trust), "image_weights": weights}


def extend_blend(state: dict[str, Tensor], known: int) -> dict[str, Tensor]:
    """Weights for the classes after the first `known`, which put them on the scale of the old ones.

    Where a new name fits its own images worse than the old names fit theirs, its image match makes up the gap.
    """
    statistics, trust = ClassStatistics.from_state(state), state.get("name_trust", torch.ones(())).cpu()
    old = state.get("image_weights", torch.full((known,), USUAL_IMAGE_WEIGHT)).cpu()
    added = torch.full((len(statistics.counts) - known,), float(old.min()))
    if statistics.counts.all():
        means, matches = statistics.means.float(), image_matches(statistics)
        named = trust * ((state["scale"] * state["class_embeddings"]).cpu() * means).sum(dim=1)
        matched = (matches.weight * means).sum(dim=1) + matches.bias
        added += ((named[:known].mean() - named).clamp_min(0) / matched.clamp_min(1))[known:]
    return {"name_trust": trust, "image_weights": torch.cat([old, added])}


def _cross_validate(
    batches: Iterable[tuple[Tensor, Tensor]], zero_shot: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a sample of the images: labels, text logits, image matches, and whether their class had a mean."""
    folds = [ClassStatistics.empty(*zero_shot.shape) for _ in range(FOLDS)]
    sample, room = [], MOST_VALIDATION_IMAGES
    for features, labels in batches:
        features, fold_of = features.cpu(), torch.arange(len(labels)) % FOLDS
        for fold, statistics in enumerate(folds):
            statistics.update(features[fold_of != fold], labels[fold_of != fold])
        sample.append((features[:room].clone(), labels[:room], fold_of[:room]))
        room -= len(sample[-1][1])
    features, labels, fold_of = map(torch.cat, zip(*sample, strict=True))
    matches, has_mean = torch.empty(len(labels), len(zero_shot)), torch.empty(len(labels), dtype=torch.bool)
    for fold, statistics in enumerate(folds):
        rows = fold_of == fold
        matches[rows], has_mean[rows] = image_matches(statistics)(features[rows]), statistics.counts[labels[rows]] > 0
    return labels, features @ zero_shot.T, matches, has_mean


def _separation(logits: Tensor, labels: Tensor) -> float:
    """AUROC above chance, between the best logit with an image's own class held out and with another held out."""
    classes = logits.shape[1]
    others = (labels + torch.randint(1, classes, labels.shape, generator=torch.Generator().manual_seed(0))) % classes
    relative = logits - logits.mean(dim=1, keepdim=True)
    known, unknown = (relative.scatter(1, held[:, None], -torch.inf).amax(dim=1).numpy() for held in (others, labels))
    return Ranking(known, unknown).metrics()["auroc"] - 0.5

"""The training methods. Each is a function from a `NetworkStep` to a scalar."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.cifar.augment import add_noise, warp
from clip_voso.cifar.recipe import CifarRecipe
from clip_voso.voso.loss import voso_loss
from clip_voso.voso.outliers import make_outliers

DISTORTIONS = {"gaussian": add_noise, "elastic": warp}


@dataclass(frozen=True)
class NetworkStep:
    recipe: CifarRecipe
    logits: Callable[..., Tensor]  # From images, and whether to use the auxiliary norms
    images: Tensor  # Augmented and normalised
    labels: Tensor
    rng: np.random.Generator
    saliency: Tensor | None = None
    outlier_images: Tensor | None = None  # From the auxiliary source
    outlier_labels: Tensor | None = None  # Their soft labels, for oe-clip
    progress: float = 1.0  # The share of the steps that are done


def cross_entropy(step: NetworkStep) -> Tensor:
    return F.cross_entropy(step.logits(step.images), step.labels)


def label_smoothing(step: NetworkStep) -> Tensor:
    return F.cross_entropy(step.logits(step.images), step.labels, label_smoothing=step.recipe.smoothing)


def logitnorm(step: NetworkStep) -> Tensor:
    """Wei et al. 2022."""
    logits = F.normalize(step.logits(step.images), dim=1) / step.recipe.logitnorm_temperature
    return F.cross_entropy(logits, step.labels)


def mixup(step: NetworkStep, auxiliary: bool = False) -> Tensor:
    """Zhang et al. 2018. The batch is already shuffled, so each image's partner is its neighbour."""
    lam = step.rng.beta(*step.recipe.blend_beta)
    logits = step.logits(torch.lerp(step.images.roll(1, 0), step.images, lam), auxiliary)
    if step.recipe.hard_labels:
        return to_uniform(logits)
    return lam * F.cross_entropy(logits, step.labels) + (1 - lam) * F.cross_entropy(logits, step.labels.roll(1))


def regmixup(step: NetworkStep) -> Tensor:
    """Pinto et al. 2022."""
    return cross_entropy(step) + mixup(step, auxiliary=True)


def outlier_exposure(step: NetworkStep) -> Tensor:
    """Hendrycks et al. 2019, who pass both kinds of image as one batch."""
    assert step.outlier_images is not None
    known, unknown = step.logits(torch.cat([step.images, step.outlier_images])).chunk(2)
    return F.cross_entropy(known, step.labels) + step.recipe.outlier_weight * to_uniform(unknown)


def labelled_exposure(step: NetworkStep) -> Tensor:
    """Outlier exposure with CLIP's probabilities for the uniform label, as in the VOSo paper."""
    assert step.outlier_images is not None and step.outlier_labels is not None
    known, unknown = step.logits(torch.cat([step.images, step.outlier_images])).chunk(2)
    return F.cross_entropy(known, step.labels) + step.recipe.outlier_weight * F.cross_entropy(
        unknown, step.outlier_labels
    )


def mixoe(step: NetworkStep) -> Tensor:
    """Zhang et al. 2023."""
    assert step.outlier_images is not None
    lam = step.rng.beta(*step.recipe.blend_beta)
    logits = step.logits(torch.lerp(step.outlier_images, step.images, lam))
    return cross_entropy(step) + step.recipe.outlier_weight * F.cross_entropy(
        logits, step.labels, label_smoothing=1 - lam
    )


def voso(step: NetworkStep) -> Tensor:
    recipe, count = step.recipe, math.ceil(step.recipe.outlier_share * len(step.images))
    images = step.images[:count]
    saliency = torch.zeros_like(images[:, 0]) if step.saliency is None else step.saliency[:count]
    outliers = make_outliers(images, step.labels[:count], saliency, recipe, step.rng, recipe.draw_per_image)
    if recipe.outliers in DISTORTIONS:
        outliers = outliers._replace(masked=DISTORTIONS[recipe.outliers](images, 1 - outliers.damage.t1, step.rng))
    masked: Tensor | None
    if recipe.joint_batch and recipe.masked_weight:
        clean, masked = step.logits(torch.cat([step.images, outliers.masked])).split([len(step.images), count])
    else:
        clean = step.logits(step.images)
        masked = step.logits(outliers.masked, recipe.masked_through_auxiliary) if recipe.masked_weight else None
    mixed = step.logits(outliers.mixed, True) if recipe.mixed_weight else None
    return voso_loss(clean, masked, mixed, step.labels, outliers.partner_labels, outliers.damage, recipe)


def to_uniform(logits: Tensor) -> Tensor:
    return -logits.log_softmax(dim=1).mean()


LOSSES: dict[str, Callable[[NetworkStep], Tensor]] = {
    "voso": voso,
    "cross-entropy": cross_entropy,
    "label-smoothing": label_smoothing,
    "mixup": mixup,
    "regmixup": regmixup,
    "logitnorm": logitnorm,
    "oe": outlier_exposure,
    "oe-clip": labelled_exposure,
    "mixoe": mixoe,
}

"""The VOSo loss (Nie et al., "Out-of-Distribution Detection with Virtual Outlier Smoothing", IJCV)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.voso.labels import masked_labels, mixed_labels, softness
from clip_voso.voso.outliers import Damage
from clip_voso.voso.settings import VosoSettings


def soft_labels(
    labels: Tensor,
    partner_labels: Tensor,
    damage: Damage,
    settings: VosoSettings,
    classes: int,
    unknown_logit: bool = False,
) -> tuple[Tensor, Tensor]:
    """The targets of the masked view and of the mixed view."""
    if settings.hard_labels:
        unknown = masked_labels(labels, torch.ones_like(damage.t1), classes, unknown_logit)
        return unknown, unknown
    eps1 = softness(damage.t1, settings.masked_temperature)
    eps2 = softness(damage.t2, settings.mixed_temperature)
    return (
        masked_labels(labels, eps1, classes, unknown_logit),
        mixed_labels(labels, partner_labels, eps2, damage.lam, classes, unknown_logit),
    )


def voso_loss(
    clean: Tensor,
    masked: Tensor | None,
    mixed: Tensor | None,
    labels: Tensor,
    partner_labels: Tensor,
    damage: Damage,
    settings: VosoSettings,
    unknown_logit: bool = False,
) -> Tensor:
    """`CE(clean) + g1 * CE(masked) + g2 * CE(mixed)` from the three views' logits.

    A view given as None is left out, and the views may be of the first images only. With `unknown_logit`, the
    last column is "none of my classes".
    """
    classes = clean.shape[1] - unknown_logit
    targets = soft_labels(labels[: len(damage.t1)], partner_labels, damage, settings, classes, unknown_logit)
    weights = settings.masked_weight, settings.mixed_weight
    loss = F.cross_entropy(clean.float(), labels)
    for logits, target, weight in zip((masked, mixed), targets, weights, strict=True):
        if logits is not None:
            loss = loss + weight * F.cross_entropy(logits.float(), target)
    return loss

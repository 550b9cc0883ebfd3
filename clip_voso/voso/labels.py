"""Soft labels for virtual outliers. Every row sums to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor


def softness(threshold: Tensor, temperature: float) -> Tensor:
    """The label mass that leaves the true class. The paper's Eq. 8 omits the 255 that its `T` assumes."""
    return -torch.expm1(255 * (threshold - 1) / temperature)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return torch.zeros(len(labels), classes, device=labels.device).scatter_(1, labels[:, None], 1.0)


def masked_labels(labels: Tensor, eps: Tensor, classes: int, unknown_logit: bool = False) -> Tensor:
    """Spread `eps` evenly over the classes, or give it to one more column that stands for "unknown"."""
    kept = (1 - eps[:, None]) * one_hot(labels, classes)
    return torch.cat([kept, eps[:, None]], dim=1) if unknown_logit else kept + eps[:, None] / classes


def mixed_labels(
    labels: Tensor, partners: Tensor, eps: Tensor, lam: Tensor, classes: int, unknown_logit: bool = False
) -> Tensor:
    moved = (eps * (1 - lam))[:, None]
    blend = (1 - moved) * one_hot(labels, classes) + moved * one_hot(partners, classes)
    return F.pad(blend, (0, 1)) if unknown_logit else blend

"""From saliency maps [batch, rows, columns] to the regions that get damaged."""

import torch
import torch.nn.functional as F
from torch import Tensor


def scale_by_rank(saliency: Tensor) -> Tensor:
    """Spread each map evenly over (0, 1), so that threshold `t` covers a share `1 - t` of the image."""
    ranks = saliency.flatten(1).argsort(dim=1, stable=True).argsort(dim=1)
    return ((ranks + 0.5) / ranks.shape[1]).view_as(saliency)


def scale_min_max(saliency: Tensor) -> Tensor:
    low, high = saliency.amin((1, 2), keepdim=True), saliency.amax((1, 2), keepdim=True)
    return (saliency - low) / (high - low).clamp_min(torch.finfo(saliency.dtype).tiny)


def enlarge(saliency: Tensor, size: tuple[int, ...], mode: str = "nearest-exact") -> Tensor:
    return F.interpolate(saliency[:, None], size=size, mode=mode)[:, 0]


def region(saliency: Tensor, threshold: Tensor, images: Tensor) -> Tensor:
    """The pixels of `images` at or above each one's threshold. A coarse map selects whole cells."""
    return (enlarge(saliency, images.shape[-2:]) >= threshold.view(-1, 1, 1))[:, None]

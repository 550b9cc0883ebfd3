"""Augmentation and the ablations' distortions, a batch at a time on the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.voso.outliers import beside, noise_like

PADDING = 4
FULL_NOISE = 3.0  # Standard deviations of normalised pixels at strength 1.
FULL_WARP = 0.5  # Half-widths of the image at strength 1.


def crop_and_flip(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """A random crop of each zero-padded image, flipped half the time, as one gather."""
    count, _, height, width = pixels.shape
    rows = rng.integers(2 * PADDING + 1, size=(count, 1)) + np.arange(height)
    columns = rng.integers(2 * PADDING + 1, size=(count, 1)) + np.arange(width)
    columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    places = rows[:, :, None] * (width + 2 * PADDING) + columns[:, None, :]
    index = beside(torch.from_numpy(places), pixels).view(count, 1, -1).expand(-1, 3, -1)
    return F.pad(pixels, (PADDING,) * 4).flatten(2).gather(2, index).view(count, 3, height, width)


def add_noise(images: Tensor, strength: Tensor, rng: np.random.Generator) -> Tensor:
    return images + FULL_NOISE * strength.view(-1, 1, 1, 1) * noise_like(images, rng)


def warp(images: Tensor, strength: Tensor, rng: np.random.Generator) -> Tensor:
    """An elastic warp: pixels move along a smooth random field."""
    coarse = noise_like(images.new_empty(len(images), 2, 8, 8), rng) * strength.view(-1, 1, 1, 1)
    field = F.interpolate(coarse, images.shape[-2:], mode="bicubic").permute(0, 2, 3, 1)
    unmoved = torch.eye(2, 3, device=images.device).expand(len(images), 2, 3)
    grid = F.affine_grid(unmoved, list(images.shape), align_corners=False) + FULL_WARP * field
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

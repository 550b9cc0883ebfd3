"""Virtual outliers: normalised images whose salient region is blanked or blended."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clip_voso.voso.backgrounds import MOST_REPEATS, PLACES, WINDOW_SHARES, backgrounds
from clip_voso.voso.regions import region
from clip_voso.voso.settings import VosoSettings


class Damage(NamedTuple):
    """What was done to each image: the two views' thresholds, and the blend."""

    t1: Tensor
    t2: Tensor
    lam: Tensor


class Outliers(NamedTuple):
    masked: Tensor
    mixed: Tensor
    partner_labels: Tensor
    damage: Damage


def draw_damage(settings: VosoSettings, rng: np.random.Generator, count: int) -> Tensor:
    """Rows of `t1`, `t2` and `lam`. Each has its own stream, so changing one Beta moves no other draw."""
    betas = settings.masked_beta, settings.mixed_beta, settings.blend_beta
    draws = [stream.beta(*beta, count) for stream, beta in zip(rng.spawn(3), betas, strict=True)]
    return torch.from_numpy(np.stack(draws)).float()


def mask_view(images: Tensor, saliency: Tensor, t1: Tensor, fill: Tensor | float = 0.0) -> Tensor:
    return torch.where(region(saliency, t1, images), fill, images)


def mix_view(images: Tensor, partners: Tensor, saliency: Tensor, t2: Tensor, lam: Tensor) -> Tensor:
    blend = torch.lerp(partners, images, lam.view(-1, 1, 1, 1).to(images.dtype))
    return torch.where(region(saliency, t2, images), blend, images)


def make_outliers(
    images: Tensor,
    labels: Tensor,
    saliency: Tensor,
    settings: VosoSettings,
    rng: np.random.Generator,
    per_image: bool = True,
) -> Outliers:
    """Both views of a batch, given its saliency in [0, 1]. Partners come from the same batch."""
    count = len(images)
    draws = beside(draw_damage(settings, rng, count if per_image else 1), images)
    damage = Damage(*draws.expand(3, count))
    partners = beside(torch.from_numpy(rng.permutation(count)), images)
    fill = fill_for(images, saliency, settings, rng)
    return Outliers(
        masked=mask_view(images, saliency, damage.t1, fill),
        mixed=mix_view(images, images[partners], saliency, damage.t2, damage.lam),
        partner_labels=labels[partners],
        damage=damage,
    )


def fill_for(images: Tensor, saliency: Tensor, settings: VosoSettings, rng: np.random.Generator) -> Tensor:
    """What replaces the masked region of each image."""
    if settings.fill != "background":
        return noise_like(images, rng) if settings.fill == "noise" else torch.zeros_like(images)
    share, repeats = rng.uniform(*WINDOW_SHARES), MOST_REPEATS ** rng.random(len(images))
    jitter = rng.random((len(images), PLACES, PLACES))
    return backgrounds(
        images, saliency, share, *(beside(torch.from_numpy(a).float(), images) for a in (repeats, jitter))
    )


def beside(draws: Tensor, other: Tensor) -> Tensor:
    """On `other`'s device. Only CUDA is done reading unpinned memory when a non-blocking copy returns."""
    return draws.to(other.device, non_blocking=other.is_cuda)


def noise_like(images: Tensor, rng: np.random.Generator) -> Tensor:
    generator = torch.Generator(images.device).manual_seed(int(rng.integers(2**62)))
    return torch.randn(images.shape, generator=generator, device=images.device, dtype=images.dtype)

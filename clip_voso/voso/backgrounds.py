"""A fill that leaves no mark of its own: the image's background, spread over the whole frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.voso.regions import enlarge

WINDOW_SHARES = 0.2, 0.5  # Of the image's side
MOST_REPEATS = 3.0
PLACES = 11  # That a window may take along each side
JITTER = 0.1  # Added to the windows' saliency, so that near ties go either way.


def backgrounds(images: Tensor, saliency: Tensor, share: float, repeats: Tensor, jitter: Tensor) -> Tensor:
    """Each image's least salient window, mirrored outwards until it spans the frame `repeats` times.

    The window's sides are `share` of the image's. `jitter` is [batch, rows, columns], one for each place it may take.
    """
    count, rows, columns = jitter.shape
    height, width = images.shape[-2:]
    window = max(1, round(share * height)), max(1, round(share * width))
    means = F.avg_pool2d(enlarge(saliency, (height, width))[:, None], window, stride=1)
    tops, lefts = (
        torch.linspace(0, room - 1, places, device=images.device).round().long()
        for room, places in zip(means.shape[-2:], (rows, columns), strict=True)
    )
    best = (means[:, 0, tops[:, None], lefts] + JITTER * jitter).flatten(1).argmin(dim=1)

    def coordinates(start: Tensor, side: int, span: int) -> Tensor:
        """[batch, side], from -1 to 1 across the image."""
        spread = repeats[:, None] * ((2 * torch.arange(side, device=images.device) + 1) / side - 1)
        mirrored = ((spread - 1) % 4 - 2).abs() - 1
        return ((2 * start[:, None] + span * (1 + mirrored)) / side - 1).clamp(1 / side - 1, 1 - 1 / side)

    down, across = (
        coordinates(tops[best // columns], height, window[0]),
        coordinates(lefts[best % columns], width, window[1]),
    )
    grid = torch.stack(torch.broadcast_tensors(across.view(count, 1, width), down.view(count, height, 1)), dim=-1)
    return F.grid_sample(images, grid.to(images.dtype), align_corners=False)

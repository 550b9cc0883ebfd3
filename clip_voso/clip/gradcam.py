"""Gradient-based saliency for image towers other than open_clip's plain ViT."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def gradient_saliency(
    visual: Any, encode: Callable[[Tensor], Tensor], images: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Features, and activation times gradient of their match with `directions` at a late layer."""
    tapped: list[Tensor] = []

    def tap(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        tapped.append(output.detach().requires_grad_())  # The backward pass stops here.
        return tapped[-1].clone()

    with torch.enable_grad(), _late_layer(visual).register_forward_hook(tap):
        features = encode(images)
        (gradient,) = torch.autograd.grad((features * directions).sum(), tapped[-1])
    evidence = gradient.float() * tapped[-1].detach().float()
    if evidence.ndim == 3:  # Tokens, with any class and register tokens first.
        side = math.isqrt(evidence.shape[1])
        return features.detach(), evidence.sum(dim=-1)[:, -side * side :].unflatten(1, (side, side))
    channels_last = getattr(getattr(visual, "trunk", None), "output_fmt", "NCHW") == "NHWC"
    return features.detach(), evidence.sum(dim=-1 if channels_last else 1)


def _late_layer(visual: Any) -> nn.Module:
    if hasattr(visual, "layer4"):
        return visual.layer4
    if hasattr(visual, "transformer"):
        blocks = visual.transformer.resblocks
    elif hasattr(visual.trunk, "num_prefix_tokens"):
        blocks = visual.trunk.blocks
    else:
        return visual.trunk.get_submodule(visual.trunk.feature_info[-1]["module"])
    return blocks[max(len(blocks) - 2, 0)]  # After the last block, patches no longer reach a class token.

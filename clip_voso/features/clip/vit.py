"""open_clip's ViT, unrolled to give patch features and attention saliency from the one forward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from open_clip.layers import QuickGELU
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn

SALIENCY_BLOCKS = 4
MIDDLE_DEPTH = 5 / 12


def is_plain_vit(visual: Any) -> bool:
    return (
        type(visual) is VisionTransformer
        and visual.pool_type == "tok"
        and visual.attn_pool is None
        and visual.proj is not None
        and all(type(block) is ResidualAttentionBlock for block in visual.transformer.resblocks)
    )


def fuse_quick_gelu(visual: Any) -> None:
    """`x * sigmoid(1.702 x)` is SiLU between two scalings. In the weights, they leave one pass, not three."""
    for block in visual.transformer.resblocks:
        if isinstance(block.mlp.gelu, QuickGELU):
            block.mlp.c_fc.weight.mul_(1.702)
            block.mlp.c_fc.bias.mul_(1.702)
            block.mlp.c_proj.weight.div_(1.702)
            block.mlp.gelu = nn.SiLU(inplace=True)


def run_vit(
    visual: Any, images: Tensor, patches: bool = False, directions: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Projected tokens [batch, 1 or 1 + patches, dim], patches' evidence along `directions`, and a middle token.

    A patch's evidence is what the class token's attention takes from it, in the last blocks, measured
    along the direction in the output space: the ViT's counterpart of a class activation map.
    """
    blocks = visual.transformer.resblocks
    x = visual._embeds(images)
    evidence = []
    if directions is not None:
        readout = (directions @ visual.proj.float().T) * visual.ln_post.weight.float()
        readout = readout - readout.mean(dim=-1, keepdim=True)  # The final norm removes the mean.

    for remaining, block in zip(reversed(range(len(blocks))), blocks, strict=True):
        attn = block.attn
        normed = block.ln_1(x)
        if block is blocks[round(MIDDLE_DEPTH * len(blocks))]:
            middle = normed[:, 0].float()
        qkv = F.linear(normed, attn.in_proj_weight, attn.in_proj_bias)
        q, k, v = qkv.unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if directions is not None and remaining < SALIENCY_BLOCKS:
            attention = (q[:, :, :1] @ k.mT * attn.scale).float().softmax(dim=-1)[:, :, 0]
            per_head = (block.ls_1(readout) @ attn.out_proj.weight.float()).view(len(x), attn.num_heads, -1, 1)
            evidence.append((attention * (v @ per_head.to(v.dtype))[..., 0]).sum(dim=1)[:, 1:])
        if remaining:
            attended = F.scaled_dot_product_attention(q, k, v)
        else:
            # Only the class token attends in the last block. Local features keep their own value.
            attended = F.scaled_dot_product_attention(q[:, :, :1], k, v)
            attended, x = (torch.cat([attended, v[:, :, 1:]], dim=2), x) if patches else (attended, x[:, :1])
        x = x + block.ls_1(attn.out_proj(attended.transpose(1, 2).flatten(2)))
        x = x + block.ls_2(block.mlp(block.ln_2(x)))

    saliency = torch.stack(evidence).sum(dim=0).unflatten(1, visual.grid_size) if evidence else None
    return visual.ln_post(x).float() @ visual.proj.float(), saliency, middle

"""The frozen image tower, as a detector's encoder."""

from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from open_clip import convert_weights_to_lp
from torch import Tensor

from clip_voso.base.runtime import Runtime
from clip_voso.features.clip.backbone import Backbone, load_backbone, parse_backbone
from clip_voso.features.clip.gradcam import gradient_saliency
from clip_voso.features.clip.text import TextTower
from clip_voso.features.clip.vit import fuse_quick_gelu, is_plain_vit, run_vit
from clip_voso.features.encoder import Encoded, Encoder
from clip_voso.voso.regions import scale_by_rank


class ClipEncoder(Encoder):
    """Unit features from an open_clip image tower. It casts the backbone's tower in place."""

    unit_length = True

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__(backbone.identity, backbone.preprocess, runtime)
        self.backbone = backbone
        self.visual = backbone.model.visual
        self.has_patches = is_plain_vit(self.visual)
        if self.has_patches:
            self.details = ("middle",)
            fuse_quick_gelu(self.visual)
        if runtime.precision != "fp32":
            convert_weights_to_lp(self.visual, runtime.dtype)
        self.to(runtime.device)
        self._run_vit = torch.compile(run_vit) if runtime.compile else run_vit

    @cached_property
    def text(self) -> TextTower:
        return TextTower(self.backbone, self.runtime)

    def forward(self, images: Tensor, patches: bool = False) -> Encoded:
        return self._encode_vit(images, patches)[0] if self.has_patches else Encoded(self._encode_whole(images))

    def with_saliency(self, images: Tensor, directions: Tensor, patches: bool = False) -> tuple[Encoded, Tensor]:
        """Also each image's evidence for its direction in feature space, scaled by rank."""
        if self.has_patches:
            encoded, evidence = self._encode_vit(images, patches, directions)
        else:
            features, evidence = gradient_saliency(self.visual, self._encode_whole, images, directions)
            encoded = Encoded(features)
        return encoded, scale_by_rank(evidence)

    def _encode_vit(self, images: Tensor, patches: bool, directions: Tensor | None = None) -> tuple[Encoded, Any]:
        tokens, evidence, middle = self._run_vit(self.visual, images.to(self.runtime.dtype), patches, directions)
        tokens = F.normalize(tokens, dim=-1)
        return Encoded(tokens[:, 0], tokens[:, 1:] if patches else None, F.normalize(middle, dim=-1)), evidence

    def _encode_whole(self, images: Tensor) -> Tensor:
        features = self.backbone.model.encode_image(images.to(self.runtime.dtype), normalize=False)
        return F.normalize(features.float(), dim=-1)


_open: WeakValueDictionary[tuple[Any, Runtime], ClipEncoder] = WeakValueDictionary()


def open_clip_encoder(spec: str, runtime: Runtime) -> ClipEncoder:
    """Detectors on the same backbone share one copy of it."""
    key = parse_backbone(spec), runtime
    encoder = _open[key] = _open.get(key) or ClipEncoder(load_backbone(spec), runtime)
    return encoder


def class_directions(class_embeddings: Tensor) -> Tensor:
    """What sets each class's text apart from the others: the directions that saliency is taken along."""
    return class_embeddings - class_embeddings.mean(dim=0)

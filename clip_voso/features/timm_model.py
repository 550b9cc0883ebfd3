"""Any frozen timm model, such as DINOv2, as a further encoder beside the first."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.base.runtime import Runtime
from clip_voso.data.images import Preprocess
from clip_voso.features.encoder import Encoded, Encoder, Identity, sampled_fingerprint
from clip_voso.features.places import remember_place

LARGEST_SIDE = 224  # DINOv2 was last trained at 518 px, which costs seven times as much.
MIDDLE_DEPTH = 2 / 3
CENTRE_SPREAD = 0.12  # The deviation of the pooling window, as a share of the side


class TimmEncoder(Encoder):
    """Unit features of the pixels that `geometry` gives, under the model's own mean and deviation."""

    unit_length = True
    window: Tensor

    def __init__(self, name: str, geometry: Preprocess, runtime: Runtime) -> None:
        folder = Path(name.removeprefix("local-dir:")).expanduser()
        is_local = (folder / "config.json").is_file()
        try:
            model = timm.create_model(f"local-dir:{folder}" if is_local else name, pretrained=True, num_classes=0)
        except Exception as error:  # Downloads, configs and checkpoints each fail in their own way.
            raise VosoError(f"cannot load the second encoder {name}: {error}") from error
        identity = Identity("timm", sampled_fingerprint(model), None if is_local else name)
        config = timm.data.resolve_model_data_config(model)
        super().__init__(identity, replace(geometry, mean=config["mean"], std=config["std"]), runtime)
        self.size = tuple(config["input_size"][1:])
        if isinstance(model, timm.models.VisionTransformer) and max(self.size) > LARGEST_SIDE:
            model.set_input_size(img_size=(LARGEST_SIDE, LARGEST_SIDE))
            self.size = LARGEST_SIDE, LARGEST_SIDE
        if isinstance(model, timm.models.VisionTransformer) and model.has_class_token:
            self.details = "middle", "centre"
            self.register_buffer("window", _centre_window(model.patch_embed.grid_size), persistent=False)
        self.model: Any = model.eval().requires_grad_(False).to(runtime.dtype)
        self.to(runtime.device)
        if is_local:
            remember_place(identity, folder.resolve())

    def forward(self, images: Tensor, patches: bool = False) -> Encoded:
        if self.preprocess.size != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        model, images = self.model, images.to(self.runtime.dtype)
        if not self.details:
            return Encoded(F.normalize(model(images).float(), dim=-1))
        block = round(MIDDLE_DEPTH * len(model.blocks)) - 1
        tokens, [(_, prefix)] = model.forward_intermediates(
            images, [block], return_prefix_tokens=True, norm=True, output_fmt="NLC"
        )
        found = model.forward_head(tokens), prefix[:, 0], self.window @ tokens[:, model.num_prefix_tokens :].float()
        embedding, middle, centre = (F.normalize(rows.float(), dim=-1) for rows in found)
        return Encoded(embedding, middle=middle, centre=centre)


def _centre_window(grid: tuple[int, int]) -> Tensor:
    rows, columns = (((torch.arange(side) + 0.5) / side - 0.5).square() for side in grid)
    return (-(rows[:, None] + columns).flatten() / (2 * CENTRE_SPREAD**2)).softmax(dim=0)


_open: WeakValueDictionary[tuple[str, Preprocess, Runtime], TimmEncoder] = WeakValueDictionary()


def open_timm_encoder(name: str, geometry: Preprocess, runtime: Runtime) -> TimmEncoder:
    """`name` is timm's, `hf-hub:ORG/REPO` or a folder. Detectors on the same model share one copy of it."""
    key = str(Path(name).resolve()), geometry, runtime
    encoder = _open[key] = _open.get(key) or TimmEncoder(name, geometry, runtime)
    return encoder

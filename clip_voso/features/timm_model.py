"""Any frozen timm model, such as DINOv2, as a further encoder beside the first."""

from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

import timm
import torch.nn.functional as F
from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.base.runtime import Runtime
from clip_voso.data.images import Preprocess
from clip_voso.features.encoder import Encoded, Encoder, Identity, sampled_fingerprint
from clip_voso.features.places import remember_place

LARGEST_SIDE = 224  # DINOv2 was last trained at 518 px, which costs seven times as much.


class TimmEncoder(Encoder):
    """Unit features of the pixels that `geometry` gives, under the model's own mean and deviation."""

    unit_length = True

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
        self.model = model.eval().requires_grad_(False).to(runtime.dtype)
        self.to(runtime.device)
        if is_local:
            remember_place(identity, folder.resolve())

    def forward(self, images: Tensor, patches: bool = False) -> Encoded:
        if self.preprocess.size != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        return Encoded(F.normalize(self.model(images.to(self.runtime.dtype)).float(), dim=-1))


_open: WeakValueDictionary[tuple[str, Preprocess, Runtime], TimmEncoder] = WeakValueDictionary()


def open_timm_encoder(name: str, geometry: Preprocess, runtime: Runtime) -> TimmEncoder:
    """`name` is timm's, `hf-hub:ORG/REPO` or a folder. Detectors on the same model share one copy of it."""
    key = str(Path(name).resolve()), geometry, runtime
    encoder = _open[key] = _open.get(key) or TimmEncoder(name, geometry, runtime)
    return encoder

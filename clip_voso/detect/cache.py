"""Features kept on disk by the hash of their pixels, so that a test set is encoded once for all detectors."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from clip_voso.base.files import load_tensors, save_tensors
from clip_voso.features.encoder import Encoded, Encoder

CACHE_VERSION = 1


def encode_cached(encoder: Encoder, pixels: Tensor, images: Tensor, patches: bool, cache: Path | None) -> Encoded:
    """Encode `images`, the normalised form of `pixels`, unless the cache has them."""
    if cache is None:
        return encoder(images, patches)
    names = [hashlib.sha256(image.contiguous().numpy().data).hexdigest() for image in pixels.cpu()]
    paths = [cache / encoder.fingerprint / name[:2] / f"{name}.safetensors" for name in names]
    entries = [load_tensors(path, "feature cache", CACHE_VERSION)[0] if path.exists() else {} for path in paths]
    if missing := [i for i, entry in enumerate(entries) if ("patches" if patches else "features") not in entry]:
        encoded = encoder(images[missing], patches)
        for row, index in enumerate(missing):
            entries[index] = {"features": encoded.features[row].cpu()}
            if encoded.patches is not None:
                entries[index]["patches"] = encoded.patches[row].half().cpu()
            save_tensors(paths[index], "feature cache", CACHE_VERSION, entries[index], {})

    def stacked(name: str) -> Tensor:
        return torch.stack([entry[name] for entry in entries]).to(images.device, torch.float32)

    return Encoded(stacked("features"), stacked("patches") if patches else None)

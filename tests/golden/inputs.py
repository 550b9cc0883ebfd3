"""The backbone and images behind the golden files. They depend on no library's random numbers."""

import hashlib
import json

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

KNOWN = {"blue": (90, 110, 160), "green": (100, 150, 110), "red": (160, 105, 100)}
UNKNOWN = {"white": (240, 240, 240), "yellow": (170, 160, 90)}
CONFIG = {
    "embed_dim": 24,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def noise(name, shape):
    """Uniform in [-1, 1]."""
    stream = hashlib.shake_128(name.encode()).digest(2 * int(np.prod(shape)))
    return (np.frombuffer(stream, "<i2") / 32768).reshape(shape)


def write_inputs(folder):
    (backbone := folder / "backbone").mkdir(parents=True)
    (backbone / "open_clip_config.json").write_text(json.dumps({"model_cfg": CONFIG}))
    weights = {}
    for name, weight in open_clip.create_model(f"local-dir:{backbone}", load_weights=False).state_dict().items():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        spread = 0.1 if weight.ndim < 2 else (3 / weight[0].numel()) ** 0.5
        weights[name] = torch.tensor(is_gain + spread * noise(name, weight.shape), dtype=torch.float32)
    save_file(weights | {"logit_scale": torch.tensor(3.5)}, backbone / "open_clip_model.safetensors")

    for split, colours, count in ("train", KNOWN, 24), ("test", KNOWN, 8), ("ood", UNKNOWN, 4):
        for name, colour in colours.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                key = f"{split}/{name}/{number:02d}.png"
                pixels = 125 + 35 * noise(key, (40, 48, 3))
                pixels[6:32, 8:38] = colour + 30 * noise(key, (3,))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / key)

"""From a detector file to a detector."""

import zipfile
from pathlib import Path
from typing import Any

from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.base.files import load_tensors
from clip_voso.base.runtime import Runtime
from clip_voso.clip.detectors import text_detector
from clip_voso.data.classes import ClassList
from clip_voso.data.images import Preprocess
from clip_voso.detect.detector import DETECTOR_VERSION, Detector
from clip_voso.detect.threshold import Threshold
from clip_voso.features.clip.backbone import Identity
from clip_voso.features.clip.vision import ClipEncoder, open_encoder
from clip_voso.features.encoder import Encoder, Head
from clip_voso.features.resnet import ResNetEncoder
from clip_voso.training.runs import DETECTOR_FILE


def load_detector(
    path: Path, runtime: Runtime, backbone: str | None = None, encoder: Encoder | None = None
) -> Detector:
    """`backbone` says where a CLIP model is now; `encoder` is a wrapped classifier. Weights must match."""
    if path.is_dir():
        if not (path / DETECTOR_FILE).exists():
            raise VosoError(f"{path} holds no finished run: it has no {DETECTOR_FILE}")
        path /= DETECTOR_FILE
    if ".pth" in path.name and zipfile.is_zipfile(path):
        raise VosoError(f"{path} is a PyTorch checkpoint; `clip-voso import` converts CoOp's and LoCoOp's")
    tensors, header = load_tensors(path, "detector", DETECTOR_VERSION)
    described, preprocess = header["encoder"], Preprocess(**header["preprocess"])
    weights, head = _take(tensors, "encoder."), _take(tensors, "head.")
    encoder = encoder or _rebuild(path, described, weights, preprocess, runtime, backbone)
    if encoder.describe()["weights"] != described["weights"]:
        trained_with = "/".join(filter(None, (described.get("model"), described.get("pretrained")))) or "its model"
        raise VosoError(f"{path} was made with {trained_with}, and this backbone has other weights")

    classes = ClassList(**header["classes"])
    if not head:  # A bare context
        assert isinstance(encoder, ClipEncoder)
        return text_detector(encoder, classes, header["origin"], tensors["context"])
    threshold = header["threshold"] and Threshold(**header["threshold"])
    detector = Detector(
        encoder, Head(**head), classes, header["score"], tensors, threshold, header["temperature"], header["origin"]
    )
    return detector if encoder.preprocess == preprocess else detector.without_threshold("the preprocessing changed")


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _rebuild(
    path: Path,
    described: dict[str, Any],
    weights: dict[str, Tensor],
    preprocess: Preprocess,
    runtime: Runtime,
    backbone: str | None,
) -> Encoder:
    if described["kind"] == "clip":
        identity = Identity(**{key: value for key, value in described.items() if key != "kind"})
        return open_encoder(backbone or identity.spec, runtime)
    if described["kind"] == "classifier":
        raise VosoError(f"{path} wraps your own classifier; open it with Detector.load(path, model=...)")
    if backbone:
        raise VosoError(f"{path} carries its own ResNet, and cannot use the backbone {backbone}")
    return ResNetEncoder(described["architecture"], described["width"], weights, preprocess, runtime)

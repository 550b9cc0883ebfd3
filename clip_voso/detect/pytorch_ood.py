"""Our detectors inside pytorch-ood's benchmarks."""

import torch
from PIL import Image
from pytorch_ood.api import Detector as TheirDetector
from torch import Tensor

from clip_voso.base.plugins import needs_of
from clip_voso.data.images import Normalise, Preprocess, to_rgb
from clip_voso.detect.detector import Detector


class Transform:
    """From a PIL image to a normalised tensor. Loader workers can pickle it without the model."""

    def __init__(self, preprocess: Preprocess) -> None:
        self.preprocess, self.normalise = preprocess, Normalise(preprocess)

    def __call__(self, image: Image.Image) -> Tensor:
        return self.normalise(self.preprocess.pixels(to_rgb(image)))


class PytorchOodDetector(TheirDetector):
    def __init__(self, detector: Detector) -> None:
        self.detector, self.transform = detector, Transform(detector.encoder.preprocess)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Higher for outliers, as pytorch-ood has it."""
        encoder, score = self.detector.encoder, self.detector.score_function
        images = x.to(encoder.runtime.device)
        evidence = self.detector.evidence(images, *encoder(images, "patches" in needs_of(score)))
        return -score(evidence).to(x.device)

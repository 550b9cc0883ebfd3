"""The one detector type: an encoder, a linear head, a score with its fitted state, and a threshold."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clip_voso.base.console import warn
from clip_voso.base.errors import VosoError
from clip_voso.base.files import save_tensors
from clip_voso.base.plugins import find, needs_of
from clip_voso.data.classes import ClassList
from clip_voso.data.images import UnreadableImage, decode, to_rgb
from clip_voso.data.samples import FileSlice, Sample
from clip_voso.data.stream import batched
from clip_voso.detect.cache import encode_cached
from clip_voso.detect.scores import SCORES, Evidence, Score
from clip_voso.detect.threshold import Threshold
from clip_voso.features.encoder import Encoder, Head

DETECTOR_VERSION = 1
LACKING = {
    "patches": "patch features, which only open_clip's plain ViTs and `cifar train` models have",
    "class_embeddings": "class text embeddings, which only prompt and zero-shot detectors have",
    "negatives": "negative labels, which only prompt and zero-shot detectors have",
    "whitening": "class statistics, which come from training images",
    "neighbours": "stored training features, which only `train` and `cifar train` keep",
    "activation_limit": "the fitted activations of a `cifar train` model or a wrapped classifier",
    "name_trust": "the blend of names and images that `train` chooses with --image-head",
}

ImageLike = str | Path | bytes | Image.Image | np.ndarray


class Prediction(NamedTuple):
    class_index: int
    class_name: str
    score: float
    is_id: bool | None  # None while the detector has no threshold
    confidence: float


class Outputs(NamedTuple):
    """A batch's results on the host."""

    classes: np.ndarray  # Positions in the class list
    confidence: np.ndarray
    scores: dict[str, np.ndarray]


@dataclass(eq=False, repr=False)
class Detector:
    encoder: Encoder
    head: Head
    classes: ClassList
    score: str
    state: dict[str, Tensor] = field(default_factory=dict)
    threshold: Threshold | None = None
    temperature: float = 1.0  # Calibrates `confidence`. No score reads it.
    origin: dict[str, Any] = field(default_factory=dict)  # How it was made: the learner, recipe and data.
    # A detector file may name a user's score, but only the user may have it imported.
    trusted_score: Score | None = None

    def __post_init__(self) -> None:
        device = self.encoder.runtime.device
        self.head = Head(*(tensor.to(device) for tensor in self.head))
        on_host = torch.float64, torch.int64  # Statistics and digests, which no score reads.
        self.state = {
            name: tensor.cpu() if tensor.dtype in on_host else tensor.to(device, torch.float32)
            for name, tensor in self.state.items()
        }

    def __repr__(self) -> str:
        return f"Detector({len(self.classes)} classes, score {self.score}, {self.threshold or 'no threshold'})"

    def with_score(self, score: str | Score) -> Self:
        """Under a built-in score, a `module:function` or a function. Another score drops the threshold."""
        function = find("score", score, SCORES) if isinstance(score, str) else score
        name = score if isinstance(score, str) else f"{score.__module__}:{score.__name__}"
        changed = replace(self, score=name, trusted_score=function)
        changed.require(name, function)
        return changed if name == self.score else changed.without_threshold(f"it was set for the score {self.score}")

    def without_threshold(self, reason: str) -> Self:
        if self.threshold:
            warn(f"the threshold is dropped, because {reason}; `clip-voso calibrate` sets a new one")
        return replace(self, threshold=None)

    @property
    def score_function(self) -> Score:
        if self.trusted_score is None and self.score not in SCORES:
            raise VosoError(f"this detector's score is your own code; to run it, pass --score {self.score}")
        return self.trusted_score or SCORES[self.score]

    def lacks(self, score: Score) -> list[str]:
        available = {*self.state, "gradients", *(["patches"] if self.encoder.has_patches else [])}
        return sorted(needs_of(score) - available)

    def require(self, name: str, score: Score) -> None:
        if lacking := self.lacks(score):
            raise VosoError(
                f"this detector cannot give the score {name}: it needs {LACKING.get(lacking[0], lacking[0])}"
            )

    def has_seen(self, digests: Any, *uses: str) -> np.ndarray:
        """Which images, by the digests of their bytes, served one of `uses`: "trained" or "calibrated"."""
        seen = [self.state[f"{use}_on"].numpy() for use in uses if f"{use}_on" in self.state]
        return np.isin(digests, np.concatenate(seen)) if seen else np.zeros(len(digests), dtype=bool)

    def observe(self, pixels: Tensor, scores: Iterable[Score] = (), cache: Path | None = None) -> Evidence:
        """Encode uint8 pixels once, with whatever `scores` will need."""
        patches = any("patches" in needs_of(score) for score in scores)
        images = self.encoder.normalise(self.encoder.runtime.upload(pixels))
        return self.evidence(images, *encode_cached(self.encoder, pixels, images, patches, cache))

    def evidence(self, images: Tensor, features: Tensor, patches: Tensor | None) -> Evidence:
        return Evidence(images, features, patches, self.head(features), self.encoder, self.head, self.state)

    def judge(self, evidence: Evidence, scores: dict[str, Score]) -> Outputs:
        confidence, classes = (evidence.logits / self.temperature).softmax(dim=-1).max(dim=-1)
        values = {name: score(evidence).cpu().double().numpy() for name, score in scores.items()}
        for name, batch in values.items():
            if batch.shape != classes.shape or not np.isfinite(batch).all():
                raise VosoError(f"the score {name} did not give one finite number per image")
        return Outputs(classes.cpu().numpy(), confidence.cpu().numpy(), values)

    @torch.no_grad()
    def predict_pixels(self, pixels: Tensor, cache: Path | None = None) -> list[Prediction]:
        if not len(self.classes):
            raise VosoError("this detector has no classes yet; give it some with partial_fit")
        if not len(pixels):
            return []
        score = self.score_function
        outputs = self.judge(self.observe(pixels, [score], cache), {self.score: score})
        return [
            Prediction(
                self.classes.numbers[row],
                self.classes.names[row],
                value,
                value >= self.threshold.value if self.threshold else None,
                confidence,
            )
            for row, value, confidence in zip(
                outputs.classes, outputs.scores[self.score].tolist(), outputs.confidence.tolist(), strict=True
            )
        ]

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """A prediction for each path, file's bytes, PIL image or uint8 [height, width, 3] array."""
        preprocess, predictions = self.encoder.preprocess, []
        for batch in batched(several(images), self.encoder.runtime.batch_size(preprocess.size)):
            predictions += self.predict_pixels(torch.stack([preprocess.pixels(to_image(image)) for image in batch]))
        return predictions

    def save(self, path: str | Path, only: Sequence[str] | None = None) -> None:
        """Write one safetensors file. `only` names the entries of `state` to keep, and leaves out the head."""
        tensors = {name: value for name, value in self.state.items() if only is None or name in only}
        for name in tensors.keys() & {"negatives", "neighbours", "rivals"}:  # Large, and already rounded to fp16.
            tensors[name] = tensors[name].half()
        if only is None:
            tensors |= {"head.weight": self.head.weight, "head.bias": self.head.bias}
            tensors |= {f"encoder.{name}": value for name, value in self.encoder.stored_weights().items()}
        header = {
            "encoder": self.encoder.describe(),
            "preprocess": asdict(self.encoder.preprocess),
            "classes": asdict(self.classes),
            "score": self.score,
            "threshold": asdict(self.threshold) if self.threshold else None,
            "temperature": self.temperature,
            "origin": self.origin,
        }
        save_tensors(Path(path), "detector", DETECTOR_VERSION, tensors, header)


def several(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    if isinstance(images, np.ndarray):
        return [images] if images.ndim < 4 else images
    return [images] if isinstance(images, str | Path | bytes | Image.Image) else images


def to_image(image: ImageLike) -> Image.Image:
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if not isinstance(image, str | Path | bytes):
        raise VosoError(
            f"cannot use a {type(image).__name__} as an image; give a path, bytes, PIL image or uint8 array"
        )
    try:
        return decode(image if isinstance(image, bytes) else Sample("", None, FileSlice(str(image))).read())
    except UnreadableImage as error:
        raise UnreadableImage(f"cannot read {'an image' if isinstance(image, bytes) else image}: {error}") from error

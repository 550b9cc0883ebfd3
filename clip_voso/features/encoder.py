"""What a learner supplies to make a detector: an encoder and a linear head."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from clip_voso.base.errors import VosoError
from clip_voso.base.files import fingerprint
from clip_voso.base.runtime import Runtime
from clip_voso.data.images import Normalise, Preprocess


class Encoded(NamedTuple):
    features: Tensor  # [batch, dim], float32
    patches: Tensor | None = None  # [batch, patches, dim]


class Encoder(nn.Module, ABC):
    """A frozen model from normalised images to features."""

    has_patches = False

    def __init__(self, preprocess: Preprocess, runtime: Runtime) -> None:
        super().__init__()
        self.preprocess, self.runtime = preprocess, runtime
        self.normalise = Normalise(preprocess)

    @abstractmethod
    def forward(self, images: Tensor, patches: bool = False) -> Encoded: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a detector file needs to rebuild this encoder: its `kind`, a hash of its `weights`, and more."""

    def with_saliency(self, images: Tensor, directions: Tensor, patches: bool = False) -> tuple[Encoded, Tensor]:
        """Also a map in [0, 1] of each image's evidence for its direction in feature space."""
        raise VosoError("this detector's model gives no saliency")

    def stored_weights(self) -> dict[str, Tensor]:
        """The weights that a detector file must carry, because they cannot be downloaded."""
        return {}

    @property
    def fingerprint(self) -> str:
        """Equal for encoders that give equal features."""
        return fingerprint(self.describe()["weights"], asdict(self.preprocess), self.runtime.precision)


class Head(NamedTuple):
    weight: Tensor  # [classes, dim]
    bias: Tensor  # [classes]

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias

"""What every head is."""

from typing import ClassVar

from torch import Tensor

from clip_voso.detect.knowledge import Knowledge, Requirement
from clip_voso.detect.parts import Part


class Head(Part):
    """Each method gets the detector's knowledge as it is after the change, and returns a new head."""

    offers: ClassVar[frozenset[Requirement]] = frozenset()  # What scores may require of it
    own_score: ClassVar[str] = "blend"  # What the score `voso` stands for

    temperature: float = 1.0  # Calibrates `confidence`. No score reads it.

    def __call__(self, features: Tensor, *others: Tensor) -> Tensor:
        """Logits [batch, classes], from the embeddings of each of the detector's encoders."""
        raise NotImplementedError

    def fit(self, knowledge: Knowledge) -> "Head":
        """Start afresh."""
        raise NotImplementedError

    def update(self, knowledge: Knowledge) -> "Head":
        """After more images, and perhaps more classes at the end of the list."""
        return self.fit(knowledge)

    def for_classes(self, knowledge: Knowledge, rows: Tensor) -> "Head":
        """For its classes at `rows`, with the same names."""
        return self.fit(knowledge)

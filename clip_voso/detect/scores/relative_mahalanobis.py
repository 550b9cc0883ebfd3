"""Relative Mahalanobis distance (Ren et al. 2021)."""

from dataclasses import field, replace
from typing import Self

from torch import Tensor

from clip_voso.detect.heads.head import Head
from clip_voso.detect.knowledge import Knowledge
from clip_voso.detect.scores.distances import Mahalanobis
from clip_voso.detect.scores.score import Evidence, Score


class RelativeMahalanobis(Score, kind="rmd"):
    """How much nearer an image is to its best class than to all training images as one, in squared distances."""

    requires = frozenset({"statistics"})

    by_class: Mahalanobis = field(default_factory=Mahalanobis)
    background: Mahalanobis = field(default_factory=Mahalanobis)

    def fit(self, knowledge: Knowledge, head: Head) -> Self:
        statistics = knowledge.statistics
        return replace(self, by_class=Mahalanobis.of(statistics), background=Mahalanobis.of(statistics.pooled()))

    def __call__(self, evidence: Evidence) -> Tensor:
        return self.background(evidence).square() - self.by_class(evidence).square()

"""The score that goes with the default head."""

from dataclasses import replace
from typing import Self

from torch import Tensor

from clip_voso.detect.heads.head import Head
from clip_voso.detect.heads.witnesses import WitnessHead
from clip_voso.detect.knowledge import Knowledge
from clip_voso.detect.scores import OWN_SCORE
from clip_voso.detect.scores.score import Evidence, Score


class BestVote(Score, kind="witnesses"):
    """The witnesses' vote for the class that they favour."""

    requires = frozenset({"witnesses"})

    hears_names: bool = False

    @property
    def name(self) -> str:
        return OWN_SCORE

    @property
    def reads_words(self) -> bool:
        return self.hears_names

    def fit(self, knowledge: Knowledge, head: Head) -> Self:
        assert isinstance(head, WitnessHead)
        return replace(self, hears_names=head.name_share > 0)

    def __call__(self, evidence: Evidence) -> Tensor:
        return evidence.logits.amax(dim=-1)

"""The default head: a weighted vote of witnesses for each class, with weights from the training images alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from clip_voso.detect.heads.head import Head
from clip_voso.detect.knowledge import Knowledge
from clip_voso.detect.memory import Examples
from clip_voso.detect.parts import fitted
from clip_voso.detect.witnesses.cross_fit import Hearing, cost_of_one_shot, cross_examine
from clip_voso.detect.witnesses.folds import deal_folds, near_copy_groups
from clip_voso.detect.witnesses.jury import Jury
from clip_voso.detect.witnesses.names import NameWitness
from clip_voso.detect.witnesses.verdict import CrossFit
from clip_voso.detect.witnesses.weights import fit_weights
from clip_voso.features.encoder import Encoder, FeatureSpec, vectors_of

FOLDS_OF_FEW, FOLDS_OF_MANY, MANY = 10, 5, 500
MOST_WEIGHED = 4096  # Images that the weights are fitted to
LEVELLING = 0.25  # How far the votes of tight and of varied classes are brought together
LONE_DISTANCE = 0.4  # How far, squared, the features of one class are taken to spread if it has one image


class WitnessHead(Head, kind="witness-head"):
    offers = frozenset({"witnesses"})
    own_score = "witnesses"

    jury: Jury | None = None
    weights: Tensor = fitted()  # [witnesses]
    offsets: Tensor = fitted()  # [classes]
    reject_weight: float = 8.0
    cross_fit: CrossFit | None = None

    def inputs(self, encoders: Sequence[Encoder]) -> list[FeatureSpec]:
        return vectors_of(encoders)

    def __call__(self, features: Tensor, *others: Tensor) -> Tensor:
        assert self.jury
        testimony, classes = self.jury.testify(self.jury.measure((features, *others))), self.jury.classes
        votes = testimony[:, :classes] @ self.weights + self.offsets
        if len(self.jury.counts) == classes:
            return votes
        return votes - self._penalty(testimony[:, :classes], testimony[:, classes])[:, None]

    @property
    def name_share(self) -> float:
        """Of all the weight."""
        return float(self.weights[self.jury.image_witnesses :].sum() / self.weights.sum()) if self.jury else 0.0

    def fit(self, knowledge: Knowledge) -> Self:
        assert knowledge.memory
        classes, rejects = len(knowledge.classes), knowledge.memory.rejects
        examples = knowledge.examples
        if rejects:
            examples = Examples.joined([examples, replace(rejects, labels=torch.full_like(rejects.labels, classes))])
        order = examples.digests.argsort(stable=True)  # So that the order of arrival leaves no trace
        examples = examples.take(order)
        groups = near_copy_groups(examples.features, examples.labels)
        folds = deal_folds(groups, examples.labels, FOLDS_OF_FEW if len(examples) < MANY else FOLDS_OF_MANY)

        names = NameWitness.of(knowledge) if len(examples) > 1 else None
        jury = Jury.of(examples.features, examples.labels, classes, classes + bool(rejects), names)
        hearing = cross_examine(jury, examples, folds)
        weighed = Hearing(*(column[:MOST_WEIGHED] for column in hearing))
        weights, bias = fit_weights(
            weighed.own[weighed.has_own], weighed.as_unknown[weighed.has_other[:, 0]], jury.prior()
        )
        head = replace(self, jury=jury, weights=weights)

        rarity = float(cost_of_one_shot(jury, examples, groups, hearing) @ weights)
        offsets, own_offsets = _offsets(hearing, examples.labels, weights, jury.counts[:classes], rarity)
        head = replace(head, offsets=offsets + bias)
        votes = head._held_out_votes(hearing, own_offsets + bias)
        unknown = (hearing.as_unknown @ weights + head.offsets[hearing.other_classes]).amax(dim=1)
        lone = [gallery.testify(torch.full((1, 1, 3), LONE_DISTANCE), torch.ones(1)) for gallery in jury.galleries]
        rows = order.argsort()[: len(knowledge.examples)]
        cross_fit = CrossFit(
            scores=votes.amax(dim=1).where(hearing.has_own, torch.nan)[rows],
            is_correct=(votes.argmax(dim=1) == 0)[rows],
            unknown_scores=unknown.where(hearing.has_other[:, 0], torch.nan)[rows],
            groups=groups[rows],
            folds=folds[rows],
            guess=float(torch.cat(lone, dim=-1).flatten() @ weights[: jury.image_witnesses]),
        )
        return replace(head, cross_fit=cross_fit, temperature=_temperature(votes[hearing.has_own]))

    def for_classes(self, knowledge: Knowledge, rows: Tensor) -> Self:
        assert self.jury
        if len(rows) < self.jury.classes:
            return self.fit(knowledge)
        return replace(self, jury=self.jury.reordered(rows), offsets=self.offsets[rows])

    def _penalty(self, for_classes: Tensor, for_rejects: Tensor) -> Tensor:
        """It is 0 unless an image looks more like the examples to reject than like any class. They have no name."""
        assert self.jury
        count = self.jury.image_witnesses
        weights = self.weights[:count]
        lead = for_rejects[..., :count] @ weights - (for_classes[..., :count] @ weights).amax(dim=-1)
        return self.reject_weight * lead.relu()

    def _held_out_votes(self, hearing: Hearing, own_offsets: Tensor) -> Tensor:
        """[images, 1 + rivals], with each image's own class first."""
        others = hearing.others.where(hearing.has_other[..., None], hearing.own[:, None])
        testimony = torch.cat([hearing.own[:, None], others], dim=1)
        offsets = torch.column_stack([own_offsets, self.offsets[hearing.other_classes].where(hearing.has_other, -1e4)])
        return testimony @ self.weights + offsets - self._penalty(testimony, hearing.reject)[:, None]


def _offsets(hearing: Hearing, labels: Tensor, weights: Tensor, counts: Tensor, rarity: float) -> tuple[Tensor, Tensor]:
    """For each class, and for each image's own class without that image. `rarity` is the cost of having one example."""

    def lift(examples: Tensor) -> Tensor:
        return max(rarity, 0.0) * (1 / examples.clamp_min(1) - 1 / counts.mean()).clamp_min(0)

    labels, heard = labels.clamp_max(len(counts) - 1), hearing.has_own.float()
    lifts = lift(counts[labels] - 1)
    own = (hearing.own @ weights + lifts) * heard
    own = (own - own.sum() / heard.sum().clamp_min(1)) * heard
    totals, images = (torch.zeros(len(counts)).index_add(0, labels, values) for values in (own, heard))
    # Two images' worth of doubt keeps a small class's level near that of the rest.
    return lift(counts) - LEVELLING * totals / (images + 2), lifts - LEVELLING * (totals[labels] - own) / (
        images[labels] + 1
    )


def _temperature(votes: Tensor) -> float:
    """The likeliest for the held-out votes. One imagined mistake keeps a perfect record from meaning certainty."""
    if len(votes) < 2:
        return 1.0
    choices = torch.logspace(-1.5, 1, 51)
    log_p = (votes / choices[:, None, None]).log_softmax(dim=-1)
    mistake = log_p[..., 1:].amax(dim=-1).mean(dim=-1)
    return float(choices[(log_p[..., 0].sum(dim=-1) + mistake).argmax()])

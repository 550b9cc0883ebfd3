"""How far a prompt detector leans on its training images, in its logits and in its score.

The choice needs no OOD data. It is validated on training images that a fold leaves out, and, standing in
for outliers, on those of classes that it leaves out. Zero-shot text takes the learned prompt's place there,
since the prompt has seen them all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.detect.encoder import Head
from clip_voso.detect.statistics import ClassStatistics

PRIOR_MIX = 1.0, 0.3  # The weights of text logits and image matches when there is no evidence.


def image_head(statistics: ClassStatistics) -> Head:
    """How far a feature lies towards each class mean, in standard deviations."""
    whitening, centre = statistics.whitening(), statistics.centre
    weight = F.normalize((statistics.means - centre) @ whitening, dim=1) @ whitening.T
    weight = weight * (statistics.counts > 0)[:, None]
    return Head(weight.float(), -(weight @ centre).float())


def blended_head(state: dict[str, Tensor]) -> Head:
    text = (state["scale"] * state["class_embeddings"]).cpu()
    if "head_mix" not in state:
        return Head(text, torch.zeros(len(text)))
    (names, images), matches = state["head_mix"].tolist(), image_head(ClassStatistics.from_state(state))
    return Head(names * text + images * matches.weight, images * matches.bias)


def fit_blend(state, features, zero_shot, head, score):
    return (
        state | {"head_mix": torch.tensor(PRIOR_MIX), "voso_weights": torch.tensor([1.0, 1.0, 0.0, 0.0, 0.0])}
        if head
        else state
    )


def lean_on_new_images(state):
    return {"head_mix": torch.tensor(PRIOR_MIX)} | state

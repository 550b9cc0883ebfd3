"""OOD scores. Every one is higher for in-distribution images, and looks at each image alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.base.plugins import needs
from clip_voso.features.encoder import Encoder, Head

ODIN_TEMPERATURE = 1000
ODIN_STEP = 0.0014
ASH_PRUNED_SHARE = 0.65
DISTANCE_WEIGHT = 0.5
RIVALS_HEARD = 10
RIVAL_FLOOR = 1.0


@dataclass(frozen=True)
class Evidence:
    """What a score sees of a batch. Through `needs`, it can ask for "patches" and for entries of `state`."""

    images: Tensor  # Normalised
    features: Tensor
    patches: Tensor | None
    logits: Tensor
    encoder: Encoder
    head: Head
    state: Mapping[str, Tensor]

    def cosines(self, embeddings: str = "class_embeddings") -> Tensor:
        return self.features @ self.state[embeddings].T


Score = Callable[[Evidence], Tensor]


def wide(values: Tensor) -> Tensor:
    """Float64 where there is such a thing. In float32, confident images all tie at probability 1."""
    return values if values.device.type == "mps" else values.double()


def max_softmax(logits: Tensor) -> Tensor:
    return wide(logits).softmax(dim=-1).amax(dim=-1)


def group_logits(features: Tensor, negatives: Tensor, scale: Tensor | float) -> Tensor:
    """The log-sum-exp logit [batch, groups] of each group of negative labels."""
    return (scale * features @ negatives.flatten(0, 1).T).unflatten(1, negatives.shape[:2]).logsumexp(dim=-1)


def unknown_logit(features: Tensor, negatives: Tensor, scale: Tensor | float) -> Tensor:
    return group_logits(features, negatives, scale).mean(dim=-1)


def distances(points: Tensor, others: Tensor) -> Tensor:
    squared = points.square().sum(dim=1, keepdim=True) - 2 * points @ others.T + others.square().sum(dim=1)
    return squared.clamp_min(0).sqrt()


def msp(evidence: Evidence) -> Tensor:
    """Maximum softmax probability (Hendrycks and Gimpel 2017)."""
    return max_softmax(evidence.logits)


def max_logit(evidence: Evidence) -> Tensor:
    """Hendrycks et al. 2022."""
    return evidence.logits.amax(dim=-1)


def energy(evidence: Evidence) -> Tensor:
    """Liu et al. 2020."""
    return evidence.logits.logsumexp(dim=-1)


@needs("class_embeddings")
def mcm(evidence: Evidence) -> Tensor:
    """Maximum concept matching (Ming et al. 2022): the softmax of the unscaled cosines."""
    return max_softmax(evidence.cosines())


@needs("class_embeddings", "patches")
def gl_mcm(evidence: Evidence) -> Tensor:
    """Global and local MCM (Miyai et al. 2023)."""
    assert evidence.patches is not None
    return mcm(evidence) + max_softmax(evidence.patches @ evidence.state["class_embeddings"].T).amax(dim=-1)


@needs("class_embeddings", "negatives")
def neglabel(evidence: Evidence) -> Tensor:
    """NegLabel (Jiang et al. 2024). A learned prompt takes the place of its "the nice {}" class prompts."""
    state = evidence.state
    cosines = evidence.cosines("class_embeddings" if "context" in state else "nice_embeddings")
    known = (state["scale"] * cosines).logsumexp(dim=-1, keepdim=True)
    return wide(known - group_logits(evidence.features, state["negatives"], state["scale"])).sigmoid().mean(dim=-1)


@needs("gradients")
def odin(evidence: Evidence) -> Tensor:
    """ODIN (Liang et al. 2018): MSP at a high temperature, after a small step that raises it."""
    encoder, head = evidence.encoder, evidence.head
    with torch.enable_grad():
        images = evidence.images.detach().requires_grad_()
        logits = head(encoder(images).features)
        loss = F.cross_entropy(logits / ODIN_TEMPERATURE, logits.argmax(dim=-1), reduction="sum")
        # Only the sign is used. Undoing the temperature keeps it from underflowing in fp16.
        (gradient,) = torch.autograd.grad(loss * ODIN_TEMPERATURE, images)
    nudged = evidence.images - ODIN_STEP * gradient.sign() / encoder.normalise.std
    return max_softmax(head(encoder(nudged).features) / ODIN_TEMPERATURE)


@needs("activation_limit")
def react(evidence: Evidence) -> Tensor:
    """ReAct (Sun et al. 2021): energy after clipping the features."""
    return evidence.head(evidence.features.minimum(evidence.state["activation_limit"])).logsumexp(dim=-1)


@needs("activation_limit", "patches")
def ash(evidence: Evidence) -> Tensor:
    """ASH-S (Djurisic et al. 2023): energy after pruning and rescaling the feature map."""
    assert evidence.patches is not None
    flat = evidence.patches.flatten(1)
    kept = flat.topk(flat.shape[1] - round(flat.shape[1] * ASH_PRUNED_SHARE), dim=1)
    pruned = torch.zeros_like(flat).scatter(1, kept.indices, kept.values)
    gain = (flat.sum(dim=1) / kept.values.sum(dim=1).clamp_min(1e-12)).exp()
    return evidence.head(pruned.view_as(evidence.patches).mean(dim=1) * gain[:, None]).logsumexp(dim=-1)


@needs("whitening")
def mahalanobis(evidence: Evidence) -> Tensor:
    """Minus the distance to the nearest class mean under a shared covariance (Lee et al. 2018)."""
    state = evidence.state
    return -distances((evidence.features - state["centre"]) @ state["whitening"], state["whitened_means"]).amin(dim=1)


@needs("neighbours")
def knn(evidence: Evidence) -> Tensor:
    """Minus the distance to the k-th nearest training feature (Sun et al. 2022), with k a thousandth of them."""
    neighbours = evidence.state["neighbours"]
    k = max(1, round(len(neighbours) / 1000))
    return -distances(F.normalize(evidence.features, dim=-1), neighbours).topk(k, largest=False).values[:, -1]


@needs("name_trust", "negatives", "whitening")
def voso(evidence: Evidence) -> Tensor:
    """The best class's vote, less what the image scores on far words and on the classes' near rivals."""
    state = evidence.state
    scale, trust = state["scale"], state["name_trust"]
    votes = evidence.logits + trust * scale * evidence.cosines("nice_embeddings")
    far = unknown_logit(evidence.features, state["negatives"], scale)
    near = scale * evidence.cosines("rivals").topk(RIVALS_HEARD).values.mean(dim=-1)
    distance = -DISTANCE_WEIGHT * state["image_weights"].min() * mahalanobis(evidence)
    # An image that is unlike the rivals as well must not gain by it, hence the floor.
    return votes.amax(dim=-1) - trust * (far + near.maximum(far + RIVAL_FLOOR)) - (1 - trust) * distance


SCORES: dict[str, Score] = {
    "voso": voso,
    "msp": msp,
    "max-logit": max_logit,
    "energy": energy,
    "mcm": mcm,
    "gl-mcm": gl_mcm,
    "neglabel": neglabel,
    "odin": odin,
    "react": react,
    "ash": ash,
    "mahalanobis": mahalanobis,
    "knn": knn,
}

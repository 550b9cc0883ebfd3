"""OOD scores that compare an image with text embeddings alone: class prompts, and words or prompts for "unknown"."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from clip_voso.detector.heads.head import Head
from clip_voso.detector.parts import fitted
from clip_voso.detector.scores.score import Evidence, Score, max_softmax, wide
from clip_voso.detector.state.contexts import map_patches
from clip_voso.detector.state.fit_state import FitState


def group_logits(features: Tensor, negatives: Tensor, scale: Tensor | float) -> Tensor:
    """Return the log-sum-exp logit [batch, groups] of each group of negative labels.

    Args:
        features: Unit image features [batch, dim].
        negatives: The negative labels' embeddings [groups, words, dim].
        scale: CLIP's logit scale.
    """
    return (scale * features @ negatives.flatten(0, 1).T).unflatten(1, negatives.shape[:2]).logsumexp(dim=-1)


def unknown_logit(features: Tensor, negatives: Tensor, scale: Tensor | float) -> Tensor:
    """Return one logit [batch] for "none of my classes": the mean of the groups' log-sum-exp logits.

    Args:
        features: Unit image features [batch, dim].
        negatives: The negative labels' embeddings [groups, words, dim].
        scale: CLIP's logit scale.
    """
    return group_logits(features, negatives, scale).mean(dim=-1)


def log_odds(scaled: Tensor, classes: Tensor, negatives: Tensor) -> Tensor:
    """Return the log odds [batch] of the classes in a softmax over the classes and the negatives.

    Args:
        scaled: Unit image features [batch, dim], times the logit scale.
        classes: The class embeddings [classes, dim].
        negatives: The negative embeddings [count, dim].
    """
    return (scaled @ classes.T).logsumexp(dim=-1) - (scaled @ negatives.T).logsumexp(dim=-1)


class Mcm(Score, kind="mcm"):
    """Maximum concept matching (Ming et al., NeurIPS 2022): `max softmax(cos(image, classes))`, with no logit scale.

    Attributes:
        class_embeddings: The class embeddings [classes, dim].
    """

    requires = frozenset({"text"})

    class_embeddings: Tensor = fitted()

    def fit(self, fit_state: FitState, head: Head) -> Self:
        return replace(self, class_embeddings=fit_state.text.class_embeddings)

    def __call__(self, evidence: Evidence) -> Tensor:
        return max_softmax(evidence.features @ self.class_embeddings.T)


class GlobalLocalMcm(Mcm, kind="gl-mcm"):
    """GL-MCM (Miyai et al. 2023): `MCM(image) + local_weight * max over the patches of MCM(patch)`.

    Attributes:
        local_weight: The weight of the patches' term.
        local_embeddings: What patches are compared with [classes, dim], if the prompt has local contexts.
        patch_map: The prompt's map of patch features, if it has one.
    """

    requires = frozenset({"text", "patches"})

    local_weight: float = 1.0
    local_embeddings: Tensor | None = None
    patch_map: Tensor | None = None

    def fit(self, fit_state: FitState, head: Head) -> Self:
        score = super().fit(fit_state, head)
        prompt = fit_state.text.prompt
        if prompt and prompt.local:
            return replace(score, local_embeddings=prompt.local_embeddings.mean(dim=0), patch_map=prompt.patch_map)
        return replace(score, local_embeddings=None, patch_map=None)

    def __call__(self, evidence: Evidence) -> Tensor:
        embeddings = self.class_embeddings if self.local_embeddings is None else self.local_embeddings
        local = max_softmax(map_patches(evidence.patches, self.patch_map) @ embeddings.T).amax(dim=-1)
        return super().__call__(evidence) + self.local_weight * local


class NegLabel(Score, kind="neglabel"):
    """NegLabel (Jiang et al., ICLR 2024): the softmax mass of the classes against a group of negative labels.

    It is the mean over the groups of `sigmoid(logsumexp(class logits) - logsumexp(group logits))`. A learned prompt
    takes the place of the paper's class prompt, "the nice {}".

    Attributes:
        class_embeddings: The class embeddings [classes, dim].
        negatives: The negative labels' embeddings [groups, words, dim].
        scale: CLIP's logit scale.
    """

    requires = frozenset({"text", "words"})

    class_embeddings: Tensor = fitted()
    negatives: Tensor = fitted()
    scale: Tensor = fitted()

    def fit(self, fit_state: FitState, head: Head) -> Self:
        text = fit_state.text
        embeddings = fit_state.words.nice_embeddings if text.context is None else text.class_embeddings
        return replace(self, class_embeddings=embeddings, negatives=fit_state.words.negatives, scale=text.scale)

    def __call__(self, evidence: Evidence) -> Tensor:
        known = (self.scale * evidence.features @ self.class_embeddings.T).logsumexp(dim=-1, keepdim=True)
        return wide(known - group_logits(evidence.features, self.negatives, self.scale)).sigmoid().mean(dim=-1)


class Csp(NegLabel, kind="csp"):
    """NegLabel on the conjugated semantic pool (Chen et al., NeurIPS 2024), with one template in place of several."""

    def fit(self, fit_state: FitState, head: Head) -> Self:
        from clip_voso.encoders.clip.negative_labels import conjugated_pool, mine_negatives

        text = fit_state.text
        pool = conjugated_pool(fit_state.tower, text.vocabulary_share)
        negatives = mine_negatives(fit_state.tower, pool, fit_state.words.nice_embeddings, text.own_words)
        return replace(super().fit(fit_state, head), negatives=negatives)


class HardNegatives(Score, kind="hardneg"):
    """The log odds of the classes against words near them and far from them: `lse(class logits) - lse(word logits)`.

    NegLabel's words lie far from every class, so an unknown breed of dog still looks more like a known breed than like
    any of them. Here the words include what a near miss would be called, unless the classes are of a hundred kinds or
    more. The score is this project's own, and is the one that VOSo's prompt is trained for.

    Attributes:
        class_embeddings: The class embeddings [classes, dim].
        negatives: The embeddings [words, dim] of the negative labels and any hard negatives.
        scale: CLIP's logit scale.
    """

    requires = frozenset({"text"})

    class_embeddings: Tensor = fitted()
    negatives: Tensor = fitted()
    scale: Tensor = fitted()

    def fit(self, fit_state: FitState, head: Head) -> Self:
        from clip_voso.encoders.clip.shortlist import mine_all_negatives
        from clip_voso.encoders.clip.vocabulary import embed_words

        text = fit_state.text
        names = fit_state.classes.names
        embeddings = text.class_embeddings if text.prompt else embed_words(fit_state.tower, names, "class names")
        negatives = mine_all_negatives(fit_state.tower, names, text.own_words, text.vocabulary_share, for_scoring=True)
        return replace(self, class_embeddings=embeddings, negatives=negatives, scale=text.scale)

    def __call__(self, evidence: Evidence) -> Tensor:
        return log_odds(self.scale * evidence.features, self.class_embeddings, self.negatives)

    @property
    def reads_words(self) -> bool:
        return True


class NegativePromptOdds(Score, kind="id-like"):
    """ID-like (Bai et al., CVPR 2024): the class prompts' share `P` of the softmax over class and negative prompts.

    It gives `log(P / (1 - P))`, which ranks images as `P` does and never ties at 1.

    Attributes:
        class_embeddings: The class embeddings [classes, dim].
        negatives: The learned negative prompts' embeddings [prompts, dim].
        scale: CLIP's logit scale.
    """

    requires = frozenset({"text", "negative prompts"})

    class_embeddings: Tensor = fitted()
    negatives: Tensor = fitted()
    scale: Tensor = fitted()

    def fit(self, fit_state: FitState, head: Head) -> Self:
        text = fit_state.text
        assert text.prompt
        negatives = text.prompt.negative_embeddings
        return replace(self, class_embeddings=text.class_embeddings, negatives=negatives, scale=text.scale)

    def __call__(self, evidence: Evidence) -> Tensor:
        return log_odds(self.scale * evidence.features, self.class_embeddings, self.negatives)


class NegativePromptSoftmax(NegativePromptOdds, kind="negprompt"):
    """NegPrompt (Li et al., CVPR 2024): the best class's softmax over class and negative prompts, with no scale."""

    def __call__(self, evidence: Evidence) -> Tensor:
        cosines = evidence.features @ torch.cat([self.class_embeddings, self.negatives]).T
        return wide(cosines).softmax(dim=-1)[:, : len(self.class_embeddings)].amax(dim=-1)

"""The detector that a prompt run builds around its prompt: the encoders, the head and the score.

`DetectorSpec` checks that a recipe's choices suit each other before any long work begins, and fits them afterwards.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from clip_voso.base.console import say, warn
from clip_voso.base.defaults import DEFAULT_BACKBONE, DEFAULT_NAMELESS_ENCODER, DEFAULT_SECOND_ENCODER, SIZES
from clip_voso.base.errors import VosoError
from clip_voso.base.runtime import Runtime
from clip_voso.data.samples import Source
from clip_voso.data.sampling.bit_depths import bit_depth_of
from clip_voso.data.tables.delimited import read_lines
from clip_voso.detector.ensemble.settings import EnsembleSettings
from clip_voso.detector.ensemble.suspects import find_suspects
from clip_voso.detector.heads.blend import BlendHead, TextHead
from clip_voso.detector.heads.ensemble import EnsembleHead
from clip_voso.detector.heads.head import Head
from clip_voso.detector.heads.local import text_head
from clip_voso.detector.learning import absorb_rejects
from clip_voso.detector.pipeline import Pipeline
from clip_voso.detector.scores.lookup import FunctionScore, find_score
from clip_voso.detector.scores.score import Score
from clip_voso.detector.state.class_text import ClassText
from clip_voso.detector.state.fit_state import FitState, Requirement
from clip_voso.detector.state.provenance import Provenance
from clip_voso.encoders.clip.vision import open_clip_encoder
from clip_voso.encoders.encoder import Encoder, FeatureSpec
from clip_voso.encoders.extra_encoders import model_names, with_extra_encoders
from clip_voso.prompt.bank.feature_bank import FeatureBank
from clip_voso.prompt.method import OWN_SCORE, Method

# What a trained prompt detector can offer to a score, beside what its head offers.
OFFERS: set[Requirement] = {"text", "words", "negative prompts", "statistics", "examples", "patches"}
LEAST_NAME_SHARE = 0.02  # With less weight on the names than this, CLIP is only an image encoder.


class DetectorSpec:
    """The parts of a run's detector, before they are fitted.

    Args:
        method: The method, with all of the run's settings.
        inputs: The optional inputs that the run's loss reads.
        runtime: The device and precision.
        train: The training images.
        reject: Examples of what to reject, or None.
    """

    def __init__(
        self, method: Method, inputs: frozenset[str], runtime: Runtime, train: Source, reject: Source | None
    ) -> None:
        self.method = method
        self.inputs = inputs
        self.runtime = runtime
        self.train = train
        self.reject = reject
        self.head = _head_of(method)
        self.score = _score_of(method, self.head)
        self.offers = OFFERS | self.head.offers
        if "images" in inputs:
            if method.head != "text" or "patches" in inputs:
                raise VosoError("a method with image prompts needs --head text, and gets no patch features")
            self.offers -= {"statistics", "examples", "patches"}
        self.score.require(self.offers, "this recipe")
        reads_words = "unknown" in inputs or self.score.reads_words or self.head.reads_negative_labels
        if method.negative_words and not reads_words:
            raise VosoError(f"neither this recipe's loss nor the score {self.score.name} reads --negative-words")
        if reject and not self.head.takes_rejects:
            raise VosoError("only --head ensemble can read --reject")
        if not method.uses_ensemble and method.extra_encoders not in ("none", SIZES[method.size]["extra_encoders"]):
            warn("this recipe is pure CLIP, so it leaves the extra encoders out")
        self.text = ClassText(
            templates=(method.template,),
            own_words=tuple(read_lines(Path(method.negative_words))) if method.negative_words else (),
            vocabulary_share=method.negative_share,
        )

    @property
    def is_cross_fitted(self) -> bool:
        """Whether out-of-fold scores set the threshold, so that no image need be held out."""
        return "ensemble" in self.score.requires

    @cached_property
    def encoders(self) -> tuple[Encoder, ...]:
        """The backbone, and then any extra encoders. They are loaded on first use."""
        method = self.method
        resize_mode = method.resize_mode
        if resize_mode == "auto":  # The other heads are pure CLIP, and stock open_clip must be able to repeat them.
            resize_mode = "whole" if method.uses_ensemble else "backbone"
        bit_depth = method.bit_depth or bit_depth_of(self.train)
        backbone = open_clip_encoder(method.backbone, self.runtime, resize_mode, bit_depth)
        needs_patches = "patches" in self.inputs or self.score.lacks(self.offers - {"patches"})
        if needs_patches and not backbone.has_patches:
            raise VosoError(f"this recipe needs patch features, which {method.backbone} does not give")
        return with_extra_encoders(backbone, method.extra_encoders if method.uses_ensemble else None)

    @property
    def remembered(self) -> list[FeatureSpec]:
        """The features that the detector keeps of its training images. Image prompts would outdate the bank's."""
        return [] if "images" in self.inputs else self.head.inputs(self.encoders)

    def fit(self, bank: FeatureBank, text: ClassText, backbone: Encoder, provenance: Provenance) -> Pipeline:
        """Fit the head and the score, and return them with no threshold.

        Args:
            bank: The training images' features.
            text: The learned prompt.
            backbone: The backbone, under any learned image prompts.
            provenance: How the prompt was trained.
        """
        encoders = backbone, *self.encoders[1:]
        pipeline = self._fitted(self.head, bank, encoders, text, provenance)
        head = pipeline.head
        if isinstance(head, EnsembleHead):
            say(f"the class names carry {head.name_share:.0%} of the ensemble's weight, and the images the rest")
            substitutes = self._nameless_encoders() if head.name_share < LEAST_NAME_SHARE and not text.own_words else ()
            if substitutes:
                say(f"so {substitutes[0].identity.spec} scores in CLIP's place")
                head = EnsembleHead(settings=replace(head.settings, backbone_scorers=False))
                encoders += substitutes
                spec = bank.spec._replace(encoders=encoders, remembered=head.inputs(encoders))
                pipeline = self._fitted(head, FeatureBank(spec, bank.images, bank.classes), encoders, text, provenance)
            say(_encoders_in_use(pipeline))
        if text.own_words and not pipeline.score.reads_words:
            warn(f"the score {self.score.name} reads no negative words here, so they have only shaped the prompt")
        return pipeline

    def without_suspects(self, bank: FeatureBank) -> FeatureBank:
        """Return the bank of the images that the prompt may learn from: all but the ensemble's suspects.

        Args:
            bank: The features of all training images.
        """
        if not isinstance(self.head, EnsembleHead) or not self.method.wrong_label_share:
            return bank
        fit_state = FitState(self.encoders, bank.classes, None, bank.memory)
        say(f"checking the labels of {len(fit_state.examples):,} images")
        found = find_suspects(self.head.training_features(fit_state))
        suspects = self.runtime.gather(found)[0]  # Rounding must not give the processes different images.
        if not suspects:
            return bank
        is_suspect = suspects.among(torch.tensor(bank.images.digests), torch.tensor(bank.images.labels))
        trusted = bank.images.take(np.flatnonzero(~is_suspect.numpy()))
        return FeatureBank(bank.spec._replace(remembered=()), trusted, bank.classes)

    def _fitted(
        self, head: Head, bank: FeatureBank, encoders: tuple[Encoder, ...], text: ClassText, provenance: Provenance
    ) -> Pipeline:
        memory = bank.memory if self.remembered else None
        if memory and head.takes_degraded_views:
            memory = bank.with_degraded_views(memory)
        fit_state = FitState(encoders, bank.classes, text, memory)
        if self.reject:
            fit_state = absorb_rejects(fit_state, bank.spec.remembered, self.reject, bank.root)
        if isinstance(head, EnsembleHead):
            say(f"fitting the ensemble to {len(fit_state.examples):,} images")
        head = text_head(fit_state) if self.method.head == "text" else head.fit(fit_state)
        return Pipeline.assemble(fit_state, head, self.score, provenance)

    def _nameless_encoders(self) -> tuple[Encoder, ...]:
        """Open the model that takes the backbone's place where the names get no weight, if there is one."""
        method = self.method
        name = method.nameless_encoder
        if name == "auto":
            has_default_models = (method.backbone, method.extra_encoders) == (DEFAULT_BACKBONE, DEFAULT_SECOND_ENCODER)
            name = DEFAULT_NAMELESS_ENCODER if has_default_models else "none"
        if not self.is_cross_fitted or not model_names(name):
            return ()
        try:
            return with_extra_encoders(self.encoders[0], name)[1:]
        except VosoError as error:
            if method.nameless_encoder != "auto":
                raise
            warn(f"{name} would suit these classes better than CLIP, but CLIP stays: {error}")
            return ()


def _encoders_in_use(pipeline: Pipeline) -> str:
    """Say which encoders score every image, and which score only those that the early exit leaves."""

    def names(specs: Collection[FeatureSpec]) -> str:
        numbers = sorted({spec.encoder for spec in specs})
        return " and ".join(pipeline.encoders[number].identity.model or f"encoder {number + 1}" for number in numbers)

    deferred = pipeline.deferred_needs
    line = f"every image is scored with {names(pipeline.scoring_needs.difference(deferred))}"
    head = pipeline.head
    if deferred and isinstance(head, EnsembleHead) and head.early_exit:
        return (
            f"{line}, and the unclear ones (about {1 - head.early_exit.settled_share:.0%}) with {names(deferred)} too"
        )
    return line


def _ensemble_settings(method: Method) -> EnsembleSettings:
    return EnsembleSettings(
        shrinkage=method.shrinkage,
        class_bias=method.class_bias,
        text_prior=method.text_prior,
        prior_pull=method.prior_pull,
        wrong_label_share=method.wrong_label_share,
        exit_margin=method.exit_margin,
    )


def _head_of(method: Method) -> Head:
    if method.head == "text":
        return TextHead()
    return EnsembleHead(settings=_ensemble_settings(method)) if method.uses_ensemble else BlendHead()


def _score_of(method: Method, head: Head) -> Score:
    if method.score == "voso" and method.head == "text":
        return find_score("hardneg")
    if method.score != OWN_SCORE:
        return find_score(method.score, head)
    function = getattr(type(method), "ood_score", None)
    if function is None:
        raise VosoError(f"the method {method.method} defines no ood_score; choose another --score")
    return FunctionScore(reference=f"{function.__module__}:{function.__qualname__}", function=function)

"""The detector as users meet it, with the methods that need a learner."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from clip_voso.api.learning import blank_detector, learn, source_of
from clip_voso.api.loading import load_detector
from clip_voso.base.errors import VosoError
from clip_voso.base.plugins import find
from clip_voso.base.runtime import Runtime
from clip_voso.clip.detectors import load_templates, negative_state, prompt_origin, text_detector
from clip_voso.clip.recipe import DEFAULT_BACKBONE, DEFAULT_TEMPLATE, PromptRecipe
from clip_voso.data.classes import ClassList, load_classes
from clip_voso.data.coop_file import read_coop_context
from clip_voso.data.images import Preprocess
from clip_voso.data.samples import Source
from clip_voso.data.sources import open_source
from clip_voso.detect import detector as core
from clip_voso.detect.detector import ImageLike
from clip_voso.detect.fitting import calibrate, fit_state
from clip_voso.detect.scores import SCORES, Score
from clip_voso.detect.threshold import images_needed
from clip_voso.features.classifier import ClassifierEncoder
from clip_voso.features.clip.vision import ClipEncoder, open_encoder

Classes = str | Path | Sequence[str] | ClassList
Where = Runtime | torch.device | str | None


class Detector(core.Detector):
    """Gives each image a class, an OOD score (higher is in-distribution) and, once calibrated, a verdict.

    `device` and `precision` default to the best that the machine has.
    """

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        backbone: str | None = None,
        model: "Detector | None" = None,
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """Open a run folder or a detector file. One saved from `wrap` needs that wrapped `model` again."""
        encoder = model.encoder if model else None
        return cls(**vars(load_detector(Path(path), _runtime(device, precision), backbone, encoder)))

    @classmethod
    def zero_shot(
        cls,
        names: Classes,
        *,
        backbone: str = DEFAULT_BACKBONE,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """A detector from class names alone: a list, a class file or "imagenet"."""
        classes, origin = (load_classes(names), {"learner": "zero-shot", "templates": load_templates(templates)})
        return cls(**vars(text_detector(open_encoder(backbone, _runtime(device, precision)), classes, origin)))

    @classmethod
    def from_coop(
        cls,
        path: str | Path,
        names: Classes,
        *,
        backbone: str = DEFAULT_BACKBONE,
        name_position: str = "end",
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """A CoOp or LoCoOp checkpoint. It records no backbone, classes or name position, so you must."""
        context, classes = read_coop_context(Path(path)), load_classes(names)
        recipe = PromptRecipe.resolve("coop", backbone=backbone, name_position=name_position)
        origin = prompt_origin(recipe, imported_from=Path(path).name)
        return cls(**vars(text_detector(open_encoder(backbone, _runtime(device, precision)), classes, origin, context)))

    @classmethod
    def streaming(cls, backbone: str = DEFAULT_BACKBONE, *, device: Where = None, precision: str = "auto") -> Self:
        """A streaming-LDA detector with no classes yet. Give it some with `partial_fit`."""
        return cls(**vars(blank_detector(open_encoder(backbone, _runtime(device, precision)))))

    @classmethod
    def wrap(
        cls,
        model: nn.Module,
        names: Classes,
        *,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        feature_map: nn.Module | None = None,
        device: Where = None,
    ) -> Self:
        """Your own classifier, which ends in an nn.Linear. `feature_map` is the layer before its average pool."""
        preprocess, classes = (Preprocess((size, size), tuple(mean), tuple(std), "bilinear"), load_classes(names))
        encoder = ClassifierEncoder(model, preprocess, _runtime(device, "fp32"), feature_map)
        if len(encoder.head.bias) != len(classes):
            raise VosoError(f"the model has {len(encoder.head.bias)} outputs, but there are {len(classes)} names")
        return cls(encoder, encoder.head, classes, "msp", origin={"learner": "classifier"})

    def with_classes(self, names: Classes) -> Self:
        """The same context (or templates) on other class names. All that was fitted to images is left behind."""
        if "class_embeddings" not in self.state or not isinstance(self.encoder, ClipEncoder):
            raise VosoError("only prompt and zero-shot detectors can be applied to other class names")
        classes, context = load_classes(names), self.state.get("context")
        if context is not None and context.ndim == 3 and classes.names != self.classes.names:
            raise VosoError("a per-class context cannot be applied to other class names")
        self.without_threshold("it was set for another class list")
        changed = type(self)(**vars(text_detector(self.encoder, classes, self.origin, context)))
        changed.state |= {name: value for name, value in self.state.items() if name == "trained_on"}
        return changed

    def without_training(self, templates: str | Sequence[str] = DEFAULT_TEMPLATE) -> Self:
        """The zero-shot detector for the same backbone and classes."""
        if not isinstance(self.encoder, ClipEncoder):
            raise VosoError("only a detector on a CLIP model has a zero-shot counterpart")
        spec = self.encoder.backbone.identity.spec
        return self.zero_shot(self.classes, backbone=spec, templates=templates, device=self.encoder.runtime)

    def with_score(self, score: str | Score) -> Self:
        function = find("score", score, SCORES) if isinstance(score, str) else score
        return core.Detector.with_score(self.prepared_for(function), score)

    def with_negative_words(self, words: Sequence[str]) -> Self:
        """Add your own negative labels, the names of things that must be rejected."""
        state = {name: value for name, value in self.state.items() if name != "negatives"}
        origin = self.origin | {"negative_words": [*self.origin.get("negative_words", []), *words]}
        changed = replace(self, state=state, origin=origin).prepared_for(SCORES["neglabel"])
        changed.require("neglabel", SCORES["neglabel"])
        return changed.without_threshold("the negative labels changed")

    def prepared_for(self, score: Score) -> Self:
        """With negative labels mined, if they are all that `score` lacks."""
        if self.lacks(score) != ["negatives"] or not isinstance(self.encoder, ClipEncoder):
            return self
        return replace(self, state=self.state | negative_state(self.encoder.text, self.classes, self.origin))

    def fit(self, source: str | Path) -> Self:
        """With what `mahalanobis`, `knn` and `react` need, fitted on labelled training images."""
        raw = not isinstance(self.encoder, ClipEncoder)
        state = fit_state(self, open_source(source, "train"), activations=raw)
        return replace(self.without_threshold("the detector was fitted again"), state=self.state | state)

    def calibrate(self, source: str | Path | Source, accept: float = 0.95, cache: Path | None = None) -> Self:
        """With a threshold that accepts the share `accept` of ID images, set on held-out ones."""
        source = source if isinstance(source, Source) else open_source(source)
        calibrated = calibrate(self, source, accept, cache)
        if calibrated.threshold is None:
            raise VosoError(f"{source.name}: a threshold needs at least {images_needed(accept)} held-out images")
        return calibrated

    def partial_fit(
        self, images: str | Path | Source | Iterable[ImageLike], labels: Iterable[str] | None = None
    ) -> Self:
        """Learn, in place, a labelled source, or images and their class names. New names become new classes."""
        vars(self).update(vars(learn(self, source_of(images, labels, self.classes))))
        return self

    def to_pytorch_ood(self) -> Any:
        """A pytorch-ood detector, with that library's sign. Its `transform` is the one for your data sets."""
        from clip_voso.detect.pytorch_ood import PytorchOodDetector

        return PytorchOodDetector(self)


def _runtime(device: Where, precision: str) -> Runtime:
    return device if isinstance(device, Runtime) else Runtime.single(precision, device)

"""Adding images and classes to any detector."""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from clip_voso.base.errors import VosoError
from clip_voso.clip.detectors import embed_names, negative_state
from clip_voso.continual.slda import absorb, as_slda
from clip_voso.data.classes import ClassList
from clip_voso.data.corrections import open_labelled
from clip_voso.data.samples import FileSlice, Sample, Source
from clip_voso.detect.blend import blended_head, extend_blend
from clip_voso.detect.detector import Detector, ImageLike, several, to_image
from clip_voso.features.clip.vision import ClipEncoder
from clip_voso.features.encoder import Encoder, Head


def blank_detector(encoder: Encoder) -> Detector:
    head = Head(torch.empty(0, 0), torch.empty(0))
    return Detector(encoder, head, ClassList((), (), ()), "mahalanobis", origin={"learner": "slda"})


def learn(detector: Detector, source: Source, names: ClassList | None = None) -> Detector:
    """A new detector that also knows `source`. A prompt detector stays one; any other becomes streaming LDA."""
    has_text = "class_embeddings" in detector.state
    if len(detector.classes) and not has_text and "class_counts" not in detector.state:
        raise VosoError("this detector has no statistics of its classes; call `fit` on their images first")
    grown = absorb(detector, source, names)
    if grown is detector:
        return detector
    grown = grown.without_threshold("the detector has learned new images")
    return _with_text(grown, len(detector.classes)) if has_text else as_slda(grown)


def _with_text(detector: Detector, known: int) -> Detector:
    assert isinstance(detector.encoder, ClipEncoder)
    state, tower, added = dict(detector.state), detector.encoder.text, detector.classes.names[known:]
    if added:
        context = state.get("context")
        if context is not None and context.ndim == 3:  # New classes get the average of the per-class contexts.
            context = context.mean(dim=0).expand(len(added), -1, -1)
            state["context"] = torch.cat([state["context"], context])
        state["class_embeddings"] = torch.cat(
            [state["class_embeddings"], embed_names(tower, added, detector.origin, context)]
        )
        if "negatives" in state:  # A new class may have been one of them.
            state |= negative_state(tower, detector.classes, detector.origin)
    state |= extend_blend(state, known)
    return replace(detector, head=blended_head(state), state=state)


def source_of(
    images: str | Path | Source | Iterable[ImageLike], labels: Iterable[str] | None, classes: ClassList
) -> Source:
    if isinstance(images, Source):
        return images
    if labels is None:
        if not isinstance(images, str | Path):
            raise VosoError("these images are unlabelled; give a class name for each")
        return open_labelled(str(images), classes)
    given, names = list(several(images)), [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(given) != len(names):
        raise VosoError(f"there are {len(given)} images but {len(names)} labels")
    return Source.of(
        "the given images", [_sample(*entry) for entry in zip(range(len(given)), given, names, strict=True)]
    )


def _sample(number: int, image: ImageLike, label: str) -> Sample:
    if isinstance(image, str | Path):
        return Sample(str(image), label, FileSlice(str(image)))
    if not isinstance(image, bytes):
        to_image(image).save(encoded := io.BytesIO(), "PPM")
        image = encoded.getvalue()
    return Sample(f"image {number}", label, image)

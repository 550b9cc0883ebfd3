"""Features for the forgetting study."""

import tempfile
from pathlib import Path

import torch

from clip_voso.api.detector import Detector
from clip_voso.clip.recipe import DEFAULT_TEMPLATE
from clip_voso.continual.study import Labelled, Study, check_splits, run_study
from clip_voso.data.classes import ClassList
from clip_voso.data.samples import Source
from clip_voso.data.selection import select_images
from clip_voso.detect.fitting import labelled_features
from clip_voso.features.clip.vision import ClipEncoder
from clip_voso.features.encoder import Head


def study_forgetting(
    detector: Detector,
    train: Source,
    test: Source,
    splits: int,
    *,
    classes: ClassList | None = None,
    shots: int = 0,
    test_shots: int = 0,
    seed: int = 0,
    cache: Path | None = None,
) -> tuple[Study, ClassList]:
    """Run the study on the features of `detector`'s encoder. Its head and classes play no part."""
    encoder = detector.encoder
    with tempfile.TemporaryDirectory() as scratch:
        training = select_images(train, classes, encoder.runtime, Path(scratch), seed=seed, shots=shots)
        classes = training.classes
        check_splits(splits, len(classes))
        testing = select_images(test, classes, encoder.runtime, Path(scratch), seed=0, shots=test_shots)
        sets = []
        for name, selection in {"training images": training, "test images": testing}.items():
            batches = labelled_features(encoder, selection.train.as_source(name), int, cache)
            features, labels, _ = map(torch.cat, zip(*batches, strict=True))
            sets.append(Labelled(features.cpu(), labels))
    zero_shot = None
    if isinstance(encoder, ClipEncoder):
        zero_shot = Head(encoder.text.embed_templates(classes.names, [DEFAULT_TEMPLATE]).cpu(), torch.zeros(()))
    return run_study(sets[0], sets[1], len(classes), splits, seed, zero_shot), classes

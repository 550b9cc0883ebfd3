"""The first and last steps of every training run, whatever it trains: choosing images, and calibrating."""

from dataclasses import replace
from pathlib import Path

import torch

from clip_voso.base.console import say
from clip_voso.base.files import tensor_fingerprint
from clip_voso.data.classes import ClassList
from clip_voso.data.samples import Source
from clip_voso.data.selection import Selection, select_images
from clip_voso.detect.detector import Detector
from clip_voso.detect.fitting import calibrate
from clip_voso.detect.threshold import images_needed
from clip_voso.training.runs import DETECTOR_FILE, Run
from clip_voso.voso.settings import TrainingSettings


def choose_images(
    run: Run, recipe: TrainingSettings, train: Source, val: Source | None, classes: ClassList | None
) -> Selection:
    if classes:
        classes.check(train)
    selection = select_images(
        train,
        classes,
        run.runtime,
        run.scratch,
        seed=recipe.seed,
        shots=recipe.shots,
        hold_out=0 if val else recipe.calibration_images,
        fewest_held_out=images_needed(recipe.accept),
    )
    if val:
        selection.classes.check(val, unlabelled_ok=True)
    images = selection.train
    columns = {"digests": images.digests, "labels": images.labels, "lots": images.lots}
    run.data["images"] = tensor_fingerprint({name: torch.tensor(column) for name, column in columns.items()})
    run.data["classes"] = selection.classes.names
    held_out = f", and {len(selection.held_out)} held out for the threshold" if len(selection.held_out) else ""
    say(f"{len(images)} training images in {len(selection.classes)} classes{held_out}")
    return selection


def held_out_source(selection: Selection, val: Source | None) -> Source:
    return val or selection.held_out.as_source("the held-out images")


def finish(
    run: Run,
    recipe: TrainingSettings,
    detector: Detector,
    selection: Selection,
    val: Source | None,
    file: str = DETECTOR_FILE,
    cache: Path | None = None,
) -> Detector:
    """Note what the detector was trained on, set its threshold, and save it."""
    detector = replace(
        detector,
        state=detector.state | {"trained_on": torch.tensor(selection.train.digests)},
        origin=detector.origin
        | {"source": Path(selection.source).name, "images": len(selection.train), "unreadable": selection.unreadable},
    )
    detector = calibrate(detector, held_out_source(selection, val), recipe.accept, cache)
    if run.runtime.is_main:
        detector.save(run.folder / file)
    say(f"saved {run.folder / file}")
    return detector

from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from clip_voso.base.defaults import DEFAULT_BACKBONE, DEFAULT_SECOND_ENCODER
from clip_voso.cli import options
from clip_voso.cli.options import FASTEST, Speed, text


def run(
    source: Annotated[Positional[str], arg(metavar="SOURCE", help="labelled images, or a corrected scores.csv")],
    out: Path,
    detector: options.DetectorFlag = None,
    classes: Annotated[str | None, text("C", f"names for the source's labels: {options.CLASSES}")] = None,
    val: Annotated[str | None, text("SOURCE", "held-out images of old and new classes, for a new threshold")] = None,
    accept: Annotated[float | None, text("RATE", "for --val (default: the old threshold's rate, or 0.95)")] = None,
    backbone: options.BackboneFlag = None,
    second_encoder: Annotated[str | None, text("NAME", "for a new detector: a timm model, or none")] = None,
    overwrite: options.Overwrite = False,
    cache: options.CacheFlag = None,
    speed: Speed = FASTEST,
) -> None:
    """Add images and classes to a detector, or start one from nothing.

    Args:
        out: the new detector's file
    """
    from clip_voso.base.console import say
    from clip_voso.cli.outputs import claim
    from clip_voso.data.sources import open_source
    from clip_voso.detect.detector import Detector

    held_out = open_source(val, "val") if val else None
    claim(out, overwrite, source.partition("::")[0], detector, classes, held_out, backbone)
    if detector:
        learner = Detector.load(detector, backbone=backbone, second_encoder=second_encoder, device=speed.single())
    else:
        second_encoder = second_encoder or DEFAULT_SECOND_ENCODER
        learner = Detector.streaming(backbone or DEFAULT_BACKBONE, second_encoder=second_encoder, device=speed.single())
    accept = accept or (learner.threshold.accept if learner.threshold else 0.95)
    learner.partial_fit(source, names=classes, cache=cache)
    (learner.calibrate(held_out, accept, cache) if held_out else learner).save(out)
    say(f"saved {out}, with {len(learner.classes)} classes")

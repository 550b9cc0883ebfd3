"""Add images and classes to a detector, or start a streaming-LDA one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from clip_voso.base.errors import VosoError
from clip_voso.cli import options
from clip_voso.clip.recipe import DEFAULT_BACKBONE


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="labelled images, or a corrected scores.csv")
    parser.add_argument("--detector", metavar="D", help=f"{options.DETECTOR}, which is left as it is")
    parser.add_argument("--classes", metavar="C", help=f"names for the source's labels: {options.CLASSES}")
    parser.add_argument("--val", metavar="SOURCE", help="held-out images of old and new classes, for a new threshold")
    parser.add_argument("--accept", type=float, metavar="RATE", help="default: the old threshold's rate, or 0.95")
    options.add_backbone(parser)
    options.add_output(parser, "the new detector's file")
    options.add_speed(parser)


def run(args: Namespace) -> None:
    from clip_voso.api.detector import Detector
    from clip_voso.api.learning import learn
    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.classes import load_classes
    from clip_voso.data.corrections import open_labelled
    from clip_voso.data.sources import open_source
    from clip_voso.detect.fitting import calibrate
    from clip_voso.training.runs import DETECTOR_FILE

    if args.detector and args.out.resolve() in (
        Path(args.detector).resolve(),
        Path(args.detector, DETECTOR_FILE).resolve(),
    ):
        raise VosoError(f"{args.out} is the input detector, which is never changed; choose another --out")
    claim_output(args.out, args.overwrite)
    val, runtime = (open_source(args.val) if args.val else None, Runtime.single(args.precision, compile=args.compile))
    if args.detector:
        before = Detector.load(args.detector, backbone=args.backbone, device=runtime)
    else:
        before = Detector.streaming(args.backbone or DEFAULT_BACKBONE, device=runtime)
    after = learn(
        before, open_labelled(args.source, before.classes), load_classes(args.classes) if args.classes else None
    )
    if val:
        after = calibrate(after, val, args.accept or (before.threshold.accept if before.threshold else 0.95))
    after.save(args.out)
    say(f"saved {args.out}, with {len(after.classes)} classes")

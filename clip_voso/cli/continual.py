"""Study forgetting: streaming LDA against fine-tuning, over class splits."""

import json
from argparse import ArgumentParser, Namespace

from clip_voso.cli import options
from clip_voso.clip.recipe import DEFAULT_BACKBONE


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--train", required=True, metavar="SOURCE", help=f"labelled images: {options.SOURCE}")
    parser.add_argument("--test", required=True, metavar="SOURCE", help="labelled test images")
    parser.add_argument("--splits", type=options.positive, default=5, metavar="N", help="1 is an IID stream")
    parser.add_argument("--classes", metavar="C", help=f"{options.CLASSES} (default: the source's)")
    parser.add_argument("--detector", metavar="D", help="take the features from this detector's model")
    parser.add_argument("--shots", type=options.count, default=0, metavar="N", help="training images per class")
    parser.add_argument("--test-shots", type=options.count, default=0, metavar="N", help="test images per class")
    parser.add_argument("--seed", type=options.count, default=0, metavar="N", help="decides the shots and their order")
    options.add_backbone(parser)
    options.add_output(parser, "the folder for metrics.json and forgetting.png")
    options.add_speed(parser, cache=True)


def run(args: Namespace) -> None:
    from clip_voso.api.continual import study_forgetting
    from clip_voso.api.detector import Detector
    from clip_voso.base.files import claim_output, write_text
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.classes import load_classes
    from clip_voso.data.sources import open_source
    from clip_voso.report import plots
    from clip_voso.report.tables import print_study

    train, test = open_source(args.train, "train"), open_source(args.test)
    classes = load_classes(args.classes) if args.classes else None
    for name in ("metrics.json", "forgetting.png"):
        claim_output(args.out / name, args.overwrite)
    runtime = Runtime.single(args.precision, compile=args.compile)
    if args.detector:
        detector = Detector.load(args.detector, backbone=args.backbone, device=runtime)
    else:
        detector = Detector.streaming(args.backbone or DEFAULT_BACKBONE, device=runtime)
    sizes = {"shots": args.shots, "test_shots": args.test_shots}
    study, classes = study_forgetting(
        detector, train, test, args.splits, classes=classes, seed=args.seed, cache=args.cache, **sizes
    )
    results = study.as_json() | {"classes": classes.names}
    print_study(results)
    plots.save(plots.forgetting(study.overall, study.matrices, study.references), args.out / "forgetting.png")
    write_text(args.out / "metrics.json", json.dumps(results, indent=1))

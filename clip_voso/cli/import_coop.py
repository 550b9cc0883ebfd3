"""Turn a CoOp or LoCoOp checkpoint into a detector."""

from argparse import ArgumentParser, Namespace

from clip_voso.cli import options
from clip_voso.clip.recipe import DEFAULT_BACKBONE


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="such as prompt_learner/model.pth.tar-50")
    parser.add_argument("--classes", required=True, metavar="C", help=options.CLASSES)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="the model that it was trained on")
    parser.add_argument("--name-position", choices=("end", "middle", "front"), default="end", help="as in training")
    options.add_output(parser, "the detector's file")


def run(args: Namespace) -> None:
    from clip_voso.api.detector import Detector
    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output

    claim_output(args.out, args.overwrite)
    Detector.from_coop(args.checkpoint, args.classes, backbone=args.backbone, name_position=args.name_position).save(
        args.out
    )
    say(f"saved {args.out}, for the backbone {args.backbone} with the class name at the {args.name_position}")

"""Train a ResNet from scratch on small images."""

from argparse import ArgumentParser, Namespace

from clip_voso.cifar.recipe import CifarRecipe
from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    epilog = "With up to 31 classes, the masked view's Beta and weight and both temperatures are CIFAR-10's."
    train = parser.add_subparsers(required=True).add_parser("train", help=__doc__, epilog=epilog, allow_abbrev=False)
    options.add_training(train, CifarRecipe)
    train.add_argument("--aux", metavar="SOURCE", help="real outliers, for the recipes oe and mixoe")
    train.add_argument("--cam-model", metavar="D", help="an earlier run that gives the CAMs, in place of stage one")


def run(args: Namespace) -> None:
    from clip_voso.api.detector import Detector
    from clip_voso.cifar.job import train_network
    from clip_voso.data.sources import open_source

    inputs = options.training_inputs(args)
    train_network(
        recipe_name=args.recipe,
        overrides=options.recipe_overrides(args, CifarRecipe),
        aux=open_source(args.aux, "train") if args.aux else None,
        cam_model=Detector.load(args.cam_model, device=inputs["runtime"]) if args.cam_model else None,
        **inputs,
    )

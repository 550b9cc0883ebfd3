"""Options that several commands share."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clip_voso.base.errors import VosoError
from clip_voso.base.settings import Settings
from clip_voso.clip.recipe import DEFAULT_BACKBONE, DEFAULT_TEMPLATE

if TYPE_CHECKING:
    from clip_voso.api.detector import Detector
    from clip_voso.base.runtime import Runtime

SOURCE = "an image, folder, shards, URL, parquet file, hf:NAME:SPLIT, CSV or image list"
CLASSES = "imagenet, or a file with a name or `folder,name` on each line"
DETECTOR = "a run folder or a detector file"


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def add_output(parser: ArgumentParser, what: str, required: bool = True) -> None:
    parser.add_argument("--out", type=Path, required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace finished output")


def add_speed(parser: ArgumentParser, cache: bool = False) -> None:
    precisions = "auto", "fp32", "bf16", "fp16"
    parser.add_argument("--precision", choices=precisions, default="auto", help="auto takes the device's fastest")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, which pays on long jobs")
    if cache:
        parser.add_argument("--cache", type=Path, metavar="DIR", help="keep image features here, and reuse them")


def add_backbone(parser: ArgumentParser) -> None:
    parser.add_argument("--backbone", help=f"the open_clip model (default: the detector's, or {DEFAULT_BACKBONE})")


def add_detector(parser: ArgumentParser, several: bool = False, scoring: bool = True) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []} if several else {}
    parser.add_argument("--detector", metavar="D", help=DETECTOR, **many)
    parser.add_argument("--classes", metavar="C", help=f"{CLASSES}: zero-shot, or new names for a detector's prompt")
    add_backbone(parser)
    if not scoring:
        parser.set_defaults(templates=DEFAULT_TEMPLATE, negative_words=None)
        return
    parser.add_argument("--score", metavar="NAME", help="a built-in score or module:function", **many)
    parser.add_argument(
        "--templates", default=DEFAULT_TEMPLATE, help="for zero-shot: a template, a file, simple or openai"
    )
    parser.add_argument("--negative-words", type=Path, metavar="FILE", help="more negative labels, one per line")


def open_detector(args: Namespace, runtime: "Runtime", path: str | None, score: str | None = None) -> "Detector":
    """The detector that the options of `add_detector` describe."""
    from clip_voso.api.detector import Detector
    from clip_voso.base.plugins import find
    from clip_voso.data.tables import read_lines
    from clip_voso.detect.scores import SCORES

    if score:
        find("score", score, SCORES)  # A misspelling is caught before the model loads.
    if path:
        detector = Detector.load(path, backbone=args.backbone, device=runtime)
        detector = detector.with_classes(args.classes) if args.classes else detector
    elif args.classes:
        backbone = args.backbone or DEFAULT_BACKBONE
        detector = Detector.zero_shot(args.classes, backbone=backbone, templates=args.templates, device=runtime)
    else:
        raise VosoError("pass --detector, or --classes for zero-shot scoring")
    if args.negative_words:
        detector = detector.with_negative_words(read_lines(args.negative_words))
    return detector.with_score(score) if score else detector


def add_training(parser: ArgumentParser, recipe_type: type[Settings]) -> None:
    parser.add_argument("--train", required=True, metavar="SOURCE", help=f"labelled images: {SOURCE}")
    parser.add_argument("--val", metavar="SOURCE", help="other ID images, for the threshold (default: held out)")
    parser.add_argument("--classes", metavar="C", help=f"{CLASSES} (default: the source's)")
    add_output(parser, "the run's folder; the same command resumes an unfinished run")
    parser.add_argument("--recipe", default="voso", help=f"{', '.join(recipe_type.built_in)} or a TOML file")
    parser.add_argument("--log-with", nargs="+", default=[], metavar="TRACKER", help="such as tensorboard or wandb")
    add_speed(parser)
    group = parser.add_argument_group("recipe settings", "Each overrides the recipe. Defaults shown are voso's.")
    for spec in fields(recipe_type):
        default: Any = spec.default
        if isinstance(default, bool):
            form: dict[str, Any] = {"action": BooleanOptionalAction}
        elif isinstance(default, tuple):
            form = {"type": float, "nargs": 2, "metavar": ("A", "B")}
        elif spec.metadata["choices"]:
            form = {"choices": spec.metadata["choices"]}
        else:
            form = {"type": type(default), "metavar": "TEXT" if isinstance(default, str) else "N"}
        help = f"{spec.metadata['help']} (default: {default!r})"
        group.add_argument(f"--{spec.name.replace('_', '-')}", default=SUPPRESS, help=help, **form)


def recipe_overrides(args: Namespace, recipe_type: type[Settings]) -> dict[str, Any]:
    return {spec.name: getattr(args, spec.name) for spec in fields(recipe_type) if spec.name in args}


def training_inputs(args: Namespace) -> dict[str, Any]:
    """The arguments that the options of `add_training` give either learner."""
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.classes import load_classes
    from clip_voso.data.sources import open_source

    return {
        "train": open_source(args.train, "train"),
        "val": open_source(args.val) if args.val else None,
        "classes": load_classes(args.classes) if args.classes else None,
        "out": args.out,
        "runtime": Runtime.launched(args.precision, args.compile),
        "overwrite": args.overwrite,
        "log_with": args.log_with,
    }

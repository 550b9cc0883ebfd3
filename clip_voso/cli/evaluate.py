"""Measure detectors on ID and OOD test sets, and write a report."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from clip_voso.base.errors import VosoError
from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--id", required=True, metavar="SOURCE", help="in-distribution test images")
    parser.add_argument("--ood", required=True, nargs="+", action="extend", metavar="[NAME=]SOURCE", help="OOD sets")
    options.add_detector(parser, several=True)
    parser.add_argument("--zero-shot", action="store_true", help="add a zero-shot row for the detectors' classes")
    parser.add_argument("--resamples", type=options.count, default=1000, metavar="N", help="for bootstrap intervals")
    options.add_output(parser, "the folder for report.html, metrics.json and the tables")
    options.add_speed(parser, cache=True)


def run(args: Namespace) -> None:
    from clip_voso.api.evaluation import evaluate
    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.sources import open_source
    from clip_voso.report.evaluation import OUTPUTS, write_evaluation

    id_source = open_source(args.id)
    ood_sources = {name: open_source(spec) for name, spec in named(args.ood, taken=("id", "mean")).items()}
    for name in OUTPUTS:
        claim_output(args.out / name, args.overwrite)
    runtime = Runtime.launched(args.precision, args.compile)
    paths = named(args.detector, taken=("zero-shot",) if args.zero_shot else ()) or {"zero-shot": ""}
    detectors = {name: options.open_detector(args, runtime, path) for name, path in paths.items()}
    if args.zero_shot:
        detectors = {"zero-shot": next(iter(detectors.values())).without_training(args.templates), **detectors}
    comparison = evaluate(detectors, id_source, ood_sources, args.score, resamples=args.resamples, cache=args.cache)
    if runtime.is_main:
        write_evaluation(comparison, args.out)
    say(f"\nwrote {args.out / 'report.html'}")


def named(specs: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """`NAME=PATH`, or else as much of the end of each path as tells them apart."""
    given = [None if Path(spec).exists() else re.fullmatch(r"([\w .+-]+)=(.+)", spec) for spec in specs]
    for depth in range(1, 6):
        found = {
            match[1] if match else _tail(spec, depth): match[2] if match else spec
            for spec, match in zip(specs, given, strict=True)
        }
        if len(found) == len(specs) and not found.keys() & set(taken):
            return found
    raise VosoError(f"give each set and detector its own name, other than {' or '.join(taken)}, as in NAME=PATH")


def _tail(spec: str, depth: int) -> str:
    path = re.sub(r"(/detector)?\.(safetensors|parquet|csv|txt|npy|mat|tar)$", "", spec.partition("?")[0])
    return "/".join(Path(path.rpartition("@")[2]).parts[-depth:]) or Path(spec).resolve().name

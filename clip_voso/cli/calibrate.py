"""Set a detector's threshold on held-out ID images."""

from argparse import ArgumentParser, Namespace

from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="ID images that did not train the detector")
    options.add_detector(parser)
    parser.add_argument("--accept", type=float, default=0.95, metavar="RATE", help="share of ID images to accept")
    options.add_output(parser, "the calibrated detector's file")
    options.add_speed(parser, cache=True)


def run(args: Namespace) -> None:
    from dataclasses import replace

    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.sources import open_source

    source = open_source(args.source)
    claim_output(args.out, args.overwrite)
    runtime = Runtime.launched(args.precision, args.compile)
    detector = replace(options.open_detector(args, runtime, args.detector), threshold=None)
    detector = (detector.with_score(args.score) if args.score else detector).calibrate(source, args.accept, args.cache)
    if runtime.is_main:
        detector.save(args.out)
    say(f"saved {args.out}")

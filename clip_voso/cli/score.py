"""Give each image a class, a score and a verdict."""

from argparse import ArgumentParser, Namespace

from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE)
    options.add_detector(parser)
    options.add_output(parser, "the CSV file")
    options.add_speed(parser, cache=True)


def run(args: Namespace) -> None:
    from clip_voso.base.console import say, warn
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.sources import open_source
    from clip_voso.detect.scoring import write_scores

    source = open_source(args.source)
    claim_output(args.out, args.overwrite)
    detector = options.open_detector(args, Runtime.launched(args.precision, args.compile), args.detector, args.score)
    counts = write_scores(detector, source, args.out, args.cache)
    if counts["unreadable"]:
        warn(f"{counts['unreadable']} of {counts.total()} images are unreadable; their rows have no score")
    verdicts = f"{counts['true']} accepted, {counts['false']} rejected"
    if not detector.threshold:
        verdicts = "is_id is empty until `clip-voso calibrate` sets a threshold"
    say(f"wrote {counts.total()} rows to {args.out}: {verdicts}")

"""Draw saliency, both virtual outliers and their soft labels for a few images."""

from argparse import ArgumentParser, Namespace

from clip_voso.base.errors import VosoError
from clip_voso.cli import options

MOST_IMAGES = 32


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE)
    options.add_detector(parser, scoring=False)
    parser.add_argument("--count", type=options.positive, default=6, metavar="N", help=f"images, up to {MOST_IMAGES}")
    parser.add_argument("--seed", type=options.count, default=0, metavar="N", help="decides the images and draws")
    options.add_output(parser, "the PNG file")
    options.add_speed(parser)


def run(args: Namespace) -> None:
    from clip_voso.api.preview import make_preview
    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.classes import ClassList
    from clip_voso.data.sources import open_source
    from clip_voso.report import plots

    if args.count > MOST_IMAGES:
        raise VosoError(f"a sheet holds at most {MOST_IMAGES} images")
    source = open_source(args.source)
    claim_output(args.out, args.overwrite)
    if not args.detector and not args.classes:
        labels = (source.known_labels or {sample.label for sample in source.samples()}) - {None}
        args.classes = ClassList.found_in(source, labels) if len(labels) > 1 else "imagenet"
    detector = options.open_detector(args, Runtime.single(args.precision, compile=args.compile), args.detector)
    plots.save(plots.preview_sheet(*make_preview(detector, source, args.count, args.seed)), args.out)
    say(f"wrote {args.out}")

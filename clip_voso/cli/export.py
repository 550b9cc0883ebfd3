"""Write a detector as one file."""

from argparse import ArgumentParser, Namespace

from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("detector", metavar="D", help=options.DETECTOR)
    formats = "safetensors", "context", "coop", "onnx"
    parser.add_argument("--format", choices=formats, default=formats[0], help="context is the prompt alone")
    parser.add_argument("--classes", metavar="C", help=f"apply the context to other names: {options.CLASSES}")
    parser.add_argument("--score", metavar="NAME", help="another score, which drops the threshold")
    options.add_backbone(parser)
    options.add_output(parser, "the file")
    parser.set_defaults(negative_words=None)


def run(args: Namespace) -> None:
    from clip_voso.api.export import EXPORTERS
    from clip_voso.base.console import say
    from clip_voso.base.files import claim_output
    from clip_voso.base.runtime import Runtime

    claim_output(args.out, args.overwrite)
    detector = options.open_detector(args, Runtime.single("fp32", "cpu"), args.detector, args.score)
    EXPORTERS[args.format](detector, args.out)
    say(f"saved {args.out}")

"""The `clip-voso` command."""

import argparse
import sys
from collections.abc import Sequence

from clip_voso.base.errors import VosoError
from clip_voso.cli import (
    calibrate,
    cifar,
    continual,
    demo,
    evaluate,
    export,
    import_coop,
    learn,
    preview,
    score,
    shard,
    train,
)

COMMANDS = {
    "demo": demo,
    "shard": shard,
    "train": train,
    "score": score,
    "evaluate": evaluate,
    "calibrate": calibrate,
    "export": export,
    "import": import_coop,
    "preview": preview,
    "cifar": cifar,
    "learn": learn,
    "continual": continual,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("clip-voso", description='Make an image classifier say "none of my classes".')
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        args.run(args)
    except VosoError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

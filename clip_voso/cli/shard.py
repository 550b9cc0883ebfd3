"""Write any source as shuffled webdataset shards."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from clip_voso.cli import options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=options.SOURCE)
    options.add_output(parser, "the shard folder (default: under data_shards/)", required=False)
    parser.add_argument("--classes", metavar="C", help=f"{options.CLASSES} (default: the source's)")
    parser.add_argument("--shard-size", type=options.positive, default=1250, metavar="N", help="images per shard")
    parser.add_argument("--seed", type=options.count, default=0, metavar="N", help="decides the shuffle")


def run(args: Namespace) -> None:
    from clip_voso.base.console import say
    from clip_voso.base.runtime import Runtime
    from clip_voso.data.classes import load_classes
    from clip_voso.data.shards import write_shards
    from clip_voso.data.sources import open_source

    source = open_source(args.source, "train")
    out = args.out or Path("data_shards") / re.sub(r"\W+", "-", "-".join(Path(source.name).parts[-2:])).strip("-")
    manifest = write_shards(
        source,
        out,
        load_classes(args.classes) if args.classes else None,
        shard_size=args.shard_size,
        seed=args.seed,
        overwrite=args.overwrite,
        threads=Runtime.single(device="cpu").cores,
    )
    say(f"wrote {manifest['count']} images of {len(manifest['classes'])} classes to {out}")

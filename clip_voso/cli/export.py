from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from clip_voso.cli import options
from clip_voso.cli.options import NO_CHANGES, Model


def run(
    detector: Annotated[Positional[str], arg(metavar="D", help=options.DETECTOR)],
    out: Path,
    format: Literal["safetensors", "context", "coop", "onnx"] = "safetensors",
    score: options.ScoreFlag = None,
    overwrite: options.Overwrite = False,
    model: Model = NO_CHANGES,
) -> None:
    """Write a detector as one file.

    Args:
        out: the file
        format: context is the prompt alone
    """
    from dataclasses import replace

    from clip_voso.api.export import EXPORTERS
    from clip_voso.base.console import say
    from clip_voso.base.runtime import Runtime
    from clip_voso.cli.outputs import claim

    claim(out, overwrite, detector, *model.files)
    runtime = Runtime.single("fp32", "cpu")
    # A graph computes in fp32. The other formats run nothing, so they keep the precision that the threshold has.
    EXPORTERS[format](model.open(detector, replace(runtime, idle=format != "onnx"), score), out)
    say(f"saved {out}")

from pathlib import Path

from clip_voso.cli import options
from clip_voso.cli.options import FASTEST, NO_CHANGES, Model, Speed


def run(
    source: options.SourceArgument,
    out: Path,
    detector: options.DetectorFlag = None,
    accept: float = 0.95,
    score: options.ScoreFlag = None,
    overwrite: options.Overwrite = False,
    cache: options.CacheFlag = None,
    model: Model = NO_CHANGES,
    speed: Speed = FASTEST,
) -> None:
    """Set a detector's threshold on ID images that did not train it.

    Args:
        out: the calibrated detector's file
        accept: share of ID images to accept
    """
    from clip_voso.base.console import say
    from clip_voso.cli.outputs import claim
    from clip_voso.data.sources import open_source

    images, runtime = open_source(source), speed.launched()
    claim(out, overwrite, images, detector, *model.files)
    calibrated = model.open(detector, runtime, score).calibrate(images, accept, cache)
    if runtime.is_main:
        calibrated.save(out)
    say(f"saved {out}")

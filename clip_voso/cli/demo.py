import shlex
from pathlib import Path

from clip_voso.base.errors import VosoError
from clip_voso.cli import options
from clip_voso.cli.dispatch import dispatch
from clip_voso.cli.options import FASTEST, Speed

KNOWN = "zero", "one", "two", "three", "four", "five"
SHOTS, SPARE, TEST = 16, 5, 16  # Images of each digit


def run(
    out: Path, overwrite: options.Overwrite = False, backbone: options.BackboneFlag = None, speed: Speed = FASTEST
) -> None:
    """Run the whole job on scikit-learn's digits: 0 to 5 are known, and 6 to 9 are not.

    Args:
        out: the demo's folder
    """
    from clip_voso.base.console import say

    unfinished = out / ".clip-voso-demo"
    if out.is_dir() and any(out.iterdir()) and not unfinished.exists() and not overwrite:
        raise VosoError(f"{out} is not empty; choose another --out, or pass --overwrite")
    write_digits(out / "images")
    unfinished.touch()
    model = ["--precision", speed.precision, *(["--backbone", backbone] if backbone else [])]
    commands = [
        ["shard", out / "images/train", "--out", out / "shards"],
        # A tenth of the negative vocabulary keeps the first run short.
        ["train", "--train", out / "shards", "--shots", SHOTS, "--negative-share", 0.1, "--out", out / "run", *model],
        ["evaluate", "--id", out / "images/test", "--ood", out / "images/unknown", "--detector", out / "run",
         "--zero-shot", "--out", out / "report", *model],
        ["export", out / "run", "--out", out / "digits.safetensors"],
    ]  # fmt: skip
    for command in commands:
        words = [str(word) for word in command]
        say(f"\n$ clip-voso {shlex.join(words)}")
        dispatch([*words, "--overwrite"])
    unfinished.unlink()


def write_digits(folder: Path) -> None:
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit in range(10):
        rows = np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit))
        places = {f"unknown/{digit}": rows[:TEST]}
        if digit < len(KNOWN):
            places = {f"test/{KNOWN[digit]}": rows[:TEST], f"train/{KNOWN[digit]}": rows[TEST:][: SHOTS + SPARE]}
        for place, chosen in places.items():
            (folder / place).mkdir(parents=True, exist_ok=True)
            for row in chosen:
                ink = Image.fromarray((255 - digits.images[row] * 255 / 16).astype(np.uint8))
                ink.resize((64, 64), Image.Resampling.BICUBIC).save(folder / place / f"{row}.png")

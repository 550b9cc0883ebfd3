"""Time the default's encoding for `train` at 1,000 classes of 100 images, beside CLIP's own passes.

python -m scripts.benchmarks.bank_filling LABELLED_IMAGENET_SOURCE

The prompt learns from a clean and a masked view of every image, and only the memory's sample passes through the second
encoder. Both costs are linear in the images, so a few are timed, with the sample's share as it would be at that size.
"""

import argparse
import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

from clip_voso.base.runtime import Runtime
from clip_voso.data.classes.class_list import imagenet
from clip_voso.data.samples import Source
from clip_voso.data.sampling.selection import select_images
from clip_voso.data.sources.opening import open_source
from clip_voso.prompt.bank.filling import BankSpec, open_bank
from clip_voso.prompt.bank.views import Rows, ViewMaker
from clip_voso.prompt.detector_spec import DetectorSpec
from clip_voso.prompt.lookup import resolve_recipe
from clip_voso.prompt.objective import objective_of
from scripts.benchmarks.timing import describe, side_by_side

WHOLE_JOB = 100_000


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--images", type=int, default=64)
    args = parser.parse_args()
    runtime = Runtime.single()
    describe(runtime)
    source = Source.of("images", list(islice(open_source(args.source).samples(), args.images)))
    recipe = resolve_recipe()
    inputs = objective_of(recipe).inputs
    detector = DetectorSpec(recipe, inputs, runtime, source, None)
    clip = detector.encoders[0]
    zero_shot = clip.text.embed_templates(imagenet().names, [recipe.template])

    with tempfile.TemporaryDirectory() as work:
        spec = BankSpec(Path(work), recipe, detector.encoders, inputs, detector.remembered)
        table = select_images(source, imagenet(), runtime, spec.root, seed=0).train
        maker = ViewMaker(detector.encoders, table, imagenet(), zero_shot, recipe)
        sample = np.arange(round(len(table) * spec.room / WHOLE_JOB))
        views = clip.normalise(torch.zeros(2 * len(table), 3, *clip.preprocess.size, device=runtime.device))
        banks = (spec.root / f"bank{number}" for number in count())

        def fill():
            sampled = dict.fromkeys(spec.sampled_views, sample)
            open_bank(next(banks), maker, Rows.of(len(table)), spec.training_views, sampled)

        def clips_passes():
            for batch in views.split(runtime.batch_size(clip.preprocess.size)):
                clip(batch)

        seconds = side_by_side({"bank": fill, "CLIP": clips_passes}, rounds=2, warm_up=False)
    print(f"{len(table)} images, of which {len(sample)} are in the sample ({spec.room:,} of {WHOLE_JOB:,})")
    print(f"bank {seconds['bank']:.1f} s, CLIP {seconds['CLIP']:.1f} s: {seconds['bank'] / seconds['CLIP']:.2f}x")


if __name__ == "__main__":
    main()

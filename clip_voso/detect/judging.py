"""How a detector judges many images: one by one, or together."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from clip_voso.base.cores import map_on_cores
from clip_voso.base.errors import VosoError
from clip_voso.data.given import Images, several, to_image
from clip_voso.data.images import Preprocess
from clip_voso.data.samples import Source, digest
from clip_voso.data.stream import Item, batched
from clip_voso.detect.calibration import HeldOut
from clip_voso.detect.prediction import Outputs, Prediction
from clip_voso.detect.session import KnownImages, Session
from clip_voso.detect.tally import Tally
from clip_voso.features.encoder import extract
from clip_voso.features.stream import feature_batches

if TYPE_CHECKING:
    from clip_voso.detect.detector import Detector


def predict(detector: "Detector", images: Images, adapt: bool) -> list[Prediction]:
    frozen, preprocess = copy.copy(detector), detector.encoder.preprocess  # Another thread may call `partial_fit`.
    tally = frozen.tally(adapt)
    for batch in batched(several(images), detector.runtime.batch_size(preprocess.size)):
        pixels = _decoded(batch, preprocess)
        with torch.no_grad():
            features = extract(detector.encoders, detector.runtime.upload(pixels), frozen.needs)
        tally.add(frozen.judge(features), features, [digest(row.numpy().tobytes()) if adapt else 0 for row in pixels])
    return frozen.predictions(frozen.judge_together(*tally.joined()) if adapt and tally else tally.outputs())


def _decoded(batch: list[Any], preprocess: Preprocess) -> Tensor:
    def load(image: Any) -> Tensor:
        return preprocess.pixels(to_image(image))

    are_files = all(isinstance(image, str | Path | bytes) for image in batch)  # An open image may be given twice.
    return torch.stack(map_on_cores(load, batch) if are_files else list(map(load, batch)))


def judge_source(
    detector: "Detector", source: Source, title: str, cache: Path | None, adapt: bool
) -> Iterator[tuple[Item, Prediction | None]]:
    tally, waiting = detector.tally(adapt), []
    for items, encoded, features in feature_batches(detector.encoders, source, detector.needs, title, cache):
        if not adapt:
            yield from _paired(items, detector.predictions(detector.judge(features)) if encoded else [])
            continue
        waiting += [item._replace(pixels=None if item.pixels is None else torch.empty(0)) for item in items]
        if encoded:
            tally.add(detector.judge(features), features, [item.digest for item in encoded])
    if adapt:
        shares = detector.runtime.gather(tally)
        found = detector.predictions(detector.judge_together(*Tally.merged(shares).joined()))
        yield from _paired(waiting, found[sum(map(len, shares[: detector.runtime.rank])) :])


def judge_together(
    detector: "Detector", embeddings: Sequence[Tensor], outputs: Outputs, digests: np.ndarray | None
) -> Outputs:
    held_out, memory = _held_out(detector), detector.knowledge.memory
    with torch.no_grad():
        labels = detector.head(*map(detector.runtime.upload, held_out.features)).argmax(dim=-1).cpu()
    known = KnownImages.of(held_out, labels, memory.examples if memory else None)
    embeddings = [rows.cpu() for rows in embeddings]
    if digests is None:
        digests = np.array([digest(row.half().numpy().tobytes()) for row in embeddings[0]])
    assert detector.threshold
    return outputs._replace(scores=Session(known, detector.threshold.value).scores(embeddings, outputs.scores, digests))


def tally(detector: "Detector", adapt: bool) -> Tally:
    return Tally(detector.head.inputs(detector.encoders) if adapt and _held_out(detector) else [])


def _held_out(detector: "Detector") -> HeldOut:
    if not detector.calibration or not detector.calibration.held_out:
        raise VosoError("judging images together needs held-out known ones; `clip-voso calibrate` stores some")
    return detector.calibration.held_out


def _paired(items: list[Item], predictions: list[Prediction]) -> Iterator[tuple[Item, Prediction | None]]:
    remaining = iter(predictions)
    return ((item, None if item.pixels is None else next(remaining)) for item in items)

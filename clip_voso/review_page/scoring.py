"""The one pass of the detector over the images under review.

It keeps all that the page needs of each image (prediction, embeddings, thumbnail and saliency map), so that no image
goes through the encoders twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from clip_voso.base.web.pictures import thumbnail
from clip_voso.data.samples import Source, count_of
from clip_voso.detector.detector import Detector
from clip_voso.detector.predicting import prediction_buffer, refine_transductively
from clip_voso.detector.prediction import Outputs
from clip_voso.detector.prediction_buffer import PredictionBuffer
from clip_voso.encoders.encoder import PATCHES
from clip_voso.encoders.feature_stream import feature_batches
from clip_voso.review_page.saliency import saliency_directions, saliency_maps

LARGE_SIDE = 224
SMALL_SIDE = 128
MOST_LARGE_THUMBNAILS = 2000  # A longer source gets small thumbnails, which keep the page quick to open.


@dataclass(frozen=True)
class ScoredImages:
    """The readable images of a source, in its order. An image's position in these columns is called its row.

    Attributes:
        keys: Each image's name in the source.
        positions: Each image's position among all the source's samples, the unreadable ones included.
        digests: The hash of each image's bytes.
        thumbnails: The pixels that the model saw, as WebP files in base 64.
        embeddings: One [images, dimensions] tensor for each input of the detector's head.
        outputs: Each image's class, confidence and score.
        plain_outputs: The same before transductive refinement.
        saliency: uint8 maps [images, height, width], or None if the encoder gives no patch features.
        unreadable: The keys of the images that could not be decoded.
    """

    keys: list[str]
    positions: list[int]
    digests: list[int]
    thumbnails: list[str]
    embeddings: list[Tensor]
    outputs: Outputs
    plain_outputs: Outputs
    saliency: Tensor | None
    unreadable: list[str]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The images of several `parts`, one after the other. Each keeps its position in its own source."""
        maps = [part.saliency for part in parts if part.saliency is not None]
        return cls(
            keys=[key for part in parts for key in part.keys],
            positions=[position for part in parts for position in part.positions],
            digests=[digest for part in parts for digest in part.digests],
            thumbnails=[picture for part in parts for picture in part.thumbnails],
            embeddings=[torch.cat(rows) for rows in zip(*(part.embeddings for part in parts), strict=True)],
            outputs=_joined_outputs([part.outputs for part in parts]),
            plain_outputs=_joined_outputs([part.plain_outputs for part in parts]),
            saliency=torch.cat(maps) if maps else None,
            unreadable=[key for part in parts for key in part.unreadable],
        )


def _joined_outputs(parts: list[Outputs]) -> Outputs:
    return Outputs(*map(np.concatenate, zip(*parts, strict=True)))


@torch.no_grad()
def score_images(detector: Detector, source: Source, adapt: bool, cache: Path | None) -> ScoredImages:
    """Score every image of a source.

    Args:
        detector: The detector under review.
        source: The images.
        adapt: Whether to refine the scores transductively, as `score --adapt` does.
        cache: The folder of the feature store, if features are to be kept and reused.
    """
    directions = saliency_directions(detector)
    pipeline = detector.pipeline
    needs = pipeline.needs if directions is None else pipeline.needs | {PATCHES}
    total = count_of(source.parts)
    buffer = prediction_buffer(pipeline, adapt) if adapt else PredictionBuffer(detector.head.inputs(detector.encoders))

    keys: list[str] = []
    positions: list[int] = []
    thumbnails: list[str] = []
    unreadable: list[str] = []
    maps: list[Tensor] = []
    for items, encoded, features in feature_batches(detector.encoders, source, needs, "reviewing", cache):
        for item in items:
            if item.pixels is None:
                unreadable.append(item.key)
                continue
            side = SMALL_SIDE if (total or len(keys)) > MOST_LARGE_THUMBNAILS else LARGE_SIDE
            positions.append(len(keys) + len(unreadable))
            keys.append(item.key)
            thumbnails.append(thumbnail(item.pixels.numpy(), item.aspect, side))
        if not encoded:
            continue
        outputs = pipeline.predict_features(features)
        buffer.add(outputs, features, [item.digest for item in encoded])
        if directions is not None:
            maps.append(saliency_maps(features[PATCHES], directions[outputs.classes], detector.encoder.preprocess.size))

    embeddings, plain_outputs, digests = buffer.joined()
    outputs = refine_transductively(pipeline, embeddings, plain_outputs, digests) if adapt else plain_outputs
    return ScoredImages(
        keys=keys,
        positions=positions,
        digests=buffer.digests,
        thumbnails=thumbnails,
        embeddings=[rows.float() for rows in embeddings],
        outputs=outputs,
        plain_outputs=plain_outputs,
        saliency=torch.cat(maps) if maps else None,
        unreadable=unreadable,
    )

"""Class activation maps for the review page: which patches of an image look most like its predicted class.

The map is the dot product of each patch feature with the class's direction, as in CAM (Zhou et al., 2016, "Learning
Deep Features for Discriminative Localization"). The direction is the class's mean less the mean over all classes.
It needs no gradient, so it comes free with the pass that scores the images.
"""

import math

from torch import Tensor

from clip_voso.detector.detector import Detector
from clip_voso.detector.heads.linear import LinearHead
from clip_voso.encoders.clip.vision import class_directions
from clip_voso.evaluation.report.saliency import smoothed


def saliency_directions(detector: Detector) -> Tensor | None:
    """What sets each class apart from the rest, in the space of the first encoder's patch features.

    Args:
        detector: The detector whose classes are meant.

    Returns:
        A [classes, dimensions] tensor on the detector's device, or None if its encoder gives no patch features.
    """
    if not detector.encoder.has_patches:
        return None
    fit_state = detector.fit_state
    if fit_state.memory and fit_state.statistics.counts.all():
        means = fit_state.statistics.means.float()
    elif fit_state.class_text:
        means = fit_state.text.class_embeddings
    else:
        assert isinstance(detector.head, LinearHead)
        means = detector.head.weight
    return class_directions(means).to(detector.runtime.device)


def saliency_maps(patches: Tensor, directions: Tensor, size: tuple[int, int]) -> Tensor:
    """Smoothed uint8 maps [images, height, width], on the host.

    Args:
        patches: Patch features [images, patches, dimensions], in reading order.
        directions: The direction of each image's class, [images, dimensions].
        size: The (height, width) of the encoder's input, which gives the shape of the patch grid.
    """
    grid_height = _grid_height(patches.shape[1], size)
    activations = (patches.float() @ directions[:, :, None]).view(len(patches), grid_height, -1)
    return (255 * smoothed(activations)).round().byte().cpu()


def _grid_height(patches: int, size: tuple[int, int]) -> int:
    """The divisor of `patches` that makes the grid's shape closest to the image's."""
    height, width = size
    ideal = math.sqrt(patches * height / width)
    divisors = (side for side in range(1, patches + 1) if patches % side == 0)
    return min(divisors, key=lambda side: abs(side - ideal))

"""Which images the page shows, in which groups, and what it suggests calling them."""

from collections import Counter
from typing import Literal, NamedTuple

import numpy as np
import torch

from clip_voso.detect.detector import Detector
from clip_voso.report.review.findings import Findings
from clip_voso.report.review.grouping import LookAlikes
from clip_voso.report.review.reasons import RivalWords

Section = Literal["rejected", "borderline", "accepted"]

MOST_SHOWN = 20_000
BORDERLINE_SHARE = 0.2  # Of the known images that pass, this many are borderline.
SUGGESTED_WORDS = 3


class Group(NamedTuple):
    section: Section
    rows: list[int]  # Of the findings
    closest_class: str  # The class that most of its images got
    words: list[str]


def class_labels(detector: Detector) -> list[str]:
    """What to call each class so that `learn` knows which one is meant."""
    classes = detector.classes
    counts = Counter(name.casefold() for name in classes.names)
    return [id if counts[name.casefold()] > 1 else name for id, name in zip(classes.ids, classes.names, strict=True)]


def known_scores(detector: Detector) -> np.ndarray:
    """The held-out images' scores, sorted. Version 1 files kept none."""
    assert detector.calibration
    return np.sort(detector.calibration.scores.numpy())


def arrange(detector: Detector, found: Findings, words: RivalWords | None) -> list[Group]:
    assert detector.threshold
    scores, classes, limit = found.outputs.scores, found.outputs.classes, detector.threshold.value
    known = known_scores(detector) if len(known_scores(detector)) else scores
    sure = np.quantile(known[known >= limit], BORDERLINE_SHARE) if (known >= limit).any() else limit
    shown = scores.argsort(kind="stable")[:MOST_SHOWN]
    rejected, borderline, accepted = np.split(shown, np.searchsorted(scores[shown], [limit, sure]))

    memory, labels = detector.knowledge.memory, class_labels(detector)
    alike = LookAlikes(found.embeddings, memory.examples if memory else None)
    sections: dict[Section, list[np.ndarray]] = {
        "rejected": alike.groups(np.sort(rejected)),
        "borderline": alike.groups(np.sort(borderline)),
        "accepted": [accepted[classes[accepted] == row] for row in np.unique(classes[accepted])],
    }
    groups = [(section, rows) for section, members in sections.items() for rows in members]
    centres = torch.stack([found.embeddings[0][rows].mean(dim=0) for _, rows in groups])
    names = words.names(centres, SUGGESTED_WORDS) if words else [[] for _ in groups]
    return [
        Group(section, rows.tolist(), labels[np.bincount(classes[rows]).argmax()], suggested)
        for (section, rows), suggested in zip(groups, names, strict=True)
    ]

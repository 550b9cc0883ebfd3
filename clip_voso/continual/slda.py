"""Streaming linear discriminant analysis (Hayes and Kanan 2020) on a detector's frozen features."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.base.console import say, warn
from clip_voso.base.errors import VosoError
from clip_voso.data.classes import ClassList, canonical, named_labels, unlabelled
from clip_voso.data.samples import Label, Source
from clip_voso.data.stream import decoded_batches
from clip_voso.detect.detector import Detector
from clip_voso.detect.fitting import MAX_NEIGHBOURS
from clip_voso.detect.statistics import ClassStatistics

ROWS_PER_UPDATE = 256  # An update touches the whole scatter matrix, however few its rows.


class _Labeller:
    """Gives each label the position of its class, opening new classes as they appear."""

    def __init__(self, classes: ClassList, source: Source, names: ClassList | None) -> None:
        self.classes, self.source, self.names = classes, source, names
        self.match = (names or classes).matcher(source)
        self.named = named_labels(source)
        self.positions: dict[Label, int] = {}
        self.new: dict[str, tuple[int, str, str]] = {}  # Position, id and name, by canonical id

    def __call__(self, label: Label) -> int:
        if label not in self.positions:
            self.positions[label] = self._place(label)
        return self.positions[label]

    def _place(self, label: Label) -> int:
        if label is None:
            raise unlabelled(self.source)
        name = self.source.prompt_names.get(label) if isinstance(label, int) else None
        if self.names:
            id, name = self.names.ids[self.match(label)], self.names.names[self.match(label)]
        elif isinstance(label, str) or label in self.named:
            id = label if isinstance(label, str) else self.named[label]
        else:
            raise VosoError(f"{self.source.name} has integer labels but no class names; pass --classes")
        if (known := self.classes.find(id)) is not None:
            return known
        entry = len(self.classes) + len(self.new), id, name or ClassList.of([id]).names[0]
        return self.new.setdefault(canonical(id), entry)[0]


@torch.no_grad()
def absorb(detector: Detector, source: Source, names: ClassList | None = None) -> Detector:
    """One pass that adds a source to the statistics and the class list. The head is left for the caller.

    Images that the detector has already learned are skipped. If all are, it is returned as it is.
    """
    state, known = dict(detector.state), len(detector.classes)
    place = _Labeller(detector.classes, source, names)
    for label in source.known_labels & {None}:
        place(label)
    statistics = ClassStatistics.from_state(state) if "class_counts" in state else None
    seen = set(state["trained_on"].tolist()) if "trained_on" in state else set()
    before, unreadable, repeated = len(seen), 0, 0
    pending: list[tuple[Tensor, Tensor]] = []

    def update() -> None:
        nonlocal statistics
        features, labels = map(torch.cat, zip(*pending, strict=True))
        statistics = statistics or ClassStatistics.empty(known, features.shape[1])
        statistics.grow(known + len(place.new))
        statistics.update(features, labels)
        if "neighbours" in state:
            room = max(0, MAX_NEIGHBOURS - len(state["neighbours"]))
            state["neighbours"] = torch.cat([state["neighbours"], F.normalize(features[:room], dim=-1).half()])
        pending.clear()

    encoder = detector.encoder
    for items, pixels in decoded_batches(source, encoder.preprocess, encoder.runtime, "learning"):
        unreadable += len(items) - len(pixels)
        rows, labels = [], []
        for row, item in enumerate(item for item in items if item.pixels is not None):
            if item.digest not in seen:
                seen.add(item.digest)
                rows.append(row)
                labels.append(place(item.label))
        repeated += len(pixels) - len(rows)
        if rows:
            features = encoder(encoder.normalise(encoder.runtime.upload(pixels[rows]))).features
            pending.append((features, torch.tensor(labels)))
        if sum(len(labels) for _, labels in pending) >= ROWS_PER_UPDATE:
            update()
    if pending:
        update()

    if unreadable:
        if len(seen) == before and not repeated:
            raise VosoError(f"none of the images of {source.name} is readable")
        warn(f"{unreadable} unreadable images of {source.name} are left out")
    say(f"learned {len(seen) - before} images and {len(place.new)} new classes; {repeated} images were known already")
    if statistics is None or len(seen) == before:
        return detector
    new = [place.new[key] for key in sorted(place.new)]  # Sorted, so that the order of arrival leaves no trace.
    order = [*range(known), *(position for position, _, _ in new)]
    statistics.counts, statistics.means = statistics.counts[order], statistics.means[order]
    classes = detector.classes.extended(ClassList.of([id for _, id, _ in new], [name for _, _, name in new]))
    state |= statistics.to_state() | {"trained_on": torch.tensor(sorted(seen))}
    return replace(detector, classes=classes if new else detector.classes, state=state)


def as_slda(detector: Detector) -> Detector:
    """The classifier and the Mahalanobis score that a detector's statistics give."""
    state = {name: value for name, value in detector.state.items() if name not in ("activation_limit", "neighbours")}
    head = ClassStatistics.from_state(state).head()
    return Detector(detector.encoder, head, detector.classes, "mahalanobis", state, origin={"learner": "slda"})

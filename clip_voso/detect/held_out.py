"""Which images may set a threshold."""

from collections import Counter
from functools import cache

from clip_voso.base.console import warn
from clip_voso.base.errors import VosoError
from clip_voso.base.runtime import Runtime
from clip_voso.data.classes import ClassList, named_labels
from clip_voso.data.samples import Label, Source
from clip_voso.data.stream import Item


class HeldOutFilter:
    """Lets through images that are new to the detector and, if labelled, of its classes."""

    def __init__(self, classes: ClassList, source: Source, trained_on: set[int]) -> None:
        self.classes, self.source, self.trained_on = classes, source, trained_on
        self.match, self.named = classes.matcher(source), named_labels(source)
        self.is_foreign = cache(self._is_foreign)
        self.foreign: Counter[str] = Counter()
        self.trained = 0
        if source.known_labels and all(map(self.is_foreign, source.known_labels)):
            raise VosoError(
                f"{source.name} has none of the detector's classes, only labels such as "
                f"{min(map(self._shown, source.known_labels))!r}. A threshold is set on known images; "
                "if these are, give them without labels, in one folder or as a pattern such as 'val/*/*.jpg'"
            )

    def __call__(self, item: Item) -> bool:
        if self.is_foreign(item.label):
            self.foreign[self._shown(item.label)] += 1
            return False
        self.trained += item.digest in self.trained_on
        return item.digest not in self.trained_on

    def report(self, runtime: Runtime) -> None:
        if foreign := sum(runtime.gather(self.foreign), Counter()):
            names = ", ".join(sorted(foreign)[:5]) + (", ..." if len(foreign) > 5 else "")
            warn(f"{foreign.total()} images of {self.source.name} are of other classes ({names}), and are left out")
        if trained := sum(runtime.gather(self.trained)):
            warn(f"{trained} images of {self.source.name} trained this detector, and are left out")

    def _is_foreign(self, label: Label) -> bool:
        if label is None or (isinstance(label, int) and label not in self.named and not self.classes.numbered):
            return False  # Nothing says what it is.
        try:
            self.match(label)
        except VosoError:
            return True
        return False

    def _shown(self, label: Label) -> str:
        return self.named.get(label, str(label)) if isinstance(label, int) else str(label)

"""Class lists, and matching a source's labels to them by identity."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from clip_voso.base.errors import VosoError
from clip_voso.data.samples import Label, Source
from clip_voso.data.tables import SEPARATORS, read_rows, read_text

ID_HEADERS = "folder", "directory", "wnid", "synset", "id", "index", "label", "class"
NAME_HEADERS = "name", "class name", "prompt", "description", "label", "class"
HEADING = re.compile(
    r"#.*|.*:|(.* )?(classes|labels|categories|names)( .*)?"
    r"|((class|label|category|folder) ?)?(name|id|list)?|species|breed|prompt|text|description"
)


@dataclass(frozen=True)
class ClassList:
    """`ids` tell classes apart, `names` go into prompts and may repeat, `numbers` are reported.

    `numbered` says that the order was given, not made up by sorting, so bare integer labels can be trusted.
    """

    ids: tuple[str, ...]
    names: tuple[str, ...]
    numbers: tuple[int, ...]
    numbered: bool = True

    def __post_init__(self) -> None:
        for name in ("ids", "names", "numbers"):  # They are lists when read from JSON.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, ids: Sequence[str], names: Sequence[str] | None = None, numbered: bool = True) -> "ClassList":
        """Classes in the given order. WordNet ids get ImageNet's names and numbers."""
        wnids = _as_imagenet(ids)
        if wnids is None:
            names = names or [_readable_name(id) for id in ids]
            return cls(tuple(ids), tuple(names), tuple(range(len(ids))), numbered)
        numbers = [imagenet()._by_id[wnid][0] for wnid in wnids]
        return cls(tuple(wnids), tuple(names or (imagenet().names[n] for n in numbers)), tuple(numbers))

    @classmethod
    def found_in(cls, source: Source, labels: Iterable[Label]) -> "ClassList":
        """The classes that occur among a source's `labels`."""
        present = set(labels)
        if None in present:
            raise unlabelled(source)
        if all(isinstance(label, str) for label in present):
            spellings = {canonical(str(label)): str(label) for label in sorted(present, key=str, reverse=True)}
            return cls.of(sorted(spellings.values()), numbered=False)
        if not source.label_names:
            raise VosoError(f"{source.name} has integer labels but no class names; pass --classes")
        named = named_labels(source)
        if missing := present - named.keys():
            raise VosoError(f"{source.name}: label {missing.pop()!r} has no class name")
        numbers = sorted(number for number in named if number in present)
        wording = [source.prompt_names[number] for number in numbers] if source.prompt_names else None
        # Our own shards number their classes by sorting, as their folders did.
        classes = cls.of([named[number] for number in numbers], wording, numbered=not wording)
        return classes if _as_imagenet(classes.ids) else replace(classes, numbers=tuple(numbers))

    def require_several(self, origin: str, fewest: int = 2) -> "ClassList":
        if len(self) < fewest:
            found = f"a single class ({self.ids[0]!r})" if self.ids else "no class"
            raise VosoError(f"{origin} has {found}" + ("; a classifier needs at least two" if fewest > 1 else ""))
        if repeated := [rows for rows in self._by_id.values() if len(rows) > 1]:
            raise VosoError(f"{origin} lists the class {self.ids[repeated[0][0]]!r} twice")
        return self

    def extended(self, new: "ClassList") -> "ClassList":
        """These classes, with their numbers, and then the `new` ones."""
        first = max(self.numbers, default=-1) + 1
        numbers = range(first, first + len(new)) if self.ids else new.numbers
        return ClassList(self.ids + new.ids, self.names + new.names, (*self.numbers, *numbers), numbered=False)

    def find(self, label: str) -> int | None:
        """The position of the class that a folder name, class name or WordNet id means."""
        spelling = canonical(label)
        for index, key in (
            (self._by_id, spelling),
            (self._by_name, spelling),
            (self._by_name, canonical(_readable_name(label))),
        ):
            if len(rows := index.get(key, [])) > 1:
                ids = " or ".join(self.ids[row] for row in rows)
                raise VosoError(f"the label {label!r} could mean {ids}; use one of those")
            if rows:
                return rows[0]
        return None

    def take(self, rows: Sequence[int]) -> "ClassList":
        ids, names = tuple(self.ids[row] for row in rows), tuple(self.names[row] for row in rows)
        return ClassList(ids, names, tuple(self.numbers[row] for row in rows), self.numbered)

    def positions_of(self, other: "ClassList") -> list[int] | None:
        """Where each of the `other` classes is in this list, if all are in it."""
        rows = [self.find(id) for id in other.ids]
        found = [row for row in rows if row is not None]
        return found if len(set(found)) == len(other) else None

    def refuse_bare_numbers(self, labels: Iterable[Label]) -> None:
        """Among named classes, a number may mean one of them or a new one."""
        if self.ids and not any(id.isdecimal() for id in self.ids):
            for label in labels:
                if str(label).isdecimal():
                    raise VosoError(f"`labels` must be class names, such as {self.ids[0]!r}, not numbers like {label}")

    def matcher(self, source: Source) -> Callable[[Label], int]:
        """A function from the labels of `source` to positions in this list."""
        named = named_labels(source)
        by_number = {number: row for row, number in enumerate(self.numbers)}

        @cache
        def match(label: Label) -> int:
            if label is None:
                raise unlabelled(source)
            text = named.get(label, str(label)) if isinstance(label, int) else label
            row = self.find(text)
            if row is None and text.isdecimal() and label not in named:
                if not self.numbered:
                    raise VosoError(f"{source.name} has integer labels but no class names to match by")
                row = by_number.get(int(text))
            if row is None:
                raise VosoError(f"{source.name}: the label {text!r} is not among the {len(self)} classes")
            return row

        return match

    def check(self, source: Source, unlabelled_ok: bool = False) -> None:
        """Refuse a source now if it is known to hold a label outside these classes."""
        match = self.matcher(source)
        for label in sorted(source.known_labels - ({None} if unlabelled_ok else set()), key=str):
            match(label)

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return _positions(self.ids)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _positions(self.names)


def unlabelled(source: Source) -> VosoError:
    return VosoError(f"{source.name} has unlabelled images; give each class a sub-folder, or use a labelled list")


def canonical(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split()).rstrip(".\0")


@cache
def imagenet() -> ClassList:
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return ClassList(tuple(ImageNetInfo("imagenet-1k").label_names()), IMAGENET_CLASSNAMES, tuple(range(1000)))


def load_classes(
    spec: str | Path | Iterable[str] | Mapping[Any, str] | ClassList, *, fewest_classes: int = 2
) -> ClassList:
    """`imagenet`, a list of names, a dict of ids to names, or a file that holds any of those."""
    if isinstance(spec, ClassList):
        return spec
    if isinstance(spec, str | Path):
        return _read_classes(spec).require_several(str(spec), fewest_classes)
    return _given_classes(spec).require_several("classes", fewest_classes)


def _given_classes(given: Any) -> ClassList:
    if isinstance(given, bytes | Set) or not isinstance(given, Iterable):
        raise VosoError(
            f"classes must be a list of names, a dict of ids to names, a file or 'imagenet', not {type(given).__name__}"
        )
    names = list(given.values() if isinstance(given, Mapping) else given)
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise VosoError(f"classes must hold names as text, but holds {name!r}")
    names = [str(name) for name in names]
    if not isinstance(given, Mapping):
        return ClassList.of(names)
    if not all(isinstance(key, str | Integral) for key in given):
        raise VosoError("classes must have text or integers as its keys")
    if all(isinstance(key, Integral) for key in given):
        by_number = dict(sorted(zip(map(int, given), names, strict=True)))
        return replace(ClassList.of(list(by_number.values())), numbers=tuple(by_number))
    return ClassList.of(list(map(str, given)), names)


def _read_classes(spec: str | Path) -> ClassList:
    if str(spec).lower() == "imagenet":
        return imagenet()
    path = Path(spec)
    if not path.is_file():
        raise VosoError(f"{path}: no such class list; give a file or 'imagenet'")
    text = read_text(path)
    lines = [name for line in text.splitlines() if (name := line.strip(f" {SEPARATORS}"))]
    if _as_imagenet(lines):
        return ClassList.of(lines)
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    rows = [
        (line, cells)
        for line, row in _below_header(read_rows(path, text, separator))
        if (cells := list(filter(None, row)))
    ]
    if all(len(row) == 1 for _, row in rows):
        return ClassList.of([row[0] for _, row in rows])
    for line, row in rows:
        if len(row) == 1:
            raise VosoError(
                f"{path}, line {line}: {row[0]!r} is a name alone, but other lines are `folder{separator}name`; "
                f"use one form throughout, and quote names that hold {separator!r}"
            )
    ids, names = [row[0] for _, row in rows], [", ".join(row[1:]) for _, row in rows]
    return ClassList.of(ids, names)


def _below_header(rows: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """If there is a header, the id and name cells that it points to, without any title or other columns."""
    for position, (_, row) in enumerate(rows[:10]):
        header = [canonical(cell) for cell in row]
        ids = [header.index(word) for word in ID_HEADERS if word in header][:1]
        names = [header.index(word) for word in NAME_HEADERS if word in header and [header.index(word)] != ids][:1]
        if ids and names:
            return [(line, [cells[i] for i in ids + names if i < len(cells)]) for line, cells in rows[position + 1 :]]
    while rows and all(HEADING.fullmatch(canonical(cell)) for cell in rows[0][1]):
        rows = rows[1:]
    return rows


def _positions(labels: Sequence[str]) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for row, label in enumerate(labels):
        positions[canonical(label)].append(row)
    return dict(positions)


def _is_wnid(label: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", label))


def _readable_name(label: str) -> str:
    if _is_wnid(label) and label in imagenet()._by_id:
        return imagenet().names[imagenet()._by_id[label][0]]
    if _is_wnid(label) and label in _wordnet_lemmas():
        return _wordnet_lemmas()[label].split(",")[0]
    return " ".join(label.replace("_", " ").split())


@cache
def _wordnet_lemmas() -> dict[str, str]:
    from timm.data import ImageNetInfo

    return dict(ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True))  # type: ignore[arg-type]


def _as_imagenet(labels: Sequence[str]) -> Sequence[str] | None:
    """The WordNet ids of `labels`, if those are ImageNet's ids or its 1000 names in order."""
    if labels and all(_is_wnid(label) and label in imagenet()._by_id for label in labels):
        return labels
    if len(labels) != 1000:
        return None
    # Published lists differ in a few spellings, so nine in ten must agree.
    agreeing = sum(
        canonical(label) in (canonical(name), canonical(lemmas), canonical(lemmas.split(",")[0]))
        for label, name, wnid in zip(labels, imagenet().names, imagenet().ids, strict=True)
        for lemmas in [_wordnet_lemmas().get(wnid, name)]
    )
    return imagenet().ids if agreeing >= 900 else None


def named_labels(source: Source) -> dict[int, str]:
    names = list(source.label_names.values())
    return dict(zip(source.label_names, _as_imagenet(names) or names, strict=True))

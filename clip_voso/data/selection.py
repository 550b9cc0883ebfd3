"""Choosing the training and held-out images of a source, and giving random access to them.

The choice depends on the seed and the images' keys alone, never on shard order or the number of processes.
"""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clip_voso.base.console import progress, warn
from clip_voso.base.errors import VosoError
from clip_voso.base.files import atomic
from clip_voso.base.hashing import fingerprint
from clip_voso.base.runtime import Runtime
from clip_voso.data.classes import ClassList
from clip_voso.data.decoding import UnreadableImage, decode
from clip_voso.data.samples import FileSlice, Part, Sample, Source, digest, lot
from clip_voso.data.stream import batched, prefetch, report_unreadable

SCHEMA = pa.schema(
    {"key": pa.large_string(), "label": pa.large_string(), "lot": pa.int64()}
    | {"path": pa.large_binary(), "offset": pa.int64(), "size": pa.int64()}
)
SPARES_PER_CLASS = 16  # Candidates beyond the shots, which stand in for unreadable ones.
UNCHECKED, UNREADABLE = -1, -2


@dataclass(frozen=True)
class ImageTable:
    """Readable, labelled images in the order of their lots. `labels` are positions in a class list."""

    table: pa.Table
    labels: np.ndarray
    digests: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def lots(self) -> np.ndarray:
        return self.table["lot"].to_numpy()

    def sample(self, row: int) -> Sample:
        key, path, offset, size = (self.table[name][row].as_py() for name in ("key", "path", "offset", "size"))
        return Sample(key, int(self.labels[row]), FileSlice(path.decode(errors="surrogateescape"), offset, size))

    def take(self, rows: np.ndarray) -> "ImageTable":
        return ImageTable(self.table.take(rows), self.labels[rows], self.digests[rows])

    def as_source(self, name: str) -> Source:
        runs = [range(start, min(start + 64, len(self))) for start in range(0, len(self), 64)]
        return Source(name, [Part(lambda run=run: map(self.sample, run), len(run)) for run in runs])  # type: ignore[misc]


@dataclass(frozen=True)
class Selection:
    classes: ClassList
    train: ImageTable
    held_out: ImageTable
    unreadable: list[str]
    source: str


def select_images(
    source: Source,
    classes: ClassList | None,
    runtime: Runtime,
    scratch: Path,
    *,
    seed: int,
    shots: int = 0,
    hold_out: int = 0,
    fewest_held_out: int = 1,
    fewest_classes: int = 2,
) -> Selection:
    """Take `shots` images of each class (0: all), and hold out at most `hold_out` others.

    Images that do not lie plainly on a local disk are copied to `scratch`, if they stand a chance.
    """
    parts = runtime.share(list(enumerate(source.parts)))
    shortlist = _Shortlist(shots, hold_out)
    tables = []
    with progress("listing images", len(parts)) as advance:
        for number, part in parts:
            name = fingerprint(source.name, number, seed, shots, hold_out, runtime.world_size)
            tables.append(_list_part(part, shortlist, seed, scratch / name if source.remote else None, scratch))
            advance(1)
    table = pa.concat_tables(runtime.gather_shares(tables)).sort_by("lot").combine_chunks()

    spellings = table["label"].chunk(0).dictionary_encode()
    found = [json.loads(text) for text in spellings.dictionary.to_pylist()]
    classes = classes or ClassList.found_in(source, found).require_several(source.name, fewest_classes)
    labels = np.array(list(map(classes.matcher(source), found)))[spellings.indices.to_numpy()]
    images = ImageTable(table, labels, np.full(len(labels), UNCHECKED))

    while True:
        train, held_out = _split(images, shots, hold_out, fewest_held_out)
        chosen = np.concatenate([train, held_out])
        if not len(unchecked := chosen[images.digests[chosen] == UNCHECKED]):
            break
        images.digests[unchecked] = _check(images, unchecked, source.name, runtime)

    unreadable = table["key"].take(np.flatnonzero(images.digests == UNREADABLE)).to_pylist()
    counts = np.bincount(labels[train], minlength=len(classes))
    if np.count_nonzero(counts) < fewest_classes:
        found_in = "fewer than two classes" if fewest_classes > 1 else "no class"
        raise VosoError(f"{source.name} has readable images of {found_in}")
    if unreadable:
        warn(f"{len(unreadable)} unreadable images of {source.name} are left out")
    if short := np.count_nonzero(counts < max(shots, 1)):
        warn(f"{short} of {len(classes)} classes have {f'fewer than {shots}' if shots > 1 else 'no'} images")
    held_out = held_out[~np.isin(images.digests[held_out], images.digests[train])]  # Copies are not held out.
    return Selection(classes, images.take(train), images.take(held_out), unreadable, source.name)


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """How many earlier rows have the same label."""
    order = labels.argsort(kind="stable")
    ranks = np.empty(len(labels), dtype=np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


class _Shortlist:
    """Tells whether an image could still be chosen: low lots train, and high ones are held out."""

    def __init__(self, shots: int, hold_out: int) -> None:
        self.shots, self.hold_out = shots, hold_out
        self.lowest: dict[str, list[int]] = defaultdict(list)
        self.highest: list[int] = []

    def admits(self, label: str, number: int) -> bool:
        if not self.shots:
            return True
        trains = _among_top(self.lowest[label], -number, self.shots + SPARES_PER_CLASS)
        return _among_top(self.highest, number, 2 * self.hold_out) or trains


def _among_top(heap: list[int], value: int, size: int) -> bool:
    if len(heap) < size:
        heapq.heappush(heap, value)
        return True
    return heapq.heappushpop(heap, value) != value


def _list_part(part: Part, shortlist: _Shortlist, seed: int, memo: Path | None, scratch: Path) -> pa.Table:
    """A part's candidates. A remote part's are remembered in `memo`, so that a resumed run skips the download."""
    if memo and memo.exists():
        return pq.read_table(memo)
    rows, copied = [], bytearray()
    pending: list[list] = []

    def flush() -> None:
        path = scratch.absolute() / f"{digest(bytes(copied)):x}.images"
        with atomic(path) as file:
            file.write_bytes(copied)
        for row in pending:
            row[3] = bytes(path)
        pending.clear()
        copied.clear()

    for sample in part.samples():
        label, number = json.dumps(sample.label), lot(seed, sample.key)
        if not shortlist.admits(label, number):
            continue
        if isinstance(sample.content, FileSlice):
            path, offset, size = sample.content
            rows.append([sample.key, label, number, path.encode(errors="surrogateescape"), offset, size])
        else:
            rows.append([sample.key, label, number, b"", len(copied), len(sample.content)])
            pending.append(rows[-1])
            copied += sample.content
            if len(copied) > 2**25:
                flush()
    if pending:
        flush()
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=SCHEMA) if rows else SCHEMA.empty_table()
    if memo:
        with atomic(memo) as file:
            pq.write_table(table, file)
    return table


def _split(images: ImageTable, shots: int, hold_out: int, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    usable = np.flatnonzero(images.digests != UNREADABLE)
    ranks = rank_in_class(images.labels[usable])
    if shots:
        leftover = usable[ranks >= shots]
        return usable[ranks < shots], leftover[len(leftover) - min(hold_out, len(leftover)) :]
    # A tenth, or a fifth of a small set. If even a third is too few to set a threshold, all images train.
    spare = usable[ranks >= 1]
    count = min(max(len(usable) // 10, min(math.ceil(len(usable) / 5), 100), fewest), hold_out, len(spare))
    held_out = spare[len(spare) - count :] if fewest <= count <= len(usable) / 3 else spare[:0]
    return np.setdiff1d(usable, held_out), held_out


def _check(images: ImageTable, rows: np.ndarray, source_name: str, runtime: Runtime) -> np.ndarray:
    """The digest of each row's bytes, or UNREADABLE."""

    def digests(run: list[int]) -> Iterator[int]:
        for sample in map(images.sample, run):
            try:
                data = sample.read()
                decode(data, draft=True)
                yield digest(data)
            except UnreadableImage as error:
                report_unreadable(source_name, sample.key, error)
                yield UNREADABLE

    own = rows[runtime.rank :: runtime.world_size]
    found = [np.empty(0, dtype=np.int64)]
    with progress("checking images", len(own)) as advance:
        for run in prefetch(lambda run: np.fromiter(digests(run), np.int64), batched(own, 64), runtime.cores):
            found.append(run)
            advance(len(run))
    result = np.empty(len(rows), dtype=np.int64)
    for rank, share in enumerate(runtime.gather(np.concatenate(found))):
        result[rank :: runtime.world_size] = share
    return result

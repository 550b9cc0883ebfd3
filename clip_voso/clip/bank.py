"""The feature bank: every view of every image, encoded once and kept on disk.

Each view has a folder named for its settings. A chunk file holds the ids of its rows and then the rows, and
never changes once written. So any number of runs can share a bank, and each encodes only the rows it lacks.
"""

import json
import math
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clip_voso.base.console import progress, say
from clip_voso.base.errors import VosoError
from clip_voso.base.files import atomic, fingerprint, write_text
from clip_voso.base.runtime import Runtime
from clip_voso.clip.views import Rows, ViewMaker

BANK_VERSION = 1
BATCHES_PER_CHUNK = 8
RESIDENT_BYTES = 2**30  # A view that is no larger stays on the device.


class Column:
    """The stored rows of one view."""

    def __init__(self, root: Path, view: str, settings: dict, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.description = {"format": "clip-voso bank", "version": BANK_VERSION, "view": view, **settings}
        self.folder = root / f"{view}-{fingerprint(self.description)}"
        self.shape, self.dtype = shape, dtype
        self.row_bytes = math.prod(shape) * dtype.itemsize

    def write(self, ids: np.ndarray, values: Tensor) -> None:
        if not values.isfinite().all():
            raise VosoError("the image tower gave features that are not finite; try --precision fp32")
        if not (self.folder / "settings.json").exists():
            write_text(self.folder / "settings.json", json.dumps(self.description))
        with atomic(self.folder / f"{fingerprint(ids.tolist())}-{len(ids)}.rows") as path:
            path.write_bytes(ids.tobytes() + values.cpu().contiguous().numpy().tobytes())

    def locate(self, ids: np.ndarray) -> tuple[list[Path], np.ndarray, np.ndarray]:
        """The chunk files, and for each id its file's number (-1 if it is missing) and its byte offset."""
        files: list[Path] = []
        stored, numbers, offsets = ([np.empty(0, dtype)] for dtype in (np.uint64, np.int64, np.int64))
        for path in sorted(self.folder.glob("[!.]*.rows")):
            count = int(path.stem.rpartition("-")[2])
            if path.stat().st_size == count * (8 + self.row_bytes):  # A cut file counts as missing.
                stored.append(np.fromfile(path, np.uint64, count))
                numbers.append(np.full(count, len(files)))
                offsets.append(8 * count + self.row_bytes * np.arange(count))
                files.append(path)
        if not files:
            return files, np.full(len(ids), -1), np.zeros(len(ids), np.int64)
        known, first = np.unique(np.concatenate(stored), return_index=True)
        places = np.searchsorted(known, ids).clip(max=len(known) - 1)
        found = np.where(known[places] == ids, np.concatenate(numbers)[first[places]], -1)
        return files, found, np.concatenate(offsets)[first[places]]


class ColumnReader:
    """Random access to chosen rows of a column. It reads rather than maps, so memory stays flat."""

    def __init__(self, column: Column, ids: np.ndarray, runtime: Runtime) -> None:
        self.column, self.runtime = column, runtime
        self.files, self.numbers, self.offsets = column.locate(ids)
        if (self.numbers < 0).any():
            raise VosoError(f"{column.folder} lacks rows that were just written; do all processes share it?")
        small = len(ids) * column.row_bytes <= RESIDENT_BYTES
        self.resident = self._read(np.arange(len(ids))).to(runtime.device) if small else None

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        if self.resident is not None:
            return self.resident[self.runtime.upload(torch.from_numpy(rows))]
        return self.runtime.upload(self._read(rows))

    def _read(self, rows: np.ndarray) -> Tensor:
        values = torch.empty(len(rows), *self.column.shape, dtype=self.column.dtype)
        buffer = values.flatten(1).view(torch.uint8).numpy()
        order = self.numbers[rows].argsort()
        numbers, starts = np.unique(self.numbers[rows][order], return_index=True)
        for number, places in zip(numbers, np.split(order, starts[1:]), strict=False):
            with self.files[number].open("rb", buffering=0) as file:
                for place in places:
                    file.seek(self.offsets[rows[place]])
                    file.readinto(buffer[place])
        return values


def open_bank(root: Path, maker: ViewMaker, rows: Rows, views: Collection[str]) -> dict[str, ColumnReader]:
    """Encode whatever the bank lacks of these rows' views, then open them."""
    runtime = maker.encoder.runtime
    columns = {view: Column(root, view, maker.settings(view), *maker.layout(view)) for view in sorted(views)}
    ids = {view: maker.row_ids(view, rows) for view in columns}
    # One process decides what is missing, since another run may be adding rows right now.
    lacking = {view: columns[view].locate(ids[view])[1] < 0 for view in columns} if runtime.is_main else {}
    lacking = runtime.gather(lacking)[0]
    missing = np.flatnonzero(np.any(list(lacking.values()), axis=0))
    needed = sum(int(lacking[view].sum()) * column.row_bytes for view, column in columns.items())
    say(f"feature bank {root}: {len(missing)} of {len(rows.images)} rows to encode ({needed / 1e6:,.0f} MB)")
    root.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(root).free):
        raise VosoError(f"{root} needs {needed / 1e9:.1f} GB but has {free / 1e9:.1f} GB free; see --bank")

    size = BATCHES_PER_CHUNK * runtime.batch_size(maker.encoder.preprocess.size)
    chunks = runtime.share([missing[start : start + size] for start in range(0, len(missing), size)])
    jobs = ((rows.take(chunk), [view for view in columns if lacking[view][chunk].any()]) for chunk in chunks)
    with progress("encoding views", sum(map(len, chunks))) as advance:
        for chunk, encoded in zip(chunks, maker.encode(jobs), strict=True):
            for view, values in encoded.items():
                new = lacking[view][chunk]
                columns[view].write(ids[view][chunk[new]], values.cpu()[torch.from_numpy(new)])
            advance(len(chunk))
    runtime.wait()
    return {view: ColumnReader(column, ids[view], runtime) for view, column in columns.items()}

"""Writing any source as shuffled webdataset shards that hold the original image bytes."""

import io
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webdataset
from PIL import Image

from clip_voso.base.console import progress, warn
from clip_voso.base.errors import VosoError
from clip_voso.base.files import atomic, write_text
from clip_voso.data.classes import ClassList
from clip_voso.data.folders import IMAGE_SUFFIXES
from clip_voso.data.images import UnreadableImage, decode
from clip_voso.data.samples import FileSlice, Label, Sample, Source, count_of, lot
from clip_voso.data.stream import prefetch, report_unreadable
from clip_voso.data.tars import KEY_FIELD, MANIFEST, MANIFEST_FORMAT, MANIFEST_VERSION, SHARD_PREFIX, read_manifest


def write_shards(
    source: Source,
    out: Path,
    classes: ClassList | None = None,
    *,
    shard_size: int = 1250,
    seed: int = 0,
    overwrite: bool = False,
    threads: int = 4,
) -> dict[str, Any]:
    """Write the shards and return their manifest. The manifest comes last, and marks them as finished."""
    if (out / MANIFEST).exists() and not overwrite:
        raise VosoError(f"{out} already holds shards; choose another --out, or pass --overwrite")
    if foreign := [path for path in out.glob("*.tar") if not path.name.startswith(SHARD_PREFIX)]:
        raise VosoError(f"{out} holds other shards, such as {foreign[0].name}; choose another --out")
    if (out / MANIFEST).exists() and not read_manifest(str(out)):
        raise VosoError(f"{out / MANIFEST} is not a clip-voso manifest; choose another --out")
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        samples = sorted(_on_disk(source, Path(scratch) / "images"), key=lambda sample: lot(seed, sample.key))
        numbers, ids = _numbering(source, {sample.label for sample in samples}, classes)
        shards, unreadable = {}, []
        with progress("writing shards", len(samples)) as advance:
            for start in range(0, len(samples), shard_size):
                run = samples[start : start + shard_size]
                name = f"{SHARD_PREFIX}{start // shard_size:06d}.tar"
                with atomic(Path(scratch) / name) as path, path.open("wb") as file:
                    writer = webdataset.TarWriter(file, encoder=False, mtime=0)
                    for index, (sample, data, error) in enumerate(prefetch(_load, run, threads), start):
                        if error:  # It is kept, so that scoring the shards still gives it a row.
                            report_unreadable(source.name, sample.key, error)
                            unreadable.append(sample.key)
                        record = {"__key__": f"{index:09d}", _extension(data): data}
                        record["json"] = json.dumps({KEY_FIELD: sample.key}).encode()
                        if sample.label is not None:
                            record["cls"] = str(numbers[sample.label]).encode()
                        writer.write(record)
                        advance(1)
                    writer.close()
                shards[name] = len(run)

        counts = Counter(numbers[sample.label] for sample in samples if sample.label is not None)
        manifest = {
            "format": MANIFEST_FORMAT,
            "version": MANIFEST_VERSION,
            "count": len(samples),
            "classes": [{"label": n, **ids.get(n, {"id": None}), "count": counts[n]} for n in sorted(counts)],
            "shards": shards,
            "unreadable": sorted(unreadable),
        }
        (out / MANIFEST).unlink(missing_ok=True)  # Earlier shards go only now that the new ones are whole.
        for old in out.glob(f"{SHARD_PREFIX}*.tar"):
            old.unlink()
        for name in shards:
            (Path(scratch) / name).replace(out / name)
        write_text(out / MANIFEST, json.dumps(manifest, indent=1))
    if unreadable:
        warn(f"{len(unreadable)} of {len(samples)} images are unreadable; {MANIFEST} lists them")
    return manifest


def _on_disk(source: Source, spill: Path) -> Iterator[Sample]:
    """The samples, with any bytes moved to `spill`, so that a full shuffle needs little memory."""
    with spill.open("wb") as file, progress("listing images", count_of(source.parts)) as advance:
        for sample in source.samples():
            if isinstance(sample.content, bytes):
                sample = sample._replace(content=FileSlice(str(spill), file.tell(), file.write(sample.content)))
            yield sample
            advance(1)


def _numbering(
    source: Source, labels: set[Label], classes: ClassList | None
) -> tuple[dict[Label, int], dict[int, dict[str, str]]]:
    """Each label's `cls` number, and what those numbers stand for where that is known."""
    labels = labels - {None}
    if classes is None and not source.label_names and all(isinstance(label, int) for label in labels):
        return {label: int(label or 0) for label in labels}, {}
    classes = classes or ClassList.found_in(source, labels)
    match = classes.matcher(source)
    described = zip(classes.numbers, classes.ids, classes.names, strict=True)
    return (
        {label: classes.numbers[match(label)] for label in labels},
        {number: {"id": id, "name": name} for number, id, name in described},
    )


def _load(sample: Sample) -> tuple[Sample, bytes, Exception | None]:
    data = b""
    try:
        data = sample.read()
        decode(data, draft=True)
    except UnreadableImage as error:
        return sample, data, error
    return sample, data, None


def _extension(data: bytes) -> str:
    """The true format, whatever the file was called."""
    try:
        kind = (Image.open(io.BytesIO(data)).format or "").lower()
    except Exception:  # Already reported as unreadable.
        return "jpg"
    return kind if kind in IMAGE_SUFFIXES - {"jpeg"} else "jpg"

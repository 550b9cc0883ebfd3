"""Parquet files and Hugging Face data sets."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clip_voso.base.errors import VosoError
from clip_voso.data.samples import FileSlice, Part, Sample, Source

IMAGE_COLUMNS = "image", "img", "jpg", "jpeg", "png", "webp"
LABEL_COLUMNS = "label", "fine_label", "labels", "cls", "class", "category"


def open_parquet(name: str, files: list[Path]) -> Source:
    from datasets import Features

    parts, label_names = [], []
    for file in files:
        try:
            parquet = pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise VosoError(f"{file} is damaged or is not a parquet file: {error}") from error
        image, label, names = _columns(str(file), Features.from_arrow_schema(parquet.schema_arrow))
        label_names.append(names)
        first = 0
        for group in range(parquet.num_row_groups):
            rows = parquet.metadata.row_group(group).num_rows
            parts.append(Part(partial(_read_group, file, group, first, image, label), rows))
            first += rows
    if any(names != label_names[0] for names in label_names):
        raise VosoError(f"{name}: its files number their classes differently")
    return Source(name, parts, label_names[0])


def open_hub_dataset(spec: str) -> Source:
    """`hf:ORG/NAME:SPLIT` or `hf:ORG/NAME:CONFIG:SPLIT`, streamed with the user's saved token."""
    import datasets

    path, *selection = spec.removeprefix("hf:").split(":")
    if len(selection) not in (1, 2):
        raise VosoError(f"{spec}: name a split, as in hf:{path}:train")
    try:
        stream = datasets.load_dataset(path, *selection[:-1], split=selection[-1], streaming=True)
        features = stream.features or stream._resolve_features().features
    except Exception as error:  # The hub client, fsspec and each builder have errors of their own.
        raise VosoError(f"cannot open {spec}: {error}") from error
    image, label, names = _columns(spec, features)
    stream = stream.cast_column(image, datasets.Image(decode=False))

    def read(shard: int) -> Iterator[Sample]:
        try:
            for number, row in enumerate(stream.shard(stream.num_shards, shard)):
                yield _sample(f"{selection[-1]}/{shard}/{number}", row, image, label, Path())
        except Exception as error:
            raise VosoError(f"cannot read shard {shard} of {spec}: {error}") from error

    return Source(spec, [Part(partial(read, shard)) for shard in range(stream.num_shards)], names, remote=True)


def _columns(name: str, features: Mapping[str, Any]) -> tuple[str, str | None, dict[int, str]]:
    """The image column, the label column and the names of its integers."""

    def column(usual_names: tuple[str, ...], kind: str) -> str | None:
        named = [column for usual in usual_names for column in features if column.lower() == usual]
        typed = [column for column, feature in features.items() if type(feature).__name__ == kind]
        return next(iter(named + typed), None)

    image, label = column(IMAGE_COLUMNS, "Image"), column(LABEL_COLUMNS, "ClassLabel")
    if image is None:
        raise VosoError(f"{name} has no image column among {', '.join(features)}")
    return image, label, dict(enumerate(getattr(features[label], "names", []))) if label else {}


def _read_group(file: Path, group: int, first: int, image: str, label: str | None) -> Iterator[Sample]:
    try:
        batches = pq.ParquetFile(file).iter_batches(256, [group], [image, label] if label else [image])
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, first):
            yield _sample(f"{file.name}/{number}", row, image, label, file.absolute().parent)
    except (pa.ArrowException, OSError) as error:
        raise VosoError(f"{file} is damaged: {error}") from error


def _sample(key: str, row: Mapping[str, Any], image: str, label: str | None, home: Path) -> Sample:
    cell = row[image]
    content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(content, str) and content.startswith("hf://"):
        import fsspec

        with fsspec.open(content) as remote:
            content = remote.read()
    value = row[label] if label else None
    return Sample(
        key,
        None if isinstance(value, int) and value < 0 else value,
        FileSlice(str(home / content)) if isinstance(content, str) else content or b"",
    )

"""From what a user types as a SOURCE to its samples."""

import glob
from collections.abc import Callable
from pathlib import Path

from braceexpand import braceexpand

from clip_voso.base.console import say
from clip_voso.base.errors import VosoError
from clip_voso.data.arrays import open_npy, open_svhn
from clip_voso.data.columnar import open_hub_dataset, open_parquet
from clip_voso.data.folders import is_image, open_folder
from clip_voso.data.lists import open_list
from clip_voso.data.remote import is_url, shown
from clip_voso.data.samples import FileSlice, Sample, Source, count_of
from clip_voso.data.tars import TAR_SUFFIXES, is_shard_folder, open_shard_folder, open_shards

SINGLE_FILE_READERS: dict[str, Callable[[Path], Source]] = {
    ".csv": open_list,
    ".tsv": open_list,
    ".txt": open_list,
    ".npy": open_npy,
    ".mat": open_svhn,
}
MAX_PATTERN_FILES = 1_000_000
NAMED_SETS = {"cifar10": "hf:uoft-cs/cifar10", "cifar100": "hf:uoft-cs/cifar100"}


def open_source(spec: str | Path, default_split: str = "test") -> Source:
    """Open a source, and fail now if it is missing or empty."""
    source = _open(str(spec), default_split)
    known = count_of(source.parts)
    if known == 0 or (known is None and next(source.samples(), None) is None):
        raise VosoError(f"{source.name} holds no images")
    if source.skipped:
        say(f"{source.name}: passed over {len(source.skipped)} files that are not images, such as {source.skipped[0]}")
    return source


def _open(spec: str, default_split: str) -> Source:
    if is_url(spec):
        urls = _expand(spec)
        if urls[0].partition("?")[0].endswith(TAR_SUFFIXES):
            return open_shards(spec, urls)
        return open_shard_folder(spec)
    if spec.startswith("hf:"):
        return open_hub_dataset(spec)
    name, _, split = spec.partition(":")
    if name in NAMED_SETS and not Path(spec).exists():
        return open_hub_dataset(f"{NAMED_SETS[name]}:{split or default_split}")
    file, separator, option = spec.partition("::")
    if separator and Path(file).is_file():
        return (
            open_npy(Path(file), option) if file.endswith(".npy") else open_list(Path(file), Path(option).expanduser())
        )

    path = Path(spec).expanduser()
    if spec and path.is_dir():
        if is_shard_folder(path):
            return open_shard_folder(str(path))
        source = open_folder(path)
        tables = sorted(path.glob("*.parquet"))
        if tables and not source.parts:
            if len({table.stem.split("-")[0] for table in tables} & {"train", "validation", "test"}) > 1:
                raise VosoError(f"{path} holds several splits; pick one with a pattern, as in 'train-*.parquet'")
            return open_parquet(spec, tables)
        return source
    if path.is_file():
        return _open_files(spec, [path])
    files = []
    for pattern in _expand(str(path)):
        matches = sorted(glob.glob(pattern))  # noqa: PTH207
        if not spec or not matches:
            raise VosoError(f"{pattern if spec else repr(spec)}: no such file or folder")
        files += [Path(match) for match in matches]
    return _open_files(spec, list(dict.fromkeys(files)))


def _open_files(spec: str, files: list[Path]) -> Source:
    if all(file.name.endswith(TAR_SUFFIXES) for file in files):
        return open_shards(spec, [str(file) for file in files])
    if all(file.suffix.lower() == ".parquet" for file in files):
        return open_parquet(spec, files)
    if all(is_image(str(file)) for file in files):
        keys = [files[0].name] if len(files) == 1 else [file.as_posix() for file in files]
        samples = [Sample(key, None, FileSlice(str(file.absolute()))) for key, file in zip(keys, files, strict=True)]
        return Source.of(spec, samples)
    if len(files) == 1 and (reader := SINGLE_FILE_READERS.get(files[0].suffix.lower())):
        return reader(files[0])
    raise VosoError(f"{spec} is not an image, a folder, tar shards, parquet, a CSV or an image list")


def _expand(pattern: str) -> list[str]:
    try:
        names = [name for name, _ in zip(braceexpand(pattern), range(MAX_PATTERN_FILES + 1), strict=False)]
    except ValueError as error:
        raise VosoError(f"{shown(pattern)}: unbalanced braces") from error
    if len(names) > MAX_PATTERN_FILES:
        raise VosoError(f"{shown(pattern)} names more than the limit of {MAX_PATTERN_FILES:,} files")
    return names

"""Reading webdataset shards: ours, timm's, clip-benchmark's and bare tars.

Only image, `cls` and `json` members are read, so nothing in a shard is ever unpickled.
"""

import io
import json
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

from clip_voso.base.errors import VosoError
from clip_voso.base.files import check_version
from clip_voso.data.folders import has_image_suffix, is_clutter
from clip_voso.data.remote import Download, Refused, is_url, shown
from clip_voso.data.samples import MAX_IMAGE_BYTES, FileSlice, Label, Part, Sample, Source

MANIFEST = "manifest.json"
MANIFEST_FORMAT = "clip-voso shards"
MANIFEST_VERSION = 1
SHARD_PREFIX = "clip-voso-"
OWN_SHARDS = f"{SHARD_PREFIX}{'[0-9]' * 6}.tar"
KEY_FIELD = "clip_voso_key"
MAX_SIDECAR_BYTES = 2**26
TAR_SUFFIXES = ".tar", ".tar.gz", ".tgz"


def is_shard_folder(folder: Path) -> bool:
    """Whether a folder holds shards, as opposed to images that have an archive lying among them."""
    if read_manifest(str(folder)):
        return True
    if not any(folder.glob("*.tar")):
        return False
    visible = (child for child in folder.iterdir() if not is_clutter(child.name))
    return not any(child.is_dir() or has_image_suffix(child.name) for child in visible)


def open_shard_folder(folder: str) -> Source:
    folder = folder.rstrip("/")
    if manifest := read_manifest(folder):
        names = list(manifest["shards"])
    elif count := _sidecar(folder, "nshards.txt"):
        names = [f"{number}.tar" for number in range(int(count))]
    elif is_url(folder):
        raise VosoError(f"{shown(folder)} has no {MANIFEST}; name its shards, as in train-{{0000..1023}}.tar")
    else:
        names = sorted(path.name for path in Path(folder).glob("*.tar") if not is_clutter(path.name))
        if any(Path(folder).glob(OWN_SHARDS)):
            raise VosoError(f"{folder} has no {MANIFEST}: its `clip-voso shard` did not finish; run it again")
        splits = [s["filenames"] for s in _timm_splits(folder) if set(s["filenames"]) & set(names)]
        if len(splits) > 1:
            raise VosoError(f"{folder} holds several splits; pick one with a pattern, as in '*-train-*.tar'")
        names = splits[0] if splits else names
    return open_shards(folder, [f"{folder}/{name}" for name in names])


def open_shards(name: str, locations: list[str]) -> Source:
    locations = list(dict.fromkeys(locations))
    for location in locations:
        if not is_url(location) and not Path(location).is_file():
            raise VosoError(f"{location}: no such shard")
    folders = list(dict.fromkeys(_split(location)[0] for location in locations))
    described = {folder: _describe(folder) for folder in folders}
    if not folders:
        return Source(shown(name), [])
    first = described[folders[0]]
    if any(other.label_names != first.label_names for other in described.values()):
        raise VosoError(f"{shown(name)}: its folders number their classes differently")
    parts = []
    for location in locations:
        folder, file = _split(location)
        count = described[folder].counts.get(file)
        prefix = f"{folders.index(folder)}/" if len(folders) > 1 else ""
        parts.append(Part(partial(read_shard, location, count, prefix), count))
    return Source(shown(name), parts, first.label_names, first.prompt_names, first.labels, is_url(locations[0]))


def read_shard(location: str, expected: int | None, prefix: str = "") -> Iterator[Sample]:
    """A shard's samples. Images in a plain local tar are not read yet, only located."""
    count = 0
    try:
        for stem, members in groupby(_members(location), key=lambda member: member[0]):
            for sample in _samples(f"{_split(location)[1]}/{stem}", [member[1:] for member in members]):
                count += 1
                yield sample._replace(key=prefix + sample.key)
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise VosoError(f"{shown(location)} is cut short or damaged after {count} images: {error}") from error
    if expected is not None and count != expected:
        raise VosoError(f"{shown(location)} holds {count} images, but its manifest lists {expected}")


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end of the archive, which hides a cut."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(f"the archive's end marker is missing ({error})") from error


def _members(location: str) -> Iterator[tuple[str, str, bytes | FileSlice]]:
    """(Stem, extension, content) of the members that matter. A stem ends at its base name's first dot."""
    seekable = not is_url(location) and location.endswith(".tar")
    path = str(Path(location).absolute())
    with (
        _open(location) as stream,
        tarfile.open(fileobj=stream, mode="r:" if seekable else "r|*", tarinfo=_StrictHeader) as tar,
    ):
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            base = member.name.rpartition("/")[2]
            extension = base.partition(".")[2]
            image = has_image_suffix(base)
            if not member.isfile() or is_clutter(base) or not (image or extension.lower() in ("cls", "json")):
                continue
            stem = member.name.removeprefix("./").removesuffix(f".{extension}")
            if image and seekable:
                yield stem, extension, FileSlice(path, member.offset_data, member.size)
            elif member.size > MAX_IMAGE_BYTES:
                raise ValueError(f"{member.name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")
            elif content := tar.extractfile(member):
                yield stem, extension, content.read()


def _samples(stem: str, members: list[tuple[str, bytes | FileSlice]]) -> Iterator[Sample]:
    fields = {extension.lower(): content for extension, content in members}
    images = [(extension, content) for extension, content in members if has_image_suffix(f".{extension}")]
    label: Label = None
    if isinstance(text := fields.get("cls"), bytes):
        name = text.decode().strip()
        label = (int(name) if int(name) >= 0 else None) if name.lstrip("-").isdecimal() else name
        images = images or [("", b"")]  # A label without its image is reported as unreadable.
    sidecar = fields.get("json")
    ours = isinstance(sidecar, bytes) and KEY_FIELD.encode() in sidecar
    for extension, content in images:
        key = json.loads(sidecar)[KEY_FIELD] if ours else f"{stem}.{extension}"  # type: ignore[arg-type]
        yield Sample(key, label, content)


def _open(location: str) -> IO[bytes]:
    return io.BufferedReader(Download(location), 2**20) if is_url(location) else Path(location).open("rb")


def _split(location: str) -> tuple[str, str]:
    folder, slash, file = (location.partition("?")[0] if is_url(location) else location).rpartition("/")
    return folder if slash else ".", file


def _sidecar(folder: str, name: str) -> str | None:
    try:
        with _open(f"{folder}/{name}") as stream:
            return stream.read(MAX_SIDECAR_BYTES).decode("utf-8-sig")
    except (FileNotFoundError, NotADirectoryError, Refused):
        return None


def _json_sidecar(folder: str, name: str) -> dict[str, Any]:
    try:
        content = json.loads(_sidecar(folder, name) or "{}")
    except ValueError as error:
        raise VosoError(f"{shown(folder)}/{name} is damaged: {error}") from error
    return content if isinstance(content, dict) else {}


def read_manifest(folder: str) -> dict[str, Any]:
    manifest = _json_sidecar(folder, MANIFEST)
    if manifest.get("format") != MANIFEST_FORMAT:
        return {}
    where = f"{shown(folder)}/{MANIFEST}"
    check_version(where, manifest.get("version", 0), MANIFEST_VERSION)
    if not {"version", "classes", "shards"} <= manifest.keys() or any("/" in name for name in manifest["shards"]):
        raise VosoError(f"{where} is damaged")
    return manifest


def _timm_splits(folder: str) -> list[dict[str, Any]]:
    return [split for split in _json_sidecar(folder, "_info.json").get("splits", {}).values() if "filenames" in split]


class _Description(NamedTuple):
    counts: dict[str, int]
    label_names: dict[int, str]
    prompt_names: dict[int, str]
    labels: frozenset[Label]


def _describe(folder: str) -> _Description:
    """What the files around a folder's shards say about them."""
    if manifest := read_manifest(folder):
        named = [entry for entry in manifest["classes"] if entry["id"]]
        ids, names = ({entry["label"]: entry[field] for entry in named} for field in ("id", "name"))
        return _Description(manifest["shards"], ids, names, frozenset(ids))
    counts: dict[str, int] = {}
    for split in _timm_splits(folder):
        counts.update(zip(split["filenames"], split.get("shard_lengths", []), strict=False))
    listed = _sidecar(folder, "classnames.txt")
    if listed is None and _sidecar(folder, "nshards.txt"):
        parent = _split(folder)[0] if is_url(folder) else str(Path(folder).absolute().parent)
        listed = _sidecar(parent, "classnames.txt")
    return _Description(counts, dict(enumerate((listed or "").strip().splitlines())), {}, frozenset())

"""Putting samples into folders as files, under names that every file system takes, and never over another file."""

import filecmp
import io
import itertools
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from clip_voso.base.files import atomic
from clip_voso.data.folders import has_image_suffix
from clip_voso.data.samples import FileSlice, Sample

FORBIDDEN = re.compile(r'[\x00-\x1f\ud800-\udfff<>:"/\\|?*]')
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
MOST_NAME_BYTES = 200


def file_of(sample: Sample) -> Path | None:
    """The file that holds this image and nothing else."""
    content = sample.content
    return Path(content.path).absolute() if isinstance(content, FileSlice) and content.size < 0 else None


def safe_name(text: str) -> str:
    """One visible part of a path."""
    name = FORBIDDEN.sub("_", text).encode()[:MOST_NAME_BYTES].decode(errors="ignore").strip(" .")
    return f"_{name}" if not name or WINDOWS_DEVICES.fullmatch(name) else name


def distinct_names(texts: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A safe name for each text, no two of which differ only in case."""
    used, names = {name.casefold() for name in taken}, []
    for stem in map(safe_name, texts):
        names.append(next(name for name in _numbered(stem) if name.casefold() not in used))
        used.add(names[-1].casefold())
    return names


class Copier:
    """An image keeps its file's name. A second one of that name gets its folders in front, and then a number."""

    def __init__(self, link: bool = False) -> None:
        self.link = link
        self._placed: set[Path] = set()

    def put(self, sample: Sample, folder: Path) -> Path:
        """A file that an earlier run put there is not made again."""
        original, key = file_of(sample), sample.key
        data = b"" if original else sample.read()
        if has_image_suffix(key):
            key, _, suffix = key.rpartition(".")
        else:
            with Image.open(original or io.BytesIO(data)) as image:
                suffix = str(image.format).lower()
        for stem in itertools.chain([safe_name(key.rpartition("/")[2])], _numbered(safe_name(key))):
            if (place := folder / f"{stem}.{suffix}") in self._placed:
                continue
            if not os.path.lexists(place):
                self._write(original or data, place)
            elif not _holds(place, original or data):
                continue
            break
        self._placed.add(place)
        return place

    def _write(self, content: Path | bytes, place: Path) -> None:
        if self.link and isinstance(content, Path):
            place.parent.mkdir(parents=True, exist_ok=True)
            return place.symlink_to(content)
        with atomic(place) as scratch:
            if isinstance(content, Path):
                shutil.copyfile(content, scratch)
                os.utime(scratch, (content.stat().st_mtime,) * 2)
            else:
                scratch.write_bytes(content)


def _numbered(stem: str) -> Iterable[str]:
    return itertools.chain([stem], (f"{stem} ({number})" for number in itertools.count(2)))


def _holds(place: Path, content: Path | bytes) -> bool:
    if not place.is_file():
        return False
    return filecmp.cmp(place, content, shallow=False) if isinstance(content, Path) else place.read_bytes() == content

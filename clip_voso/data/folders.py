"""Folders of images, flat or with one sub-folder per class."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from clip_voso.data.samples import FileSlice, Sample, Source

# Some have no decoder in Pillow. They are listed so that they are reported as unreadable, not passed over.
IMAGE_SUFFIXES = frozenset(
    "avif bmp cr2 dng gif heic heif jfif jp2 jpe jpeg jpg jxl nef pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
MAGIC_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"


def has_image_suffix(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its name or else by its first bytes."""
    if has_image_suffix(path):
        return True
    try:
        with Image.open(path, formats=MAGIC_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def open_folder(folder: Path) -> Source:
    samples = [
        Sample(key, key.partition("/")[0] if "/" in key else None, FileSlice(path))
        for key, path in _walk(str(folder.absolute()), "", ())
    ]
    return Source.of(str(folder), samples)


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link that leads back up.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_clutter(entry.name):
            continue
        key = prefix + os.fsencode(entry.name).decode(errors="backslashreplace")
        if entry.is_dir():
            yield from _walk(entry.path, f"{key}/", (*ancestors, real))
        elif (entry.is_file() or not Path(entry.path).exists()) and is_image(entry.path):
            yield key, entry.path

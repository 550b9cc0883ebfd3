"""Folders of images, flat or with one sub-folder per class."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from clip_voso.data.samples import FileSlice, Sample, Source

# Some have no decoder in Pillow. They are listed so that they are reported as unreadable, not passed over.
IMAGE_SUFFIXES = frozenset(
    """apng arw avif bmp cr2 cr3 dcm dds dib dng exr gif heic heif hif j2c j2k jfif jp2 jpc jpe jpeg jpf jpg jpx jxl mpo
    nef orf pbm pcx pfm pgm png pnm ppm psd qoi raf rw2 sgi tga tif tiff webp""".split()  # noqa: SIM905
)
MAGIC_FORMATS = "JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000"


def has_image_suffix(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its name or else by its first bytes."""
    if has_image_suffix(path):
        return True
    try:
        with Image.open(path, formats=MAGIC_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError, KeyError):
        return False


def open_folder(folder: Path) -> Source:
    samples, skipped = [], []
    for key, path in _walk(str(folder.absolute()), "", ()):
        if is_image(path):
            samples.append(Sample(key, key.partition("/")[0] if "/" in key else None, FileSlice(path)))
        else:
            skipped.append(key)
    return replace(Source.of(str(folder), samples), skipped=tuple(skipped))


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
        elif entry.is_file() or not Path(entry.path).exists():
            yield key, entry.path

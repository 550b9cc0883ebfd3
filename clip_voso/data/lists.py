"""Lists that name image files: CSVs of paths and labels, and OpenOOD's `path label` lines."""

import re
from collections.abc import Sequence
from pathlib import Path

from clip_voso.base.errors import VosoError
from clip_voso.data.classes import canonical
from clip_voso.data.folders import has_image_suffix, is_clutter
from clip_voso.data.samples import FileSlice, Label, Sample, Source
from clip_voso.data.tables import SEPARATORS, read_rows, read_text

# In order of preference, without case, spaces or punctuation.
PATH_COLUMNS = (
    "key", "path", "filepath", "imagepath", "file", "filename", "image", "imagename", "imagefile", "img",
    "imageid", "name", "id",
)  # fmt: skip
LABEL_COLUMNS = "classname", "labelname", "label", "labels", "class", "category", "target", "classid"
GUESSED_SUFFIXES = "", ".jpg", ".jpeg", ".png", ".JPEG", ".JPG"
OPENOOD_FOLDERS = "images_largescale", "images_classic"

Entry = tuple[int, str, str]  # Line number, path and label, as written.


def open_list(path: Path, root: Path | None = None) -> Source:
    """The images that a list names. They are looked for under `root`, or else near the list."""
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    matches = [(number, re.fullmatch(r"(.*\.\w+)\s+(-?\d+)", line)) for number, line in lines]
    if path.suffix.lower() != ".csv" and all(match for _, match in matches):
        return source_of(path, [(number, match[1], match[2]) for number, match in matches if match], root)
    header, rows = read_table(path, text)
    if not header:
        return source_of(path, [(line, row[0], row[1] if row[1:] else "") for line, row in rows], root)
    files, labels = (
        next((header.index(name) for name in names if name in header), None) for names in (PATH_COLUMNS, LABEL_COLUMNS)
    )
    assert files is not None
    if labels is None and len(others := [i for i, name in enumerate(header) if name and i != files]) == 1:
        labels = others[0]
    entries = [(line, row[files], "" if labels is None else row[labels]) for line, row in rows]
    return source_of(path, entries, root)


def read_table(path: Path, text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header (empty if there is none) and the rows below it, whatever the separator or title."""
    opening = text[:20_000].splitlines()
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in opening))
    rows = read_rows(path, text, separator)
    first_image = next((i for i, (_, row) in enumerate(rows) if any(map(has_image_suffix, row))), None)
    for position in reversed(range(min(len(rows), 20) if first_image is None else first_image)):
        header = [re.sub(r"\W", "", canonical(cell)) for cell in rows[position][1]]
        if set(header) & set(PATH_COLUMNS):
            body = [(line, row) for line, row in rows[position + 1 :] if row != rows[position][1]]
            for line, row in body:
                if any(row[len(header) :]):
                    raise VosoError(f"{path}, line {line}: more cells than the header; quote any {separator!r}")
            return header, [(line, row + [""] * (len(header) - len(row))) for line, row in body]
    body = rows[first_image or 0 :]
    if first_image is None or not has_image_suffix(body[0][1][0]) or any(body[0][1][2:]):
        raise VosoError(f"{path}: cannot tell which column names the images; head the columns `path,label`")
    return [], body


def source_of(path: Path, entries: Sequence[Entry], root: Path | None, numbers_are_names: bool = False) -> Source:
    entries = [(line, name.replace("\\", "/"), label) for line, name, label in entries]
    for line, name, _ in entries:
        if not name:
            raise VosoError(f"{path}, line {line}: no image is named")
    if not entries:
        return Source(str(path), [])
    root = _find_root(path, [name for _, name, _ in entries[:: max(1, len(entries) // 20)]], root)
    numeric = not numbers_are_names and all(re.fullmatch(r"(-?\d+(\.0+)?)?", label) for _, _, label in entries)
    samples: dict[str, Sample] = {}
    for line, name, text in entries:
        label: Label = text or None
        if numeric and text:
            label = None if float(text) < 0 else int(float(text))
        sample = Sample(name, label, FileSlice(str(_locate(root, name) or root / name)))
        if samples.setdefault(name, sample).label != label:
            raise VosoError(f"{path}, line {line}: {name} is listed twice, with different labels")
    return Source.of(str(path), list(samples.values()))


def _locate(root: Path, name: str) -> Path | None:
    suffixes = ("",) if has_image_suffix(name) else GUESSED_SUFFIXES
    return next((file for suffix in suffixes if (file := root / (name + suffix)).is_file()), None)


def _find_root(path: Path, names: list[str], given: Path | None) -> Path:
    home = path.absolute().parent
    beside = [child for child in sorted(home.iterdir()) if child.is_dir() and not is_clutter(child.name)]
    openood = [parent / name for parent in home.parents[:3] for name in OPENOOD_FOLDERS]
    for candidates in [[given.absolute()]] if given else [[home], beside, openood, [Path.cwd()]]:
        found = {root: sum(_locate(root, name) is not None for name in names) for root in candidates}
        best = [root for root, count in found.items() if count and count == max(found.values())]
        if len(best) > 1:
            raise VosoError(f"{path}: both {best[0]} and {best[1]} hold its images; write {path}::FOLDER")
        if best:
            return best[0]
    where = f"under {given}" if given else f"beside it; name their folder, as in {path}::FOLDER"
    raise VosoError(f"{path}: its images, such as {names[0]!r}, are not {where}")

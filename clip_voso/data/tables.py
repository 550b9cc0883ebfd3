"""CSV as people save it, and CSV that spreadsheets will not run."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from clip_voso.base.errors import VosoError

MAX_TEXT_BYTES = 2**29
SEPARATORS = ",;\t|"
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise VosoError(f"{path}: no such file")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise VosoError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB for lists")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise VosoError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    lines = list(io.StringIO(text, newline=None))
    parse = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader, start, width = parse(lines), 0, 0
    rows = []
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # A cell may hold line breaks, but not an unclosed quote or whole rows.
                list(parse(lines[start : reader.line_num], strict=True))
                inner = [line for cell in cells for line in cell.strip().splitlines()[1:]]
                if any(line.count(separator) + 1 >= max(width, len(cells)) for line in inner):
                    raise csv.Error
            row = [_unguard(cell.strip()) for cell in cells]
            if any(row) and not row[0].startswith(("sep=", "```")):
                rows.append((start + 1, row))
                width = len(row)
            start = reader.line_num
    except csv.Error as error:
        raise VosoError(f"{path}, line {start + 1}: a quote opens here and is not closed on this line") from error
    return rows


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_guard(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def _guard(cell: str) -> str:
    return f"'{cell}" if cell.lstrip("'").startswith(FORMULA_STARTS) else cell


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(FORMULA_STARTS) else cell

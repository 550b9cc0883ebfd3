"""A scores.csv that its user has corrected, as a labelled source."""

from pathlib import Path

from clip_voso.base.console import say
from clip_voso.base.errors import VosoError
from clip_voso.data.classes import ClassList, canonical
from clip_voso.data.lists import read_table, source_of
from clip_voso.data.samples import Source
from clip_voso.data.sources import open_source
from clip_voso.data.tables import read_text

# A table is taken for a scores.csv if it has any of these sets of columns, whichever others were deleted.
SIGNS_OF_SCORES = {"isid"}, {"key", "score"}, {"key", "confidence"}, {"key", "classindex", "classname"}


def open_labelled(spec: str, classes: ClassList) -> Source:
    """Any source. Of a scores.csv only the corrected rows count: the rest are the detector's own guesses."""
    file, _, root = spec.partition("::")
    path = Path(file)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file():
        return open_source(spec, "train")
    try:
        header, rows = read_table(path, read_text(path))
    except VosoError:
        return open_source(spec, "train")
    if not any(signs <= set(header) for signs in SIGNS_OF_SCORES):
        return open_source(spec, "train")
    for column in "key", "class_index", "class_name":
        if column.replace("_", "") not in header:
            raise VosoError(
                f"{path} holds a detector's guesses but no {column} column, so corrections cannot be told from "
                "guesses; put that column back, or keep only the rows that you checked, as `path,label`"
            )
    if not len(classes):
        raise VosoError(f"{path} holds a detector's guesses; pass that --detector, so that corrections can be told")

    guesses = {number: canonical(name) for number, name in zip(classes.numbers, classes.names, strict=True)}
    entries = []
    for line, row in rows:
        key, index, name = (row[header.index(column)] for column in ("key", "classindex", "classname"))
        number = index.partition(".")[0]
        if index and not (number.isdecimal() and int(number) in guesses):
            raise VosoError(f"{path}, line {line}: the detector has no class_index {index}; leave it or clear it")
        if name and (not index or canonical(name) != guesses[int(number)]):
            entries.append((line, key, name))
    if not entries:
        raise VosoError(
            f"{path} has no corrected rows; change a row's class_name, or clear its class_index to confirm it"
        )
    say(f"{len(entries)} of the {len(rows)} rows of {path} were corrected")
    return source_of(path, entries, Path(root) if root else None, numbers_are_names=True)

"""Streaming a source's verdicts to scores.csv."""

import heapq
import json
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clip_voso.base.files import atomic
from clip_voso.data.samples import Source
from clip_voso.data.stream import batched
from clip_voso.data.tables import csv_text
from clip_voso.detect.detector import Detector

COLUMNS = "key", "class_index", "class_name", "score", "is_id"


def write_scores(
    detector: Detector, source: Source, out: Path, cache: Path | None = None, adapt: bool = False
) -> Counter[str]:
    """Write a row per image, in the source's order whatever the number of processes, and count the verdicts."""
    runtime = detector.runtime
    scratch = out.with_name(f".{runtime.gather(uuid.uuid4().hex[:12])[0]}.{out.name}")
    counts: Counter[str] = Counter()
    try:
        with atomic(scratch / str(runtime.rank), shown_as=out) as path, path.open("w") as spool:
            for part, row in _rows(detector, source, cache, adapt):
                spool.write(json.dumps([part, row]) + "\n")
                counts["unreadable" if row[3] == "" else row[4] or "undecided"] += 1
        counts = sum(runtime.gather(counts), Counter())
        if runtime.is_main:
            _merge([scratch / str(rank) for rank in range(runtime.world_size)], out)
        runtime.wait()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return counts


def _rows(detector: Detector, source: Source, cache: Path | None, adapt: bool) -> Iterator[tuple[int, list[Any]]]:
    for item, found in detector.judge_source(source, cache=cache, adapt=adapt):
        if found is None:
            yield item.part, [item.key, "", "", "", ""]
        else:
            verdict = str(found.is_id).lower() if detector.threshold else ""
            yield item.part, [item.key, found.class_index, found.class_name, found.score, verdict]


def _merge(spools: list[Path], out: Path) -> None:
    with ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(atomic(out)).open("w", encoding="utf-8", newline=""))
        streams = [map(json.loads, stack.enter_context(spool.open())) for spool in spools]
        file.write(csv_text([COLUMNS]))
        for entries in batched(heapq.merge(*streams, key=lambda entry: entry[0]), 1024):
            file.write(csv_text(row for _, row in entries))

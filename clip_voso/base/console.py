"""Messages and progress bars. They go to standard error, from the main process only."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LOG_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_main():
        _console.print(message)


def warn(message: str, *, any_process: bool = False) -> None:
    if any_process or _is_main():
        _console.print(f"warning: {message}", style="yellow")


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal gets a bar; a log file gets a line now and then."""
    if _is_main() and _console.is_terminal:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        remaining = TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(*columns, remaining, console=_console, speed_estimate_period=300) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return

    started = reported = time.monotonic()
    position = done

    def advance(count: int) -> None:
        nonlocal position, reported
        position += count
        now = time.monotonic()
        if now - reported >= SECONDS_BETWEEN_LOG_LINES and position > done:
            reported = now
            left = max((total or 0) - position, 0) * (now - started) / (position - done)
            say(f"{title}: {position}" + (f"/{total}, {timedelta(seconds=round(left))} left" if total else ""))

    yield advance

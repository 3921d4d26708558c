"""The progress bar of all long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from odel2o import ranks

SECONDS_BETWEEN_LOG_LINES = 15.0


@contextmanager
def progress_bar(title: str, total: float, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `update(done, note="")`. Draws on stderr; in a log it writes a line now and then."""
    if not (show and ranks.is_first()):
        yield lambda done, note="": None
        return
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, note="")
        last_line = time.monotonic()

        def update(done: float, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, completed=done, note=note)
            if not console.is_terminal and time.monotonic() > last_line + SECONDS_BETWEEN_LOG_LINES:
                print(f"{title}: {done / total:.0%} {note}", file=sys.stderr)
                last_line = time.monotonic()

        yield update

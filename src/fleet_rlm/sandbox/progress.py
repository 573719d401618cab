"""Progress bars, on stderr and only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, *, in_bytes: bool = False, show: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes what is being done, and how much of `total` has been."""
    if not (show and sys.stderr and sys.stderr.isatty()):
        yield lambda doing, done: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

    count = DownloadColumn() if in_bytes else MofNCompleteColumn()
    with Progress(
        *Progress.get_default_columns(), count, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda doing, done: bar.update(task, description=doing, completed=done)

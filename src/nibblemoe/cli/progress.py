"""A progress bar on standard error, which leaves standard output to the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

Report = Callable[[int, int], None]  # takes the work done and the total

_LOG_LINES = 10


@contextmanager
def progress_bar(title: str) -> Iterator[Report]:
    """A log file gets a line for each tenth in place of the bar."""
    console, logged = Console(stderr=True, highlight=False), 0
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task(title, total=None, visible=False)

        def report(done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=total, visible=True)
            if bar.disable and (lines := _LOG_LINES * done // total) > logged:
                console.print(f"{title} {done / total:4.0%}")
                logged = lines

        yield report

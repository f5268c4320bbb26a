"""The one error that a bad checkpoint raises, and short lists for its messages."""

import itertools
from collections.abc import Iterable


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message names the file, the tensor if there is one, and the cause."""


def listed(items: Iterable[object], most: int = 6) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def ranges(numbers: Iterable[int]) -> str:
    """Ascending numbers as "0, 3-60"."""
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

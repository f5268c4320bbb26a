"""The one error that a bad checkpoint raises, and the parts of its messages."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message names the file, the tensor if there is one, and the cause."""


class UnknownModelError(CheckpointError):
    """The installed transformers has no such model, which is no fault of the checkpoint's."""


@contextmanager
def blaming(culprit: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raise an error of one of these kinds as a `CheckpointError`, on one line that begins with `culprit`."""
    try:
        yield
    except CheckpointError:
        raise
    except kinds as error:
        raise CheckpointError(f"{culprit}: {one_line(error)}") from error


def listed(items: Iterable[object], most: int = 6) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def likewise(names: list[str]) -> str:
    """The end of a message about the first of `names`."""
    return f"; likewise {listed(names[1:])}" if names[1:] else ""


def ranges(numbers: Iterable[int]) -> str:
    """Ascending numbers as "0, 3-60"."""
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__

"""Files of text and standard input, which are UTF-8."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import typer


@contextmanager
def opened(file: Path) -> Iterator[IO[str]]:
    """A file, or for - standard input."""
    try:
        if str(file) == "-":
            yield typer.get_text_stream("stdin", encoding="utf-8-sig", errors="strict")
        else:
            with file.open(encoding="utf-8-sig") as stream:
                yield stream
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{name_of(file)}: is not UTF-8 text: {error.reason} in {near!r}") from error


def name_of(file: Path) -> str:
    return "standard input" if str(file) == "-" else str(file)

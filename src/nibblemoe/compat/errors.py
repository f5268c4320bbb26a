"""Errors in the caller's terms."""

import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ARGUMENT = re.compile(r"^\w+|(?<=like )\w+")  # where the ops' messages name one


def naming(**theirs: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Make an op's errors name the adapter's arguments: `naming(x="input")` turns "x must be" into "input must be"."""

    def decorate(adapter: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(adapter)
        def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
            try:
                return adapter(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                error.args = (_ARGUMENT.sub(lambda name: theirs.get(name[0], name[0]), str(error)),)
                raise

        return call

    return decorate


def check_equal(name: str, value: int, expected: int, source: str) -> None:
    """For a size that the caller passes beside the tensor that has it."""
    if value != expected:
        raise ValueError(f"{name} must be {expected}, {source}, got {value}")

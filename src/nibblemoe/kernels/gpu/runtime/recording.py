"""One call's launches, kept so that a later call of the same kind only has to put in its own addresses."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

_ALIGNED = 512  # as PyTorch's allocator would have it


def preamble(binary: Any) -> tuple[Any, ...]:
    """What Triton's launcher takes between the stream and a kernel's arguments. Its hooks would cost microseconds."""
    return binary.function, binary.packed_metadata, None, None, None


class Recording:
    """It holds no tensor. Those of the call's arguments that are not `given` are its scratch memory."""

    def __init__(self, given: Sequence[torch.Tensor | None], calls: Sequence[tuple[Any, Sequence[int], Sequence[Any]]]):
        """`calls` are binaries, each with its grid and all of its arguments."""
        places = {id(tensor): index for index, tensor in enumerate(given)}
        self._offsets, self._bytes = list[int](), 0
        for tensor in (each for *_, arguments in calls for each in arguments if isinstance(each, torch.Tensor)):
            if id(tensor) not in places:
                assert tensor._base is None, "scratch memory must not be a view"
                places[id(tensor)] = len(given) + len(self._offsets)
                self._offsets.append(self._bytes)
                self._bytes += -(-tensor.nbytes // _ALIGNED) * _ALIGNED
        self._fixed: list[Any] = []

        def place(argument: Any) -> int:
            if isinstance(argument, torch.Tensor):
                return places[id(argument)]
            self._fixed.append(argument)
            return len(given) + len(self._offsets) + len(self._fixed) - 1

        self._calls = []
        for binary, grid, arguments in calls:
            self._calls.append((binary.run, grid, itemgetter(*map(place, (*preamble(binary), *arguments)))))

    def run(self, given: Sequence[Any], stream: int) -> None:
        scratch = given[0].new_empty(self._bytes, dtype=torch.uint8)
        base = scratch.data_ptr()
        values = [None if tensor is None else tensor.data_ptr() for tensor in given]
        values += [base + offset for offset in self._offsets]
        values += self._fixed
        for launch, grid, arguments in self._calls:
            launch(*grid, stream, *arguments(values))

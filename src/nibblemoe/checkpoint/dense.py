"""Reads the tensors outside the routed experts to their devices, ahead of their use."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial

import torch

from nibblemoe.checkpoint.io import Entry
from nibblemoe.checkpoint.io.bulk import Job, Run, host_buffer, read_ahead, read_runs
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.read import StoredMatrix, check_finite, read_values

Wanted = tuple[Entry | StoredMatrix, torch.device]


def read_dense(wanted: Iterable[Wanted], size: int) -> Generator[torch.Tensor, None, None]:
    """What `read_values` gives for each. Those that need no decoding go to their device, `size` bytes at a time."""
    with closing(read_ahead((job for each in wanted for job in _jobs(*each, size)), size)) as steps:
        for finish in steps:
            if (values := finish()) is not None:
                yield values


def _jobs(source: Entry | StoredMatrix, device: torch.device, size: int) -> Iterator[Job]:
    """Each reads, and returns the rest of its work for the caller's thread. The last one's gives the tensor."""
    if isinstance(source, StoredMatrix):
        yield Job(4 * source.shape[0] * source.shape[1], partial(_decode, source))
    elif source.verbatim is None or not source.nbytes:
        yield Job(source.nbytes, partial(_decode, source))
    else:
        values = torch.empty(source.shape, dtype=DTYPES[source.dtype], device=device)
        for start in range(0, source.nbytes, size):
            target = values.view(-1).view(torch.uint8)[start : start + size]
            buffer = target if target.is_cpu else host_buffer(len(target), device)
            yield Job(len(target), partial(_read_piece, source, start, buffer, target, values))


def _decode(source: Entry | StoredMatrix) -> object:
    values = read_values(source)
    return lambda: values


def _read_piece(entry: Entry, start: int, buffer: torch.Tensor, target: torch.Tensor, values: torch.Tensor) -> object:
    read_runs([Run(entry, start, len(buffer), 0)], buffer)

    def finish() -> torch.Tensor | None:
        if buffer is not target:
            target.copy_(buffer)
        if start + len(buffer) < entry.nbytes:
            return None
        check_finite(entry, values)
        return values

    return finish

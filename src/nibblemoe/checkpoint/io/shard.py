"""A safetensors file that is written a piece at a time. The library writes only tensors that are all in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

_ALIGNMENT = 8


@dataclass(frozen=True)
class Slot:
    """The room for one tensor."""

    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]
    itemsize: float  # a half for F4

    @property
    def nbytes(self) -> int:
        return round(math.prod(self.shape) * self.itemsize)


def write_shard(file: BinaryIO, slots: Mapping[str, Slot], pieces: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Each of `pieces` continues the tensor that it names, in any order, and together they fill every slot."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at, ends, end = {}, {}, 0
    # With the widest elements first, every tensor is aligned.
    for name, slot in sorted(slots.items(), key=lambda item: -item[1].itemsize):
        at[name] = end
        ends[name] = end = end + slot.nbytes
        header[name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": (at[name], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    start = file.write(len(text).to_bytes(8, "little") + text)
    for name, piece in pieces:
        file.seek(start + at[name])
        at[name] += file.write(piece.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
    assert at == ends, "a tensor does not fill its slot"

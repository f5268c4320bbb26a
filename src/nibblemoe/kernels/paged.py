"""What the attention kernels are given.

T query tokens in B sequences. The query heads that share a key head are a group, and a row is one (token, head of the
group): a sequence's rows lie token by token, so that one pass over a key head serves the whole group.
"""

from typing import NamedTuple

import torch

HEAD_SIZES = (64, 128, 256)  # on a GPU
UNBOUNDED = 1 << 30  # a side of the window that hides nothing; no sequence is longer


class Paged(NamedTuple):
    """The keys and values of a batch, and which of them each query sees."""

    keys: torch.Tensor  # [blocks, key heads, block size, D]
    values: torch.Tensor
    tables: torch.Tensor  # [B, most blocks of a sequence]
    lengths: torch.Tensor  # [B]
    offsets: torch.Tensor | None  # [B + 1] into the tokens, or None for one token a sequence
    scale: float
    left: int  # a query at position p sees the keys from p - left to p + right
    right: int

    @property
    def capacity(self) -> int:
        """The most keys that a table can hold."""
        return min(self.tables.shape[1] * self.keys.shape[2], UNBOUNDED - 1)

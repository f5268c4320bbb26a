"""Allocators that catch a kernel outside its buffers."""

import ctypes
import math
import mmap

import torch

from tests.builders import same_bits

MARGIN = 1 << 16
POISON = 0xFF  # NaN as a float or a scale, and -1 as an index


class Poisoned:
    """Gives out tensors full of poison, with more of it on both sides."""

    def __init__(self):
        self.blocks, self.kept = [], []

    def allocate(self, dtype, *shape):
        block = torch.full((2 * MARGIN + math.prod(shape) * dtype.itemsize,), POISON, dtype=torch.uint8)
        self.blocks.append(block)
        return block[MARGIN:-MARGIN].view(dtype).view(shape)

    def copy(self, tensor):
        held = self.allocate(tensor.dtype, *tensor.shape).copy_(tensor)
        self.kept.append((held, tensor))
        return held

    def check(self):
        assert len(self.kept) < len(self.blocks) or not self.blocks
        assert all((torch.cat([block[:MARGIN], block[-MARGIN:]]) == POISON).all() for block in self.blocks)
        assert all(same_bits(*pair) for pair in self.kept), "an argument was written to"


class Fenced(Poisoned):
    """Each tensor ends where pages that cannot be read begin. So even a stray read whose value is dropped is fatal."""

    def allocate(self, dtype, *shape):
        size = math.prod(shape) * dtype.itemsize
        end = size + -size % mmap.PAGESIZE
        block = torch.frombuffer(mmap.mmap(-1, end + MARGIN), dtype=torch.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.data_ptr() + end), ctypes.c_size_t(MARGIN), 0) == 0
        return block[end - size : end].fill_(POISON).view(dtype).view(shape)

"""The list of tiles, as the product's programs read it: on a GPU, or in Triton's interpreter."""

import os
import random
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from nibblemoe.kernels.gpu.gemm.unquantized import find_work
from nibblemoe.kernels.gpu.moe import unquantized
from nibblemoe.kernels.gpu.runtime.pdl import Pdl
from nibblemoe.kernels.tuning import unquantized as tuning
from nibblemoe.kernels.tuning.device import GPUS

INTERPRETED = triton.knobs.runtime.interpret
BLOCKS = 3


@triton.jit
def _all_work(tiles, out, BLOCKS: tl.constexpr, BLOCK_M: tl.constexpr):
    work = find_work(tiles, tl.program_id(0), BLOCKS, BLOCK_M)
    for field in tl.static_range(4):
        tl.store(out + 4 * tl.program_id(0) + field, work[field])


def listed_work(offsets, rows, zero_rest, device):
    """The expert, first row, number of rows and block of each program that has rows."""
    tile = tuning.choose(rows, len(offsets) - 1, 64, GPUS[80])
    listing, tiles = unquantized._list(GPUS[80], torch.tensor(offsets, device=device), rows, tile, zero_rest=zero_rest)
    tiles.fill_(2**20)
    listing.kernel[listing.grid](*listing.arguments, *listing.constants, Pdl(False, False))
    work = tiles.new_empty((len(tiles) * BLOCKS, 4))
    _all_work[len(work),](tiles, work, BLOCKS, tile.block_ms[-1])
    return work[work[:, 2] > 0].tolist()


@pytest.mark.parametrize("where", ["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(12))
def test_each_row_meets_each_block_once(where, seed):
    chance, zero_rest = random.Random(seed), seed % 2 == 0
    counts = [chance.choice([0, chance.randrange(1, 2 * 8 ** (seed // 3 + 1))]) for _ in range(6)] + [seed + 1]
    owners = torch.tensor([-1, 0, 1, 2, 3, 4, -1]).repeat_interleave(torch.tensor(counts))
    visits = torch.zeros(len(owners), BLOCKS)
    offsets = torch.tensor(counts[:-1]).cumsum(0).tolist()
    for expert, first, count, block in listed_work(offsets, len(owners), zero_rest, where):
        assert owners[first : first + count].tolist() == [expert] * count
        visits[first : first + count, block] += 1
    assert (visits == ((owners >= 0) | zero_rest)[:, None]).all()


@pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="its interpreter cannot loop under NumPy 2.4")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "each_row"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "12 passed" in done.stdout

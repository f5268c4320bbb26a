"""AMX's loop, on the processor if it has AMX, and else with a stand-in for the five instructions."""

import random
from dataclasses import replace

import pytest
import torch
from numba.core import cgutils

from nibblemoe import Fp4Linear
from nibblemoe.kernels.cpu import amx, choice
from nibblemoe.kernels.cpu.instructions import AMX, INSTRUCTION_SETS, VARIANTS
from nibblemoe.kernels.cpu.vectors import FLOAT, LONG, Vectors
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, check, fp4
from tests.conftest import can_run, force_cpu_kernel
from tests.kernels.cpu.test_block import check_paired_product
from tests.kernels.cpu.test_processes import finish, start


class StandIn:
    """After Intel's manual. Registers start as NaN."""

    def __init__(self, builder):
        self.builder, self.vectors = builder, Vectors(builder, INSTRUCTION_SETS["avx512_bf16"])
        self.memory = cgutils.alloca_once(builder, FLOAT, amx.REGISTERS * amx.SIDE**2)

    def row(self, register, row):
        return self.vectors.at(self.vectors.at(self.memory, register * amx.SIDE**2), self.builder.mul(row, LONG(16)))

    def configure(self):
        with cgutils.for_range(self.builder, LONG(amx.REGISTERS * amx.SIDE)) as row:
            self.vectors.store(self.vectors.floats(float("nan")), self.row(0, row.index), 0)

    release = configure

    def load(self, register, address, stride):
        with cgutils.for_range(self.builder, LONG(amx.SIDE)) as row:
            values = self.vectors.load(self.vectors.floats, address, self.builder.mul(row.index, LONG(stride)))
            self.vectors.store(values, self.row(register, row.index), 0)

    def store(self, register, address, stride):
        with cgutils.for_range(self.builder, LONG(amx.SIDE)) as row:
            values = self.vectors.load(self.vectors.floats, self.row(register, row.index), 0)
            self.vectors.store(values, address, self.builder.mul(row.index, LONG(stride)))

    def dot_add(self, sums, first, second):
        vectors, side = self.vectors, LONG(amx.SIDE)
        with cgutils.for_range(self.builder, side) as m, cgutils.for_range(self.builder, side) as k:
            pair = vectors.spread(vectors.load(FLOAT, self.row(first, m.index), k.index))
            others, total = (
                vectors.load(vectors.floats, self.row(*at), 0) for at in [(second, k.index), (sums, m.index)]
            )
            vectors.store(vectors.dot_add(pair, others, total), self.row(sums, m.index), 0)


@pytest.fixture
def tiles(monkeypatch):
    if can_run("amx"):
        return force_cpu_kernel("amx", monkeypatch)
    real = INSTRUCTION_SETS["amx"]
    monkeypatch.setitem(
        INSTRUCTION_SETS, "stand_in", own := replace(real, name="stand_in", features=real.features - AMX)
    )
    for variant in [replace(each, instructions=own) for each in VARIANTS.values() if each.instructions == real]:
        monkeypatch.setitem(VARIANTS, variant.name, variant)
    monkeypatch.setattr(choice, "NAMES", (*choice.NAMES, "stand_in"))
    monkeypatch.setattr(amx, "Registers", StandIn)
    return force_cpu_kernel("stand_in", monkeypatch)


@pytest.mark.parametrize("seed", range(8))
def test_a_layer_of_any_size(tiles, seed):
    pick = random.Random(seed)
    shape = Shape(16 * pick.randint(1, 40), 16 * pick.randint(1, 9), 3, 2, biases=seed % 2 == 0)
    check(arguments(shape), batch(shape, pick.choice([5, 17, 50, 144, 200])))


@pytest.mark.parametrize("tokens", [5, 16, 33, 96])
def test_each_value_meets_its_own_column_and_no_other_tokens_nan(tiles, tokens):
    weight = fp4(torch.randint(16, (80, 304), generator=torch.Generator().manual_seed(0)))
    layer, rows = Fp4Linear(weight), torch.eye(304, dtype=torch.bfloat16).split(tokens)
    assert layer(torch.full_like(rows[0], torch.nan)).isnan().all()
    assert torch.equal(torch.cat([layer(x) for x in rows]).T.float(), weight.dequantize())


@pytest.mark.parametrize("seed", range(6))
def test_dense_products(tiles, seed):
    check_paired_product(seed)


def test_the_real_instructions_compile(tmp_path):
    """For a processor that has them. Nothing is run."""
    if not can_run("avx2"):
        pytest.skip("needs an x86 processor")
    script = """
from nibblemoe.kernels.cpu import compiled, instructions
print(compiled.block_kernel(instructions.INSTRUCTION_SETS["amx"], "paired.multiply").function._library.get_asm_str())
"""
    target = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": ""}
    listing, _ = finish(start(script, NUMBA_CACHE_DIR=tmp_path, **target))
    assert {"ldtilecfg", "tileloadd", "tdpbf16ps", "tilestored", "tilerelease"} <= set(listing)

"""The plain Triton kernels of the single stages, in Triton's interpreter. `tests/ops` runs them on a GPU."""

import os
import random
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton

import nibblemoe as nm
from nibblemoe.kernels.gpu.gemm import grouped
from nibblemoe.kernels.gpu.quant import dequantize
from nibblemoe.kernels.layouts.block_scaled import BlockScaledLayout
from nibblemoe.kernels.layouts.records import RecordLayout
from nibblemoe.kernels.spec import WeightSpec
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments
from tests.kernels.gpu.emulation import Interpreter
from tests.ops.test_packed import EVERY_SCALE, every_scale

INTERPRETED = triton.knobs.runtime.interpret

if INTERPRETED:

    @pytest.mark.parametrize("layout", [RecordLayout, BlockScaledLayout])
    @pytest.mark.parametrize("case", [Shape(48, 80, 1, 1, activation="relu2", gated=False), *EVERY_SCALE])
    def test_dequantising_inverts_each_layout(layout, case, monkeypatch):
        monkeypatch.setattr("nibblemoe.layers.store.layout_for", layout)
        monkeypatch.setattr(nm.Fp4Experts, "_check_block_scaled", lambda layer: None)
        given = arguments(case) if isinstance(case, Shape) else every_scale(*case)
        layer = nm.Fp4Experts(**given)
        for store in layer._stores():
            expected = torch.cat([given[name].dequantize() for name in store.biased], 1)[:2]
            out = torch.full_like(expected, torch.nan)
            Interpreter().run(dequantize.schedule(None, out, WeightSpec.from_text(store.spec_text), store.packed))
            assert torch.equal(out, expected)

    @pytest.mark.parametrize("seed", range(12))
    def test_each_row_with_an_expert_is_in_one_tile_and_the_others_become_zeros(seed):
        chance, skipped, count = random.Random(seed), 16 * (seed % 2), 20 + seed**3 // 4
        offsets = torch.tensor([chance.randint(-9, count + 30) for _ in range(4)])
        offsets = offsets.sort().values if seed % 3 else offsets
        spec = WeightSpec("nvfp4", 64, 64, False, False, False, False, False, False)
        packed, out = RecordLayout(spec.as_layer(3).up, "cpu").allocate(False), torch.ones(count, 64).half()
        listing, *_, finishing = grouped.schedule(Interpreter.gpu, out, spec, packed, offsets, skipped, out)
        tiles, found = listing.arguments[1].fill_(-1), torch.zeros(count, dtype=torch.int64)
        Interpreter().run([listing, finishing])
        used = tiles[: int((tiles != 0).sum())]
        for first, expert, pairs in zip(used >> 32, used >> 16 & 0xFFFF, used & 0xFFFF, strict=True):
            assert 0 < pairs <= listing.arguments[-1]
            found[first : first + pairs] += 1 + expert
        owners = torch.searchsorted(offsets.cummax(0).values, skipped + torch.arange(count), right=True) % 4
        assert torch.equal(found, owners)
        assert torch.equal(out, (owners > 0).half()[:, None].expand(-1, 64))

else:

    @pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="its interpreter cannot loop under NumPy 2.4")
    def test_in_the_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert "22 passed" in done.stdout

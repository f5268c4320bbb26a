"""The GPU's layout and its inverse. Packing is plain PyTorch, so it is tested on the CPU."""

import random

import pytest
import torch

from nibblemoe import Fp4Tensor
from nibblemoe.formats import MXFP4, NVFP4
from nibblemoe.kernels.layouts.records import MXFP4_SPAN, RecordLayout
from nibblemoe.kernels.spec import Geometry


def round_trip(geometry, weight, bias=None):
    layout = RecordLayout(geometry, torch.device("cpu"))
    packed = layout.allocate(bias is not None)
    for expert in range(geometry.experts):
        one = slice(expert, expert + 1)
        layout.write(packed, one, weight[one], None if bias is None else bias[one])
    return layout, *layout.read(packed, slice(None))


@pytest.mark.parametrize("seed", range(40))
def test_a_round_trip_keeps_every_value(seed):
    choice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    spec, gated = choice.choice([NVFP4, MXFP4]), choice.random() < 0.5
    rows, columns = (spec.block * choice.randint(1, 9) for _ in range(2))
    geometry = Geometry(spec, 3, rows, columns, gated, gated or choice.random() < 0.5)
    shape = 3, geometry.matrices, rows
    codes = torch.randint(256, (*shape, columns // 2), generator=generator, dtype=torch.uint8)
    codes[:, :, ::5, :16] &= 0x88
    low = choice.randint(0, 200)
    scales = torch.randint(low, low + choice.choice([1, 9, 50]), (*shape, columns // spec.block), generator=generator)
    scales[:, :, ::5, 0] = choice.choice([0, 0x38])
    scales[scales & spec.nan_bits == spec.nan_bits] = 0
    global_scale = torch.rand(shape[:2], generator=generator) * choice.choice([1, 1e-6, 1e-40, 0])
    weight = Fp4Tensor(codes, scales.to(torch.uint8).view(spec.scale_dtype), global_scale)
    bias = torch.randn(shape, generator=generator)
    _, restored, restored_bias = round_trip(geometry, weight, bias)
    assert torch.equal(restored.dequantize(), weight.dequantize())
    assert torch.equal(restored.global_scale, global_scale)
    assert torch.equal(restored_bias, bias)


@pytest.mark.parametrize(("span", "wide"), [(MXFP4_SPAN, False), (MXFP4_SPAN + 1, True)])
def test_one_late_expert_widens_those_before_it(span, wide):
    scales = torch.tensor([[140, 60], [90, 200], [127, 127]]).view(3, 2, 1, 1).repeat(1, 1, 32, 2)
    scales[2, 1, 7, 1] -= span
    weight = Fp4Tensor(torch.full((3, 2, 32, 32), 0x31, dtype=torch.uint8), scales.byte().view(MXFP4.scale_dtype))
    layout, restored, _ = round_trip(Geometry(MXFP4, 3, 32, 64, True, True), weight)
    assert layout.full_range == wide
    assert torch.equal(restored.scales.view(torch.uint8), scales.byte())

"""The CPU's layout, and moving between it and the GPU's."""

import pytest
import torch

from nibblemoe import Fp4Experts, Fp4Linear
from nibblemoe.formats.spec import FORMATS
from nibblemoe.kernels.layouts.strips import StripLayout
from nibblemoe.kernels.spec import Geometry
from nibblemoe.layers import stored_form
from tests.builders import fp4, poisoned, same_bits

pytestmark = pytest.mark.parametrize("format", FORMATS)


def any_weight(format, *shape, seed=0):
    """Any code under any finite scale; MXFP4's only as far as code 6 stays finite."""
    generator = torch.Generator().manual_seed(seed)
    scales = torch.randint(253, (*shape[:-1], shape[-1] // FORMATS[format].block), generator=generator)
    scales = scales.where(scales != 0x7F, 0)
    return fp4(
        torch.randint(16, shape, generator=generator), scales, torch.rand(shape[:-2], generator=generator), format
    )


@pytest.mark.parametrize("rows", [1, 16, 37])
def test_reading_gives_back_every_byte_and_spare_rows_are_zeros(format, rows):
    layout = StripLayout(Geometry(FORMATS[format], 3, rows, 96, True, True), torch.device("cpu"))
    with poisoned():
        packed = layout.allocate(False)
    weight = any_weight(format, 3, 2, rows, 96)
    for experts in slice(1, 3), slice(0, 1):
        layout.write(packed, experts, weight[experts], None)
    back = layout.read(packed, slice(None))[0]
    assert all(same_bits(getattr(back, field), getattr(weight, field)) for field in ("codes", "scales", "global_scale"))
    assert packed.weights.sum() == weight.codes.sum() + weight.scales.view(torch.uint8).sum()


@pytest.mark.gpu
def test_moving_to_the_gpu_and_back_keeps_every_value(format):
    shapes = {"gate": (3, 160, 96), "up": (3, 160, 96), "down": (3, 96, 160)}
    stacks = {name: any_weight(format, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    matrix = any_weight(format, 37, 96)
    for layer, given in (Fp4Experts(**stacks), stacks), (Fp4Linear(matrix), {"": matrix}):
        for device in "cuda", "cpu":
            held = stored_form.from_tensors(layer.to(device).state_dict())
            for name, weight in given.items():
                assert held[name].weight.device.type == device
                assert torch.equal(held[name].weight.to("cpu").dequantize(), weight.dequantize()), (name, device)

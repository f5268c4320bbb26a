"""Swizzled scales, against torchao's and against the layout's formula."""

from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from nibblemoe import ops
from tests import oracle
from tests.ops.views import placed, repeated
from tests.quantization.test_quantize import TENSORS


def random_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


def test_equals_torchao(device):
    golden = load_file(TENSORS / "torchao_nvfp4.safetensors")
    got = repeated(ops.swizzle_scales, golden["random.scale"].to(device))
    assert got.dtype == golden["random.scale"].dtype
    assert torch.equal(got.view(torch.uint8), golden["random.scale_swizzled"].view(torch.uint8).flatten())


@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (1, 5), (129, 5), (128, 448), (300, 37)])
@pytest.mark.parametrize("layout", ["contiguous", "shifted"])
def test_a_stack_there_and_back(device, rows, columns, layout):
    scales = random_bytes(2, rows, columns)
    swizzled = repeated(ops.swizzle_scales, placed(scales, device, layout))
    assert torch.equal(swizzled, oracle.swizzled(scales))
    dirty = swizzled.where(swizzled != 0, 0xFF)
    assert torch.equal(repeated(ops.unswizzle_scales, placed(dirty, device, layout), rows, columns), scales)


@pytest.mark.parametrize(
    ("rows", "offsets", "meant"),
    [
        (4, [0, 2, 4, 4], None),
        (3, [0, 1, 2, 3], None),
        (0, [0, 0], None),
        (700, [0, 0, 128, 257, 257, 690], None),
        (600, list(range(0, 601, 2)), None),
        (200, [-5, 150, 20, 2**31 - 1, 7], [0, 150, 150, 200, 200]),
        (200, [150, 20, 170], [150, 150, 170]),
    ],
)
@pytest.mark.parametrize(("columns", "dtype"), [(448, torch.int32), (5, torch.int64)])
def test_assembly_has_one_shape_for_any_offsets(device, rows, offsets, meant, columns, dtype):
    scales = random_bytes(rows, columns)
    out, starts = repeated(ops.assemble_scales, scales.to(device), torch.tensor(offsets, dtype=dtype, device=device))
    parts = [oracle.swizzled(scales[first:end]) for first, end in pairwise(meant or offsets)]
    assert out.shape == ((rows + 127 * len(parts)) // 128 * 128, -(-columns // 4) * 4)
    assert starts.dtype == torch.int32
    assert starts.tolist() == [sum(map(len, parts[:count])) // out.shape[1] for count in range(len(offsets))]
    assert torch.equal(out[: starts[-1]].flatten(), torch.cat(parts))
    assert not out[starts[-1] :].any()

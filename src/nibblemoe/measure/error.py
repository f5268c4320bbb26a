"""How far a layer's output is from the reference, and how far it may be."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nibblemoe.kernels.tuning.fp4 import uses_fp8
from nibblemoe.layers.experts import Fp4Experts, reference_stages

TOLERANCE = 1e-2  # of the worst row, with 16-bit tokens
_FLOAT32_TOLERANCE = 1e-5
_CPU_FP8_TOLERANCE = 3e-2  # end to end, so a few activations round the other way


def tolerance(layer: Fp4Experts, dtype: torch.dtype) -> float:
    """The bound on `layer_error`."""
    if layer.precision == "w4a8" and layer.device.type == "cpu":
        return _CPU_FP8_TOLERANCE
    return _FLOAT32_TOLERANCE if dtype == torch.float32 else TOLERANCE


def layer_error(
    layer: Fp4Experts, call: Sequence[torch.Tensor], out: torch.Tensor, arguments: dict[str, Any] | None = None
) -> float:
    """Of the worst row of `out`, the layer's result for `call`, against the reference in the precision that it ran in.

    The reference takes the `arguments` that the layer was built from, or else those that it unpacks.

    In w4a4 and w4i8, and in FP8 on a GPU, each GEMM is compared on the input that it had, and the larger error counts.
    The last bits of an activation differ from the reference's, and that is enough to round some to the next FP4 or
    FP8 value, 6% or more away: end to end, a right result would differ as much as a wrong one.
    """
    x, ids, weights = call
    rounds = layer.precision in ("w4a4", "w4i8") or (x.is_cuda and uses_fp8(layer._spec, *ids.shape))
    precision = layer.precision if rounds or not x.is_cuda else "w4a16"
    stages = reference_stages(layer._arguments() if arguments is None else arguments, precision)
    expected = stages.activations(x, ids, weights)
    inner = layer._activations(x, ids, weights) if rounds else expected
    return max(worst_row_error(inner, expected), worst_row_error(out, stages.outputs(inner, ids, weights)))


def worst_row_error(out: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest |out[t] - expected[t]| / |expected[t]|. NaN, or anything but zeros for a row of zeros, is inf."""
    if out.shape != expected.shape:
        raise ValueError(f"the output is {tuple(out.shape)}, expected {tuple(expected.shape)}")
    distance = (out.float() - expected.float()).norm(dim=-1)
    errors = (distance / expected.float().norm(dim=-1)).where(distance != 0, 0)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item() if errors.numel() else 0.0

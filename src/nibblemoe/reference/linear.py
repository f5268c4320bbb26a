"""Dense FP4 layers, in float32 over dequantised weights."""

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.input_scale import usable_scales
from nibblemoe.reference.int8 import int8_rows
from nibblemoe.reference.quantize import fp4_rows


def fp4_linear(
    x: torch.Tensor,
    weight: Fp4Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: str = "w4a16",
    input_scale: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """What `Fp4Linear(weight, bias, ...)(x)` computes."""
    if precision not in ("w4a16", "w4a4", "w4i8"):
        raise ValueError(f"precision must be one of w4a16, w4a4, w4i8, got {precision!r}")
    rows = x.float().reshape(-1, x.shape[-1])
    if precision == "w4a4":
        scale = usable_scales(input_scale, ())
        rows = fp4_rows(rows, weight.format, scale if scale > 0 else None)
    elif precision == "w4i8":
        rows = int8_rows(rows)
    out = rows @ weight.to(x.device).dequantize().T + (0 if bias is None else bias.to(rows))
    return out.reshape(*x.shape[:-1], weight.shape[0])


def fp4_grouped_linear(
    x: torch.Tensor,
    weight: Fp4Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: str = "w4a16",
    input_scale: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """What `Fp4GroupedLinear(weight, bias, ...)(x)` computes."""
    outputs = [
        fp4_linear(
            x[..., group, :],
            weight[group],
            None if bias is None else bias[group],
            precision=precision,
            input_scale=scale,
        )
        for group, scale in enumerate(usable_scales(input_scale, weight.shape[:1]))
    ]
    return torch.stack(outputs, -2)

"""Products with NVFP4 weights whose scales are swizzled, in float32."""

import torch

from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.reference.scales import unswizzle_scales


def fp4_gemv(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    alpha: torch.Tensor | float = 1.0,
    *,
    x_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[m] = alpha * W x[m]. With `x_scales`, x is codes too."""
    ids = torch.zeros(len(x), 1, dtype=torch.int32)
    return grouped_fp4_gemv(x, codes[None], scales[None], alpha, ids, x_scales=x_scales)[:, 0]


def grouped_fp4_gemv(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    alpha: torch.Tensor | float,
    ids: torch.Tensor,
    *,
    x_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[m, j] = alpha[e] * W[e] x[m] with e = ids[m, j], and zeros for an id outside [0, E)."""
    rows = x.float() if x_scales is None else _dequantize(x, x_scales)
    alpha = torch.as_tensor(alpha, dtype=torch.float32, device=x.device).expand(len(codes))
    out = rows.new_zeros(*ids.shape, codes.shape[1])
    for expert in ids.unique().tolist():
        if 0 <= expert < len(codes):
            matrix = _dequantize(codes[expert], scales[expert])
            for token, slot in (ids == expert).nonzero().tolist():  # one by one, so that no sum depends on the batch
                out[token, slot] = (matrix * rows[token]).sum(1) * alpha[expert]
    return out


def _dequantize(codes: torch.Tensor, swizzled: torch.Tensor) -> torch.Tensor:
    scales = unswizzle_scales(swizzled, len(codes), 2 * codes.shape[1] // NVFP4.block)
    return Fp4Tensor(codes, scales.view(NVFP4.scale_dtype)).dequantize()

"""How w4a8 rounds. Both scales are powers of two, so the only error is that of E4M3's three mantissa bits."""

import torch

from nibblemoe.formats import Fp4Tensor


def fp8_rows(rows: torch.Tensor) -> torch.Tensor:
    """Float32 rows, each rounded under the scale that puts its largest magnitude in [128, 256)."""
    scale = _binade(rows.abs().amax(-1, keepdim=True).clamp(min=2.0**-111)) / 128
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


def fp8_weights(matrix: Fp4Tensor) -> torch.Tensor:
    """Float32 [N, K]: code * block scale, rounded with the largest scale of a nonzero block put in [32, 64)."""
    scales = matrix.scales.float()
    codes = Fp4Tensor(matrix.codes, torch.ones_like(scales).to(matrix.scales.dtype)).dequantize()
    codes = codes.unflatten(-1, (scales.shape[-1], -1))
    scales = scales * codes.any(-1)
    top = _binade(scales.abs().max().clamp(min=2.0**-127))
    rounded = (codes * (scales / top * 32)[..., None]).to(torch.float8_e4m3fn).float()
    return (rounded / 32 * (top * matrix.global_scale)).flatten(-2)


def _binade(values: torch.Tensor) -> torch.Tensor:
    """The largest power of two that is at most each value."""
    return values / (2 * torch.frexp(values).mantissa)

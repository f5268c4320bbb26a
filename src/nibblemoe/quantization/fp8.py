"""Quantisation of a floating-point matrix to FP8 with one scale for each row, a piece at a time."""

import torch

from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.formats.rounding import E4M3_MAX, one_if_zero
from nibblemoe.quantization.weights import piece_size


@torch.no_grad()
def quantize_rows(w: torch.Tensor) -> Fp8Matrix:
    """A finite matrix [N, K], on its own device. Each row's largest weight becomes the largest code."""
    codes = torch.empty(w.shape, dtype=torch.float8_e4m3fn, device=w.device)
    scales = w.new_empty((len(w), 1), dtype=torch.float32)
    step, top = max(1, piece_size(w) // w.shape[1]), scales.new_tensor(E4M3_MAX)
    for rows in (slice(start, start + step) for start in range(0, len(w), step)):
        values = w[rows].float()
        scales[rows] = one_if_zero(values.abs().amax(1, keepdim=True) / top)
        codes[rows] = (values / scales[rows]).clamp_(-E4M3_MAX, E4M3_MAX)
    return Fp8Matrix(codes, scales, (1, w.shape[1]))

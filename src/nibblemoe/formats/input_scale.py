"""The global scale of a GEMM's NVFP4 input. It multiplies, and 0 stands for a dynamic one."""

from collections.abc import Sequence

import torch

_LIMIT = 2.0**64  # exporters write 0, inf or a subnormal for an expert that calibration never reached
LEAST_CALIBRATED = 2.0**-20  # it covers values up to 0.003


def from_exporter(scale: torch.Tensor) -> torch.Tensor:
    """A checkpoint's scale, or 0 for one so small that real inputs would all saturate."""
    return scale.where(scale >= LEAST_CALIBRATED, 0)


def usable_scales(scales: torch.Tensor | float | None, shape: Sequence[int]) -> torch.Tensor:
    """Float32 `shape`, with 0 for every scale that is absent or outside [2^-64, 2^64]."""
    if not isinstance(scales, torch.Tensor):
        scales = torch.tensor(scales or 0.0, dtype=torch.float64, device="cpu")
    values = scales.detach().float()
    values = values.reshape(()).expand(shape) if values.numel() == 1 else values.reshape(shape)
    return values.where((values >= 1 / _LIMIT) & (values <= _LIMIT), 0)

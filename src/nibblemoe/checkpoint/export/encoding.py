"""One FP4 weight as the tensors of a dialect."""

from __future__ import annotations

import torch

from nibblemoe.checkpoint.schemes import CT_MXFP4, CT_NVFP4, MODELOPT_MXFP4, MODELOPT_NVFP4, Dialect
from nibblemoe.formats.spec import NVFP4
from nibblemoe.formats.tensor import Fp4Tensor

MODELOPT, COMPRESSED_TENSORS = "modelopt", "compressed-tensors"
# By quant_method, then by format.
DIALECTS = {
    MODELOPT: {"nvfp4": MODELOPT_NVFP4, "mxfp4": MODELOPT_MXFP4},
    COMPRESSED_TENSORS: {"nvfp4": CT_NVFP4, "mxfp4": CT_MXFP4},
}


def encode(weight: Fp4Tensor, dialect: Dialect) -> dict[str, torch.Tensor]:
    """The fields of a matrix [N, K]. No dialect has a global scale for MXFP4, so there it must be 1."""
    assert dialect.format is not None
    assert dialect.scales is not None
    codes = weight.codes.unflatten(-1, (-1, dialect.format.block // 2)) if dialect.blocked else weight.codes
    scales = weight.scales if dialect.format is NVFP4 else weight.scales.view(torch.uint8)
    fields = {dialect.weight: codes, dialect.scales: scales}
    if dialect.global_scale:
        fields[dialect.global_scale] = 1 / weight.global_scale[None] if dialect.divides else weight.global_scale
    return fields

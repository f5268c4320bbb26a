"""The single stages on FP4 weights."""

from itertools import pairwise

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.reference.linear import fp4_linear


def dequantize_fp4(
    weight: Fp4Tensor, dtype: torch.dtype = torch.bfloat16, *, experts: slice | None = None
) -> torch.Tensor:
    """What `ops.dequantize_fp4` computes, from a stack [E, N, K] in canonical form."""
    return weight[experts or slice(None)].dequantize().to(dtype)


def grouped_fp4_matmul(
    rows: torch.Tensor, weight: Fp4Tensor, offsets: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """What `ops.grouped_fp4_matmul` computes, as float32, from a stack [E, N, K] and any bias [E, N]."""
    out = rows.new_zeros((len(rows), weight.shape[1]), dtype=torch.float32)
    for expert, (start, end) in enumerate(pairwise(offsets.clamp(0, len(rows)).cummax(0).values.tolist())):
        if start < end:
            out[start:end] = fp4_linear(rows[start:end], weight[expert], None if bias is None else bias[expert])
    return out

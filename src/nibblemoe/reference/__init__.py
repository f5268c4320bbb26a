"""Plain PyTorch definitions of what the kernels compute. They share no code with the kernels."""

from nibblemoe.reference.attention import paged_attention
from nibblemoe.reference.dense import dense_experts, fused_moe, grouped_matmul
from nibblemoe.reference.experts import fp4_experts
from nibblemoe.reference.gemv import fp4_gemv, grouped_fp4_gemv
from nibblemoe.reference.linear import fp4_grouped_linear, fp4_linear
from nibblemoe.reference.norm import fused_add_rms_norm, rms_norm
from nibblemoe.reference.packed import dequantize_fp4, grouped_fp4_matmul
from nibblemoe.reference.permute import combine, expand, sort_by_expert
from nibblemoe.reference.quantize import quantize_fp4
from nibblemoe.reference.rotary import rope
from nibblemoe.reference.routing import route
from nibblemoe.reference.scales import assemble_scales, swizzle_scales, unswizzle_scales
from nibblemoe.reference.swiglu import silu_and_mul

__all__ = [
    "assemble_scales",
    "combine",
    "dense_experts",
    "dequantize_fp4",
    "expand",
    "fp4_experts",
    "fp4_gemv",
    "fp4_grouped_linear",
    "fp4_linear",
    "fused_add_rms_norm",
    "fused_moe",
    "grouped_fp4_gemv",
    "grouped_fp4_matmul",
    "grouped_matmul",
    "paged_attention",
    "quantize_fp4",
    "rms_norm",
    "rope",
    "route",
    "silu_and_mul",
    "sort_by_expert",
    "swizzle_scales",
    "unswizzle_scales",
]

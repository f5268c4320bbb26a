"""The single ops. Each is a custom op with argument checks, a fake kernel, a GPU kernel and a CPU path."""

from nibblemoe.ops.attention import paged_attention
from nibblemoe.ops.dense import dense_experts, fused_moe, grouped_matmul
from nibblemoe.ops.gemv import fp4_gemv, grouped_fp4_gemv
from nibblemoe.ops.norm import fused_add_rms_norm, rms_norm
from nibblemoe.ops.packed import dequantize_fp4, grouped_fp4_matmul
from nibblemoe.ops.permute import combine, expand, sort_by_expert
from nibblemoe.ops.quantize import quantize_fp4
from nibblemoe.ops.rotary import rope
from nibblemoe.ops.routing import route
from nibblemoe.ops.scales import assemble_scales, swizzle_scales, unswizzle_scales
from nibblemoe.ops.swiglu import silu_and_mul

__all__ = [
    "assemble_scales",
    "combine",
    "dense_experts",
    "dequantize_fp4",
    "expand",
    "fp4_gemv",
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

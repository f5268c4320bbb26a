"""The rules that choose an FP4 linear layer's plan, among the kernels and the tiles of `fp4`."""

from nibblemoe.kernels.layouts.records import GROUP_ROWS, STEP_COLUMNS, padded
from nibblemoe.kernels.spec import LinearSpec
from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.fp4 import (
    BLOCK_SCALED_WIDTHS,
    LARGE_WGMMA,
    SMALL_WGMMA,
    gemm_faults,
    mma,
    power_of_two,
    resident_warps,
    two_passes,
)
from nibblemoe.kernels.tuning.planner import planner
from nibblemoe.kernels.tuning.plans import BlockScaled, Expanded, GemvConfig, Mma, Tiled

_MOST_EXPANDED = 1 << 27  # weights, of 2 bytes each


def _linear_faults(
    plan: GemvConfig | Tiled | Expanded, layer: LinearSpec, tokens: int, gpu: Gpu, fp16: bool
) -> dict[str, bool]:
    if isinstance(plan, Expanded):
        return {"it takes only bfloat16 in w4a16, and no full-range scales": not _may_expand(layer, fp16)}
    if isinstance(plan, GemvConfig):
        return gemm_faults(plan, layer, layer.full_range, gpu, fp16) | {"it takes one group": plan.groups != 1}
    return gemm_faults(plan.kernel, layer, layer.full_range, gpu, fp16) | {
        "a linear layer has no FP8": getattr(plan.kernel, "fp8", False),
        "its kernel has no tile of that width": not 0 < plan.width <= plan.kernel.tiling.width,
    }


def _may_expand(layer: LinearSpec, fp16: bool) -> bool:
    """The sums lack the matrix's factor when they are first rounded, and float16 would overflow."""
    return layer.precision == "w4a16" and not (fp16 or layer.full_range)


@planner("linear", GemvConfig | Tiled | Expanded, _linear_faults)
def linear(layer: LinearSpec, tokens: int, gpu: Gpu, fp16: bool) -> GemvConfig | Tiled | Expanded:
    if layer.block_scaled:
        width = BLOCK_SCALED_WIDTHS[tokens > BLOCK_SCALED_WIDTHS[0]]
        return Tiled(BlockScaled(width), width)
    groups, passes = layer.groups * padded(layer.rows) // GROUP_ROWS, -(-tokens // 16)
    if passes == 1 or passes * groups <= gpu.across_sms(gpu.linear_gemv_groups_per_sm):
        return linear_gemv(layer, tokens, gpu)
    if _may_expand(layer, fp16) and tokens >= 512 and _expands(layer, tokens, gpu):
        return Expanded()
    if not gpu.wgmma or layer.portable or two_passes(layer, layer.full_range, fp16):
        width = 32 if tokens <= 32 else 64
        many = -(-tokens // width) * groups >= gpu.across_sms(gpu.wide_groups_per_sm)
        return Tiled(mma(width, many and not two_passes(layer, layer.full_range, fp16), gpu), width)

    def duration(width: int) -> int:
        """Waves of items, each of which dequantises its weights in the time that it multiplies some 32 tokens."""
        items = -(-tokens // width) * layer.groups * -(-layer.rows // 256)
        return -(-items // gpu.num_sms) * (width + 32)

    width = min(LARGE_WGMMA.widths, key=duration)
    return Tiled(SMALL_WGMMA if width in SMALL_WGMMA.widths else LARGE_WGMMA, width)


def reads_in_place(kernel: object, columns: int) -> bool:
    """Whether a GEMM takes rows as they are, and not a copy with its columns in another order."""
    return isinstance(kernel, Mma) and columns % STEP_COLUMNS == 0


def _expands(layer: LinearSpec, tokens: int, gpu: Gpu) -> bool:
    """cuBLAS needs a pass over the weights and one over the output, where wgmma needs one over the input."""
    weights = layer.rows * layer.columns
    if layer.portable or layer.groups * weights > _MOST_EXPANDED:
        return False
    if gpu.wgmma:
        return 2.6 * weights + 4 * tokens * layer.rows < 4 * tokens * layer.columns
    return gpu.slow_mma


def linear_gemv(layer: LinearSpec, tokens: int, gpu: Gpu) -> GemvConfig:
    groups = -(-tokens // 16) * layer.groups * padded(layer.rows) // GROUP_ROWS
    steps, width = padded(layer.columns) // STEP_COLUMNS, 8 if tokens <= 8 else 16
    split = power_of_two(min(resident_warps(gpu, 2) // groups, steps // 2, 8))
    return GemvConfig(split, 1 if 2 * split * groups <= resident_warps(gpu, 2) else 2, 2, width)


def linear_tokens_at_once(layer: LinearSpec) -> int:
    return max(1, min(1 << 18, (1 << 30) // max(padded(layer.rows), padded(layer.columns))) // layer.groups)


def swizzled_gemv(columns: int) -> GemvConfig:
    """For weights that are not repacked, in steps of 128 columns. It depends on K alone, as the order of sums does."""
    return GemvConfig(power_of_two(min(columns // 256, 4)), 2, 1)

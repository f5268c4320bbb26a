"""The op `quantize_fp4`: plain rounding in one or two launches, with no wait for the device."""

import math
from typing import Any, NamedTuple

import torch

from nibblemoe.formats import NVFP4, Format
from nibblemoe.formats.spec import format_named
from nibblemoe.formats.swizzle import swizzled_bytes
from nibblemoe.ops.checks import FLOATS, as_bytes, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.reference import quantize as reference


class Quantized(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor


def quantize_fp4(
    x: torch.Tensor,
    format: str = "nvfp4",
    *,
    global_scale: torch.Tensor | float | str = "dynamic",
    swizzled: bool = False,
    codes: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
) -> Quantized:
    """Round a matrix [R, K], or a stack [..., R, K], as `nibblemoe.quantize` does.

    A block that holds NaN or inf, or whose global scale is not positive and finite, gets a NaN scale.

    Args:
        global_scale: "dynamic" for each matrix's largest magnitude over 2688; "none" for 1; or a number, or a
            float32 tensor with one for all matrices or for each. MXFP4's is always 1.
        swizzled: Give each matrix's scales flat and zero-padded, as `swizzle_scales` does.
        codes, scales: Contiguous buffers to fill and return. Either may be uint8.
    """
    check_tensors(x=x, **{name: each for name, each in (("codes", codes), ("scales", scales)) if each is not None})
    spec = format_named(format)
    shapes = _shapes(x, spec, swizzled)
    given, constant = _global_scale(global_scale, spec)
    codes = x.new_empty(shapes[0], dtype=torch.uint8) if codes is None else codes
    code_bytes = as_bytes("codes", codes, torch.float4_e2m1fn_x2)
    scale_bytes = (
        x.new_empty(shapes[1], dtype=torch.uint8) if scales is None else as_bytes("scales", scales, spec.scale_dtype)
    )
    factors = x.new_empty(x.shape[:-2], dtype=torch.float32)
    buffers = targets = code_bytes, scale_bytes
    if torch.compiler.is_compiling():  # `outputs` says why
        targets = torch.empty_like(code_bytes), torch.empty_like(scale_bytes)
    _op(x, spec.name, given, constant, swizzled, *targets, factors)
    for buffer, target in zip(buffers, targets, strict=True):
        if target is not buffer:
            buffer.copy_(target)
    return Quantized(codes, scale_bytes.view(spec.scale_dtype) if scales is None else scales, factors)


def _shapes(x: torch.Tensor, spec: Format, swizzled: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if x.ndim < 2 or x.shape[-1] % spec.block:
        raise ValueError(
            f"x must be [..., R, K] with K a multiple of {spec.block} for {spec.name}, got {tuple(x.shape)}"
        )
    *stack, rows, columns = x.shape
    blocks = columns // spec.block
    return (*stack, rows, columns // 2), (*stack, swizzled_bytes(rows, blocks)) if swizzled else (*stack, rows, blocks)


def _global_scale(value: object, spec: Format) -> tuple[torch.Tensor | None, float | None]:
    """As a tensor or as a number; a dynamic one is neither."""
    if isinstance(value, str) and value in ("dynamic", "none"):
        return None, None if value == "dynamic" and spec is NVFP4 else 1.0
    if spec is not NVFP4:
        raise ValueError(f"global_scale must be 'dynamic' or 'none' for {spec.name}, which has none, got {value!r}")
    if isinstance(value, torch.Tensor):
        return value, None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(
            f"global_scale must be 'dynamic', 'none', a tensor or a positive, finite number, got {value!r}"
        )
    return None, float(value)


def _check(
    x: torch.Tensor, format: str, given: torch.Tensor | None, constant: float | None, swizzled: bool,
    codes: torch.Tensor, scales: torch.Tensor, factors: torch.Tensor,
) -> None:  # fmt: skip
    check_dtype("x", x, FLOATS)
    check_devices(x=x, global_scale=given, codes=codes, scales=scales)
    shapes = _shapes(x, format_named(format), swizzled)
    for name, buffer, shape in zip(("codes", "scales"), (codes, scales), shapes, strict=True):
        check_shape(name, buffer, *shape)
        if not buffer.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {buffer.stride()}")
    if given is not None:
        check_shape("global_scale", given, *(given if given.numel() == 1 else factors).shape, dtypes=(torch.float32,))


def _run(*arguments: Any) -> None:
    _check(*arguments)
    x, format, given, constant, swizzled, codes, scales, factors = arguments
    scale = constant if given is None else given.reshape(() if given.numel() == 1 else factors.shape).contiguous()
    if x.is_cuda and x.numel():
        gpu_kernels("quant.quantize").quantize(x, format_named(format).block, scale, swizzled, codes, scales, factors)
        return
    results = reference.quantize_fp4(x, format, global_scale="dynamic" if scale is None else scale, swizzled=swizzled)
    for buffer, result in zip((codes, scales, factors), results, strict=True):
        buffer.copy_(result.view(buffer.dtype))


_op = define(
    "quantize_fp4(Tensor x, str format, Tensor? given, float? constant, bool swizzled, Tensor(a!) codes, "
    "Tensor(b!) scales, Tensor(c!) global_scale) -> ()",
    _run,
    _check,
)

"""The custom op `nibblemoe::fp4_experts`: one whole layer, from tokens and their routing to the combined output."""

from functools import cache
from types import ModuleType
from typing import Any

import torch

from nibblemoe.kernels import cpu
from nibblemoe.kernels.plan import MAX_TOP_K, OLDEST_ARCH, OLDEST_FP8_ARCH
from nibblemoe.kernels.spec import LayerSpec, Packed

_GPU_DTYPES = (torch.bfloat16, torch.float16)
_DTYPES = (*_GPU_DTYPES, torch.float32)

# Library.define costs a third of the host time of the custom_op decorator.
_library = torch.library.Library("nibblemoe", "FRAGMENT")
_library.define(
    "fp4_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor up, Tensor up_factors, Tensor? up_bias, "
    "Tensor down, Tensor down_factors, Tensor? down_bias, str layer) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, up, down = LayerSpec.from_text(stored[6]), Packed(*stored[:3]), Packed(*stored[3:6])
    _check_call(layer, x, ids, weights, up.weights)
    return (_gpu() if x.is_cuda else cpu).run_experts(layer, x, ids, weights, up, down)


def _fake(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    _check_call(LayerSpec.from_text(stored[6]), x, ids, weights, stored[0])
    return x.new_empty(x.shape)


_library.impl("fp4_experts", _run, "CPU")
_library.impl("fp4_experts", _run, "CUDA")
torch.library.register_fake("nibblemoe::fp4_experts", _fake, lib=_library)
_op = torch.ops.nibblemoe.fp4_experts.default


class _NoBackward(torch.autograd.Function):
    """Makes a backward pass through the layer an error, where it would otherwise leave gradients out."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        return _op(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("Fp4Experts is for inference and has no backward pass")


def fp4_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed, layer: str
) -> torch.Tensor:
    for name, value in ("x", x), ("topk_ids", ids), ("topk_weights", weights):
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
        if not torch.compiler.is_compiling():  # the compiler would trace the backward pass, used or not
            return _NoBackward.apply(x, ids, weights, *up, *down, layer)
        x, weights = x.detach(), weights.detach()
    return _op(x, ids, weights, *up, *down, layer)


def _check_call(
    layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, stored: torch.Tensor
) -> None:
    if x.ndim != 2 or x.shape[1] != layer.hidden:
        raise ValueError(f"x must be [T, {layer.hidden}], got {tuple(x.shape)}")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0] or not 1 <= ids.shape[1] <= MAX_TOP_K:
        raise ValueError(f"topk_ids must be [{x.shape[0]}, k] with k from 1 to {MAX_TOP_K}, got {tuple(ids.shape)}")
    if weights.shape != ids.shape:
        raise ValueError(f"topk_weights must be {tuple(ids.shape)} like topk_ids, got {tuple(weights.shape)}")
    device = stored.device
    for name, value in ("x", x), ("topk_ids", ids), ("topk_weights", weights):
        if value.device != device:
            raise ValueError(f"{name} is on {value.device} and the layer's weights are on {device}")
    if stored.dtype != (torch.int32 if stored.is_cuda else torch.uint8):
        raise ValueError(f"the layer's buffers were moved to {device} one by one; move the layer with .to()")
    _check_dtype("x", x.dtype, stored.is_cuda)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, got {ids.dtype}")
    if weights.dtype not in _DTYPES:
        raise TypeError(f"topk_weights must be float32, bfloat16 or float16, got {weights.dtype}")


def _check_dtype(name: str, dtype: torch.dtype, on_gpu: bool) -> None:
    if dtype not in (_GPU_DTYPES if on_gpu else _DTYPES):
        raise TypeError(f"{name} must be bfloat16 or float16, or float32 on the CPU, got {dtype}")


def check_layer(layer: LayerSpec, device: torch.device) -> None:
    """Refuse a device that cannot run this layer, before anything is moved there."""
    if device.type in ("cpu", "meta"):
        return
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(f"nibblemoe runs on the CPU and on NVIDIA GPUs, not on {device}")
    major, minor = torch.cuda.get_device_capability(device)
    arch, name = 10 * major + minor, torch.cuda.get_device_name(device)
    if arch < OLDEST_ARCH:
        raise RuntimeError(f"the GPU kernels need sm_{OLDEST_ARCH} or later, and {name} is sm_{arch}")
    if layer.precision == "w4a8" and arch < OLDEST_FP8_ARCH:
        raise RuntimeError(f"precision 'w4a8' needs FP8, from sm_{OLDEST_FP8_ARCH} on, and {name} is sm_{arch}")
    _gpu()


def warm_up(layer: LayerSpec, up: Packed, down: Packed, max_tokens: int, top_k: int | None, dtype: torch.dtype) -> None:
    if not isinstance(max_tokens, int) or max_tokens < 0:
        raise ValueError(f"max_tokens must be a whole number of at least 0, got {max_tokens!r}")
    if top_k is not None and (not isinstance(top_k, int) or not 1 <= top_k <= MAX_TOP_K):
        raise ValueError(f"top_k must be a whole number from 1 to {MAX_TOP_K}, got {top_k!r}")
    _check_dtype("dtype", dtype, up.weights.is_cuda)
    if up.weights.is_cuda:
        _gpu().warm_up(layer, up, down, max_tokens, range(1, MAX_TOP_K + 1) if top_k is None else [top_k], dtype)


@cache
def _gpu() -> ModuleType:
    try:
        from nibblemoe.kernels.gpu import experts
    except ImportError as error:
        raise RuntimeError(f"the GPU kernels need Triton 3.6 or later, which did not import: {error}") from error
    return experts

"""The custom op `nibblemoe::unpacked_experts`: a whole layer whose weights are FP8 or wider."""

from collections.abc import Sequence
from typing import Any

import torch

from nibblemoe.kernels.cpu import unpacked as cpu
from nibblemoe.kernels.spec import Unpacked, UnpackedSpec
from nibblemoe.ops.autograd import Backward, Gradients
from nibblemoe.ops.checks import check_tensors
from nibblemoe.ops.experts import check_call
from nibblemoe.ops.frozen import FrozenUnpacked
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.staged import Staged


def unpacked_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Unpacked, down: Unpacked, layer: str
) -> torch.Tensor:
    check_tensors(x=x, topk_ids=ids, topk_weights=weights)
    return _op(x, ids, weights, *up, *down, layer)


def _allocate(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    check_call(stored[0].shape[2], stored[0].device, x, ids, weights)
    return x.new_empty(x.shape)


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    out = _allocate(x, ids, weights, *stored)
    call = x, ids, weights, Unpacked(*stored[:3]), Unpacked(*stored[3:6]), UnpackedSpec.from_text(stored[6])
    if x.is_cuda:
        gpu_kernels("moe.unquantized").run_experts(*call, out)
        return out
    with torch.autocast("cpu", enabled=False):
        return cpu.run_experts(*call)


def in_stages(layer: UnpackedSpec, up: Unpacked, down: Unpacked) -> Staged:
    frozen = FrozenUnpacked(up, layer.up_block), FrozenUnpacked(down, layer.down_block)
    experts, _, inner = down.weights.shape
    return Staged(*frozen, int(experts), bool(up.weights.shape[1] > inner), layer.activation, layer.weight_on_input)


def _backward(
    gradient: torch.Tensor, wanted: Sequence[bool], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor,
    *stored: Any,
) -> Gradients:  # fmt: skip
    staged = in_stages(UnpackedSpec.from_text(stored[6]), Unpacked(*stored[:3]), Unpacked(*stored[3:6]))
    return staged.gradients(gradient, wanted, x, ids, weights)


_op = define(
    "unpacked_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor up, Tensor? up_scales, Tensor? up_bias, "
    "Tensor down, Tensor? down_scales, Tensor? down_bias, str layer) -> Tensor",
    _run,
    _allocate,
    Backward(_backward, inputs=3),
)

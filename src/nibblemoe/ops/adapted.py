"""The op `nibblemoe::adapted_fp4_experts`: a decoding step's layer on a GPU, with an update to either GEMM or both."""

from collections.abc import Sequence
from typing import Any

import torch

from nibblemoe.kernels.spec import LowRank, Packed
from nibblemoe.kernels.tuning.fp4 import DIRECT_WARPS
from nibblemoe.ops.autograd import wanting_gradients
from nibblemoe.ops.experts import checked
from nibblemoe.ops.library import define, gpu_kernels

MOST_PAIRS = 256  # beyond which sorting them pays
MOST_RANK = 128


def is_step(x: torch.Tensor, weights: torch.Tensor, up: Sequence[LowRank], down: Sequence[LowRank]) -> bool:
    """Whether the op takes this call. It has no backward pass."""
    factors = [each for update in (*up, *down) for each in update[:2]]
    few = weights.numel() <= MOST_PAIRS and weights.shape[1] <= DIRECT_WARPS
    simple = len(up) < 2 and len(down) < 2 and all(update.a.shape[1] <= MOST_RANK for update in (*up, *down))
    beside = x.is_cuda and all(each.device == x.device for each in factors)
    return beside and few and simple and not wanting_gradients([x, weights, *factors])


def adapted_fp4_experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed, down: Packed, layer: str,
    up_updates: Sequence[LowRank], down_updates: Sequence[LowRank],
) -> torch.Tensor:  # fmt: skip
    first, second = (updates[0] if updates else (None, None, 0, False) for updates in (up_updates, down_updates))
    updates = first[0], first[1], float(first[2]), second[0], second[1], float(second[2]), first[3]
    return _op(x, ids, weights, up[0], up[1], up[2], down[0], down[1], down[2], layer, *updates)


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *stored: Any) -> torch.Tensor:
    layer, up, down = checked(stored[6], x, ids, weights, stored[0]), Packed(*stored[:3]), Packed(*stored[3:6])
    first = None if stored[7] is None else LowRank(stored[7], stored[8], stored[9], stored[13])
    second = None if stored[10] is None else LowRank(*stored[10:13])
    return gpu_kernels("moe.experts").run_adapted(layer, x, ids, weights, up, down, (first, second))


_op = define(
    "adapted_fp4_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor up, Tensor up_factors, "
    "Tensor? up_bias, Tensor down, Tensor down_factors, Tensor? down_bias, str layer, Tensor? up_a, Tensor? up_b, "
    "float up_scale, Tensor? down_a, Tensor? down_b, float down_scale, bool interleaved) -> Tensor",
    _run,
    lambda x, *rest: x.new_empty(x.shape),
)

"""A layer of experts with low-rank updates to its matrices."""

from collections.abc import Sequence

import torch

from nibblemoe.kernels.spec import LowRank
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.protocol import Experts
from nibblemoe.layers.shard import Local
from nibblemoe.layers.unpacked import UnpackedExperts
from nibblemoe.ops.adapted import adapted_fp4_experts, is_step
from nibblemoe.ops.experts import check_call

Updates = Sequence[tuple[str, LowRank]]  # each with its GEMM, "up" or "down"


def adaptable(layer: Experts) -> Local:
    """The layer, if its stages compute what it was asked to."""
    if not isinstance(layer, (Fp4Experts, UnpackedExperts)):  # the compiler of older torch cannot read `Local`
        raise ValueError(
            "an adapter cannot be put on experts that are shared among ranks; target the other layers only"
        )
    if layer.precision != "w4a16":
        raise ValueError(f"an adapter on the experts needs precision 'w4a16', got {layer.precision!r}")
    if layer.batch_invariant:
        raise ValueError("an adapter on the experts cannot be combined with batch_invariant")
    return layer


def run_adapted(
    layer: Experts, updates: Updates, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    check_call(layer.hidden_size, layer.device, x, ids, weights)
    up, down = ([update for gemm, update in updates if gemm == wanted] for wanted in ("up", "down"))
    local = adaptable(layer)
    if isinstance(local, Fp4Experts) and is_step(x, weights, up, down):
        return adapted_fp4_experts(
            x, ids, weights, local._up.packed, local._down.packed, local._filled_spec(), up, down
        )
    return local._staged().run(x, ids, weights, up, down)

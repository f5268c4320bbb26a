"""The routed experts of one layer, as a float32 loop over dequantised weights.

y[t] = sum over k of  weight[t, k] * down_e(act(gate_e x[t]) * up_e x[t]),   e = id[t, k]
"""

import torch
from torch.nn import functional

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation


def fp4_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate: Fp4Tensor | None,
    up: Fp4Tensor,
    down: Fp4Tensor,
    activation: str = "silu",
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    limit: float | None = None,
    alpha: float | None = None,
    weight_on_input: bool = False,
) -> torch.Tensor:
    """What `Fp4Experts(gate, up, down, ...)(x, topk_ids, topk_weights)` computes, as float32 [T, H]."""
    function = Activation.checked(activation, limit, alpha, gated=gate is not None)

    def project(rows: torch.Tensor, weight: Fp4Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        product = rows @ weight[expert].to(x.device).dequantize().T
        return product if bias is None else product + bias[expert].to(product)

    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in topk_ids.unique().tolist():
        if not 0 <= expert < up.shape[0]:
            continue
        token, slot = (topk_ids == expert).nonzero(as_tuple=True)
        weight = topk_weights[token, slot, None].float()
        rows = x[token].float() * (weight if weight_on_input else 1)  # [pairs, H]
        inner = project(rows, up, up_bias, expert)  # [pairs, I]
        inner = (
            _act(inner, function) if gate is None else _gated(project(rows, gate, gate_bias, expert), inner, function)
        )
        out.index_add_(0, token, project(inner, down, down_bias, expert) * (1 if weight_on_input else weight))
    return out


def _gated(gate: torch.Tensor, up: torch.Tensor, function: Activation) -> torch.Tensor:
    if function.limit is not None:
        gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
    if function.alpha is not None:
        return gate * torch.sigmoid(function.alpha * gate) * (up + 1)
    return _act(gate, function) * up


def _act(values: torch.Tensor, function: Activation) -> torch.Tensor:
    if function.name == "silu":
        return functional.silu(values)
    if function.name == "relu2":
        return functional.relu(values).square()
    return functional.gelu(values, approximate="tanh" if function.name == "gelu_tanh" else "none")

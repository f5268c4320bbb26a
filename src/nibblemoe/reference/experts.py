"""The routed experts of one layer, as a float32 loop over dequantised weights.

y[t] = sum over k of  weight[t, k] * down_e(act(gate_e x[t]) * up_e x[t]),   e = id[t, k]
"""

import torch
from torch.nn import functional

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation
from nibblemoe.reference.fp8 import fp8_rows, fp8_weights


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
    precision: str = "w4a16",
) -> torch.Tensor:
    """What `Fp4Experts(gate, up, down, ...)(x, topk_ids, topk_weights)` computes, as float32 [T, H].

    With precision "w4a8", both operands of every product are rounded to FP8.
    """
    function = Activation.checked(activation, limit, alpha, gated=gate is not None)
    if precision not in ("w4a16", "w4a8"):
        raise ValueError(f"precision must be one of w4a16, w4a8, got {precision!r}")

    def project(
        rows: torch.Tensor, factor: torch.Tensor | int, stack: Fp4Tensor, bias: torch.Tensor | None, expert: int
    ) -> torch.Tensor:
        matrix = stack[expert].to(x.device)
        product = fp8_rows(rows) @ fp8_weights(matrix).T if precision == "w4a8" else rows @ matrix.dequantize().T
        return product * factor + (0 if bias is None else bias[expert].to(product))

    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in topk_ids.unique().tolist():
        if not 0 <= expert < up.shape[0]:
            continue
        token, slot = (topk_ids == expert).nonzero(as_tuple=True)
        weight, rows = topk_weights[token, slot, None].float(), x[token].float()  # [pairs, 1], [pairs, H]
        before, after = (weight, 1) if weight_on_input else (1, weight)
        inner = project(rows, before, up, up_bias, expert)  # [pairs, I]
        if gate is None:
            inner = _act(inner, function)
        else:
            inner = _gated(project(rows, before, gate, gate_bias, expert), inner, function)
        if precision == "w4a8":
            inner = inner.bfloat16().float()  # as it is stored between the two products
        out.index_add_(0, token, project(inner, 1, down, down_bias, expert) * after)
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

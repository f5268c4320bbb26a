"""The routed experts of one layer, as a float32 loop over dequantised weights.

y[t] = sum over k of  weight[t, k] * down_e(act(gate_e x[t]) * up_e x[t]),   e = id[t, k]
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation
from nibblemoe.formats.input_scale import usable_scales
from nibblemoe.reference.fp8 import fp8_rows, fp8_weights
from nibblemoe.reference.int8 import int8_rows
from nibblemoe.reference.quantize import fp4_rows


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
    gate_input_scale: torch.Tensor | float | None = None,
    up_input_scale: torch.Tensor | float | None = None,
    down_input_scale: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """What `Fp4Experts(gate, up, down, ...)(x, topk_ids, topk_weights)` computes, as float32 [T, H].

    With precision "w4a8", both operands of every GEMM are rounded to FP8. With "w4a4", its input is rounded to FP4,
    and with "w4i8" to int8.
    """
    biases, scales = (gate_bias, up_bias, down_bias), (gate_input_scale, up_input_scale, down_input_scale)
    stages = Stages(gate, up, down, activation, *biases, limit, alpha, weight_on_input, precision, *scales)
    return stages.outputs(stages.activations(x, topk_ids, topk_weights), topk_ids, topk_weights)


@dataclass(frozen=True)
class Stages:
    """The layer's two halves, so that each can be checked on the input that a kernel gave it."""

    gate: Fp4Tensor | None
    up: Fp4Tensor
    down: Fp4Tensor
    activation: str = "silu"
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    limit: float | None = None
    alpha: float | None = None
    weight_on_input: bool = False
    precision: str = "w4a16"
    gate_input_scale: torch.Tensor | float | None = None
    up_input_scale: torch.Tensor | float | None = None
    down_input_scale: torch.Tensor | float | None = None

    def __post_init__(self) -> None:
        if self.precision not in ("w4a16", "w4a8", "w4a4", "w4i8"):
            raise ValueError(f"precision must be one of w4a16, w4a8, w4a4, w4i8, got {self.precision!r}")

    def activations(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The input of the down GEMM, [T, k, I]. It is zero for an id outside [0, E)."""
        function = Activation.checked(self.activation, self.limit, self.alpha, gated=self.gate is not None)
        inner = x.new_zeros((*ids.shape, self.up.shape[1]), dtype=torch.float32)
        for expert, token, slot in self._pairs(ids):
            rows, factor = x[token].float(), weights[token, slot, None].float() if self.weight_on_input else 1
            if self.precision == "w4a4":
                rows, factor = self._to_fp4(rows * factor, expert, self.gate_input_scale, self.up_input_scale), 1
            up = self._project(rows, factor, self.up, self.up_bias, expert)
            gate = None if self.gate is None else self._project(rows, factor, self.gate, self.gate_bias, expert)
            inner[token, slot] = function.apply(gate, up)
        return inner.bfloat16() if self.precision == "w4a8" else inner  # as it is stored before it is rounded to FP8

    def outputs(self, inner: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = inner.new_zeros((len(inner), self.down.shape[1]), dtype=torch.float32)
        for expert, token, slot in self._pairs(ids):
            rows = inner[token, slot].float()
            if self.precision == "w4a4":
                rows = self._to_fp4(rows, expert, self.down_input_scale)
            rows = self._project(rows, 1, self.down, self.down_bias, expert)
            out.index_add_(0, token, rows if self.weight_on_input else rows * weights[token, slot, None].float())
        return out

    def _pairs(self, ids: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        for expert in ids.unique().tolist():
            if 0 <= expert < self.up.shape[0]:
                token, slot = (ids == expert).nonzero(as_tuple=True)
                yield expert, token, slot

    def _to_fp4(self, rows: torch.Tensor, expert: int, *scales: torch.Tensor | float | None) -> torch.Tensor:
        """Gate and up have one input, which takes the larger of their scales."""
        scale = max(usable_scales(each, self.up.shape[:1])[expert].item() for each in scales)
        return fp4_rows(rows, self.up.format, rows.new_tensor(scale) if scale else None)

    def _project(
        self, rows: torch.Tensor, factor: torch.Tensor | int, stack: Fp4Tensor, bias: torch.Tensor | None, expert: int
    ) -> torch.Tensor:
        matrix, rows = stack[expert].to(rows.device), int8_rows(rows) if self.precision == "w4i8" else rows
        product = fp8_rows(rows) @ fp8_weights(matrix).T if self.precision == "w4a8" else rows @ matrix.dequantize().T
        return product * factor + (0 if bias is None else bias[expert].to(product))

"""The routed experts of one mixture-of-experts layer, as a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch.nn import functional

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.kernels.tuning.fp4 import BLOCK_SCALED_WIDTHS
from nibblemoe.layers import block_scaled_check, stored_form
from nibblemoe.layers.calibration import scale_for
from nibblemoe.layers.checks import check_options, check_projections, input_scales
from nibblemoe.layers.module import PackedModule
from nibblemoe.layers.protocol import Experts, Whole
from nibblemoe.layers.store import Projection, WeightStore
from nibblemoe.ops import experts as ops
from nibblemoe.ops.frozen import FrozenFp4
from nibblemoe.ops.packed import PackedWeight
from nibblemoe.ops.staged import Staged
from nibblemoe.reference.experts import Stages

_OPTIONS = "weight_on_input", "precision", "batch_invariant", "portable", "total_experts"


class Fp4Experts(PackedModule, Experts):
    """y[t] = sum over k of weight[t, k] * down_e(act(gate_e x[t]) * up_e x[t]), where e = id[t, k].

    The layer lives on the device of its arguments and keeps one packed copy of them, which stays frozen.

    Args:
        gate: [E, I, H], or None for experts that compute down(act(up x)).
        up: [E, I, H].
        down: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "relu2", or a family's own: "swiglu_oai", "swiglu_step", "situ",
            "geglu_plus_one" or "relu2_capped".
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        limit: Clamps the gate from above and up on both sides. For "swiglu_oai" the default is 7, as for
            "swiglu_step", which clamps after SiLU. "situ" makes up `limit * tanh(up / limit)`, and no more.
        alpha: The slope in the sigmoid of "swiglu_oai", 1.702 by default; or the soft cap of "situ" or
            "relu2_capped", 1 by default.
        weight_on_input: The routing weight multiplies an expert's input and not its output, as in Llama-4.
        precision: "w4a16"; "w4a8", which rounds both operands of large GEMMs to FP8; "w4a4", which rounds
            each GEMM's input to the weights' format; or on the CPU "w4i8", which rounds it to int8.
        gate_input_scale, up_input_scale, down_input_scale: [E] or one number: the global scale of a GEMM's input
            in NVFP4, for w4a4. Where there is none, each row takes its own.
        batch_invariant: A token's output has the same bits whatever else is in the batch.
        portable: Use the kernels that serve any GPU on Hopper and Blackwell too.
        total_experts: How many experts tokens are routed among, if this layer holds only some. It tunes the tiles.
    """

    _spec: LayerSpec

    def __init__(
        self,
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
        batch_invariant: bool = False,
        portable: bool = False,
        gate_input_scale: torch.Tensor | float | None = None,
        up_input_scale: torch.Tensor | float | None = None,
        down_input_scale: torch.Tensor | float | None = None,
        total_experts: int | None = None,
    ):
        super().__init__()
        if gate is None and (gate_bias is not None or gate_input_scale is not None):
            raise ValueError(f"gate_{'input_scale' if gate_bias is None else 'bias'} is given, and gate is None")
        first = {} if gate is None else {"gate": _projection("gate", gate, gate_bias, gate_input_scale)}
        first["up"] = _projection("up", up, up_bias, up_input_scale)
        projections = {**first, "down": _projection("down", down, down_bias, down_input_scale)}
        check_projections(projections)
        flags = {"weight_on_input": weight_on_input, "batch_invariant": batch_invariant, "portable": portable}
        check_options(precision, flags)
        function = Activation.checked(activation, limit, alpha, gated=gate is not None)
        experts, inner, hidden = up.shape
        self._spec = LayerSpec(
            up.format, experts, hidden, inner, gate is not None, function, weight_on_input, precision,
            batch_invariant, portable,
        )  # fmt: skip
        ops.check_device(precision, up.device)
        self._up = WeightStore(self._spec.up, {name: part.bias is not None for name, part in first.items()}, up.device)
        self._down = WeightStore(self._spec.down, {"down": down_bias is not None}, up.device)
        self.total_experts = total_experts
        if up.device.type != "meta":
            self._fill(projections, up.device)

    @property
    def _whole(self) -> Whole:  # type: ignore[override]
        spec = self._spec
        return Whole(spec.format, spec.experts, spec.hidden, spec.inner, spec.gated, self._options())

    @property
    def total_experts(self) -> int | None:
        return self._spec.total_experts

    @total_experts.setter
    def total_experts(self, total: int | None) -> None:
        if total is not None and (not isinstance(total, int) or total < self.num_experts):
            raise ValueError(f"total_experts must be a whole number of at least {self.num_experts}, got {total!r}")
        self._spec = replace(self._spec, total_experts=total)
        self._describe()

    @property
    def input_scales(self) -> dict[str, torch.Tensor]:
        """The scales [E] of w4a4's inputs, for "gate", "up" and "down". 0 stands for a dynamic one."""
        places = ((store, *place) for store in self._stores() for place in enumerate(store.biased))
        return {name: store.input_scales[:, index].clone() for store, index, name in places}

    @property
    def packed_gate_up(self) -> PackedWeight:
        """For `ops.grouped_fp4_matmul` and `ops.dequantize_fp4`: [E, 2 I, H], gate rows first, or up alone."""
        return self._packed_weight(self._up)

    @property
    def packed_down(self) -> PackedWeight:
        """The same, [E, H, I]."""
        return self._packed_weight(self._down)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        return ops.fp4_experts(x, topk_ids, topk_weights, self._up.packed, self._down.packed, self._filled_spec())

    @torch.no_grad()
    def calibrate(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> None:
        """Set w4a4's input scales from the largest values that this batch brings to each GEMM. MXFP4 needs none.

        All experts get the same scales, so that one which the batch seldom reaches does not saturate later.
        """
        ops.checked(self._filled_spec(), x, topk_ids, topk_weights, self._up.weights)
        tokens, slots = ((topk_ids >= 0) & (topk_ids < self.num_experts)).nonzero(as_tuple=True)
        ids, weights = topk_ids[tokens, slots, None], topk_weights[tokens, slots, None].float()

        def activations(expert: int) -> torch.Tensor:
            own = ids[:, 0] == expert
            return self._stages(expert, "w4a16").activations(x[tokens[own]], ids[own] - expert, weights[own])

        largest = x.abs().amax(1, keepdim=True)[tokens] * (weights if self.weight_on_input else 1)
        first = scale_for("the routed part of x", [largest])
        second = scale_for("the experts' activations", map(activations, ids.unique().tolist()))
        self._up.set_input_scale(first)
        self._down.set_input_scale(second)

    def warmup(self, max_tokens: int, top_k: int | None = None, *, dtype: torch.dtype = torch.bfloat16) -> None:
        ops.warm_up(self._spec, self._up.packed, self._down.packed, max_tokens, top_k, dtype)

    def extra_repr(self) -> str:
        sizes = f"{self.format}, experts={self.num_experts}, hidden={self.hidden_size}, inner={self.inner_size}"
        return ", ".join([sizes, *(f"{name}={value!r}" for name, value in self._options().items() if value)])

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that are not tensors."""
        options = {name: getattr(self._spec, name) for name in _OPTIONS}
        function = self._spec.activation
        return {"activation": function.name, "limit": function.limit, "alpha": function.alpha, **options}

    def _staged(self) -> Staged:
        self._filled_spec()
        up, down = self._up, self._down
        return ops.in_stages(self._spec, FrozenFp4(up.packed, up.spec_text), FrozenFp4(down.packed, down.spec_text))

    def _arguments(self) -> dict[str, Any]:
        return _weight_arguments(self._tensors()) | self._options()

    def _current_spec(self) -> LayerSpec:
        up, down = self._up, self._down
        return replace(
            self._spec,
            full_range_up=up.layout.full_range,
            full_range_down=down.layout.full_range,
            block_scaled=up.block_scaled,
        )

    def _stages(self, expert: int, precision: str) -> Stages:
        """The reference of a layer that has only this expert."""
        one = self._up.read(slice(expert, expert + 1)) | self._down.read(slice(expert, expert + 1))
        return reference_stages(_weight_arguments(stored_form.to_tensors(one)) | self._options(), precision)

    def _activations(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """For checks: what a call that rounds its GEMMs' inputs holds between them, [T, k, I], before rounding."""
        return ops.activations(self._filled_spec(), x, ids, weights, self._up.packed, self._down.packed)

    def _check_block_scaled(self) -> None:
        def results(x: torch.Tensor) -> block_scaled_check.Results:
            last = self.num_experts - 1
            stages, ids = self._stages(last, "w4a4"), x.new_zeros((len(x), 1), dtype=torch.int32)
            weights = torch.ones_like(ids, dtype=torch.float32)
            # Pairs that go nowhere, to make a batch that takes the large tile.
            idle = 0, 0, 0, (len(x) > BLOCK_SCALED_WIDTHS[0]) * BLOCK_SCALED_WIDTHS[0] * self._spec.routed_experts
            call = functional.pad(x, idle), functional.pad(ids + last, idle, value=-1), functional.pad(weights, idle)
            inner = self._activations(*call)[: len(x)]
            yield inner, stages.activations(x, ids, weights)
            yield self(*call)[: len(x)], stages.outputs(inner, ids, weights)

        block_scaled_check.check_once(self._spec, self.device, self.hidden_size, results)


def reference_stages(arguments: Mapping[str, Any], precision: str) -> Stages:
    """The reference for a layer's arguments, of which some only choose among kernels."""
    known = {field.name for field in fields(Stages)}
    return replace(Stages(**{name: value for name, value in arguments.items() if name in known}), precision=precision)


def _projection(
    name: str, weight: Fp4Tensor, bias: torch.Tensor | None, input_scale: torch.Tensor | float | None
) -> Projection:
    return Projection(weight, bias, input_scales(f"{name}_input_scale", input_scale, weight))


def _weight_arguments(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    arguments: dict[str, Any] = {"gate": None}
    for name, part in stored_form.from_tensors(tensors).items():
        arguments |= {name: part.weight, f"{name}_bias": part.bias, f"{name}_input_scale": part.input_scale}
    return arguments


def stream_experts(
    groups: Iterable[Mapping[str, Projection]], count: int, device: torch.device | str | int, **options: Any
) -> Fp4Experts:
    """Build a layer of `count` experts from stacks [n, N, K] of them, in order, whose values have been checked."""
    layer, start = None, 0
    for stacks in groups:
        if layer is None:
            tensors = {
                key: each for key, each in stored_form.to_tensors(stacks).items() if not stored_form.is_optional(key)
            }
            like = {key: each.new_empty((count, *each.shape[1:]), device="meta") for key, each in tensors.items()}
            layer = Fp4Experts(**_weight_arguments(like), **options)
            layer.to_empty(device=torch.device(device))
        experts = slice(start, start := start + stacks["up"].weight.shape[0])
        for store in layer._stores():
            store.write(experts, stacks)
    if layer is None:
        raise ValueError(f"a layer needs at least one expert, got {count}")
    layer._describe()
    return layer

"""The routed experts of one mixture-of-experts layer, as a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.layers import stored_form
from nibblemoe.layers.checks import check_options, check_projections, check_values
from nibblemoe.layers.store import Projection, WeightStore
from nibblemoe.ops import experts as ops

_PICKLE_VERSION = 1


class Fp4Experts(nn.Module):
    """y[t] = sum over k of weight[t, k] * down_e(act(gate_e x[t]) * up_e x[t]), where e = id[t, k].

    The layer lives on the device of its arguments and keeps one packed copy of them. It is for inference only.

    Args:
        gate: [E, I, H], or None for experts that compute down(act(up x)).
        up: [E, I, H].
        down: [E, H, I].
        activation: "silu", "gelu", "gelu_tanh", "relu2" or "swiglu_oai".
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, H].
        limit: Clamps the gate from above and up on both sides. For "swiglu_oai" the default is 7.
        alpha: The slope in the sigmoid of "swiglu_oai", 1.702 by default.
        weight_on_input: The routing weight multiplies an expert's input and not its output, as in Llama-4.
        precision: "w4a16", or "w4a8", which rounds both operands of large products to FP8.
        batch_invariant: A token's output has the same bits whatever else is in the batch.
        portable: Use the kernels that serve other GPUs on Hopper too.
    """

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
    ):
        super().__init__()
        if gate is None and gate_bias is not None:
            raise ValueError("gate_bias is given, and gate is None")
        first = {} if gate is None else {"gate": Projection(gate, gate_bias)}
        first["up"] = Projection(up, up_bias)
        projections = {**first, "down": Projection(down, down_bias)}
        check_projections(projections)
        flags = {"weight_on_input": weight_on_input, "batch_invariant": batch_invariant, "portable": portable}
        check_options(precision, flags)
        function = Activation.checked(activation, limit, alpha, gated=gate is not None)
        experts, inner, hidden = up.shape
        self._spec = LayerSpec(
            up.format, experts, hidden, inner, gate is not None, function, weight_on_input, precision,
            batch_invariant, portable,
        )  # fmt: skip
        ops.check_layer(self._spec, up.device)
        self._up = WeightStore(self._spec.up, {name: part.bias is not None for name, part in first.items()}, up.device)
        self._down = WeightStore(self._spec.down, {"down": down_bias is not None}, up.device)
        self._describe()
        if up.device.type != "meta":
            self._fill(projections, up.device)

    @property
    def num_experts(self) -> int:
        return self._spec.experts

    @property
    def hidden_size(self) -> int:
        return self._spec.hidden

    @property
    def inner_size(self) -> int:
        return self._spec.inner

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def activation(self) -> str:
        return self._spec.activation.name

    @property
    def limit(self) -> float | None:
        return self._spec.activation.limit

    @property
    def weight_on_input(self) -> bool:
        return self._spec.weight_on_input

    @property
    def precision(self) -> str:
        return self._spec.precision

    @property
    def batch_invariant(self) -> bool:
        return self._spec.batch_invariant

    @property
    def device(self) -> torch.device:
        return self._up.weights.device

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k] and [T, k] to [T, H] in x's dtype. An id outside [0, E) contributes nothing."""
        if self._spec_text is None:
            raise RuntimeError("this layer was built from meta tensors and has no weights yet: call load_state_dict")
        return ops.fp4_experts(x, topk_ids, topk_weights, self._up.packed, self._down.packed, self._spec_text)

    def warmup(
        self,
        max_tokens: int,
        top_k: int | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """Compile every kernel that calls of up to `max_tokens` tokens need, for one `top_k` or for all."""
        ops.warm_up(self._spec, self._up.packed, self._down.packed, max_tokens, top_k, dtype)

    def extra_repr(self) -> str:
        sizes = f"{self.format}, experts={self.num_experts}, hidden={self.hidden_size}, inner={self.inner_size}"
        return ", ".join([sizes, *(f"{name}={value!r}" for name, value in self._options().items() if value)])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that are not tensors."""
        spec = self._spec
        return {
            "activation": spec.activation.name,
            "limit": spec.activation.limit,
            "alpha": spec.activation.alpha,
            "weight_on_input": spec.weight_on_input,
            "precision": spec.precision,
            "batch_invariant": spec.batch_invariant,
            "portable": spec.portable,
        }

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that would build this layer again."""
        return _weight_arguments(self._tensors()) | self._options()

    def _fill(self, projections: Mapping[str, Projection], device: torch.device) -> None:
        check_values(projections)
        for store in self._up, self._down:
            if store.weights.device != device:
                store.allocate(device)
            store.fill(projections)
        self._describe()

    def _describe(self) -> None:
        """Bring what the op is told up to date with the stores."""
        self._spec = replace(self._spec, wide_up=self._up.layout.wide, wide_down=self._down.layout.wide)
        self._spec_text = self._spec.to_text() if self._up.filled and self._down.filled else None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Fp4Experts:
        ops.check_layer(self._spec, fn(self._up.weights.new_empty(1)).device)
        for store in self._up, self._down:
            store._apply(fn)
        self._describe()
        return self

    def _tensors(self) -> dict[str, torch.Tensor]:
        return stored_form.export(self._up) | stored_form.export(self._down)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The layer changes only if every given tensor fits."""
        wanted = stored_form.template(self._up) | stored_form.template(self._down)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing_keys += [prefix + key for key in wanted if key not in given]
        unexpected_keys += [prefix + key for key in given if key not in wanted]
        given = {key: value for key, value in given.items() if key in wanted}
        faults = [fault for key in given if (fault := stored_form.mismatch(prefix + key, given[key], wanted[key]))]
        error_msgs += faults
        if faults or not given:
            return
        adopt = self.device.type == "meta" or local_metadata.get("assign_to_params_buffers", False)
        device = next(iter(given.values())).device if adopt else self.device
        if len(given) < len(wanted):
            given = self._tensors() | given
        if empty := [prefix + key for key, tensor in given.items() if tensor.is_meta]:
            if device.type != "meta":
                error_msgs.append(f"the layer is filled all at once, and there are no values for {', '.join(empty)}")
            return
        try:
            ops.check_layer(self._spec, device)
            self._fill(stored_form.from_tensors(given), device)
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Fp4Experts:
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__dict__.update(deepcopy(super().__getstate__(), memo))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        ours = "_spec", "_spec_text", "_modules"
        module = {name: value for name, value in super().__getstate__().items() if name not in ours}
        return {"version": _PICKLE_VERSION, "arguments": self._arguments(), "module": module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise ValueError(f"this Fp4Experts was pickled in format {state['version']}: upgrade nibblemoe to open it")
        Fp4Experts.__init__(self, **state["arguments"])
        self.__dict__.update(state["module"])


def _weight_arguments(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    projections = stored_form.from_tensors(tensors)
    weights = {name: projection.weight for name, projection in projections.items()}
    return {"gate": None} | weights | {f"{name}_bias": projection.bias for name, projection in projections.items()}


def stream_experts(
    read: Callable[[int], Mapping[str, Projection]], count: int, device: torch.device | str | int, **options: Any
) -> Fp4Experts:
    """Build a layer from `read(e)`, expert e's matrices, holding only one expert unpacked at a time."""
    layer = None
    for expert in range(count):
        one = {key: tensor[None] for key, tensor in stored_form.to_tensors(read(expert)).items()}
        if layer is None:
            like = {key: tensor.to("meta").expand(count, *tensor.shape[1:]) for key, tensor in one.items()}
            layer = Fp4Experts(**_weight_arguments(like), **options)
            layer.to_empty(device=torch.device(device))
        if {key: tensor.shape[1:] for key, tensor in one.items()} != {
            key: all_.shape[1:] for key, all_ in like.items()
        }:
            raise ValueError(f"the tensors of expert {expert} differ in names or shapes from those of expert 0")
        projections = stored_form.from_tensors(one)
        check_values(projections, first_expert=expert)
        for store in layer._up, layer._down:
            store.write(slice(expert, expert + 1), projections)
    if layer is None:
        raise ValueError(f"a layer needs at least one expert, got {count}")
    layer._describe()
    return layer

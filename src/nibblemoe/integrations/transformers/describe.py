"""transformers' modules as a `Description`, for the families whose code we have read.

A layer at a time, `verify` then compares the two on a few tokens. That cannot see what only a long text or a large
value brings out, such as chunked attention or a clamp, which is why a family must be listed here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from nibblemoe.formats.activation import SPELLINGS, Activation
from nibblemoe.generation.description import Attention, Block, DeltaNet, Description, Linear, Mlp, Routed, Update
from nibblemoe.integrations.transformers.cpu_linear import CpuLinear
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.linears import Fp4ModelLinear, Fp8Linear
from nibblemoe.integrations.transformers.lora.guards import has_adapter, is_wrapper, wraps_experts, wraps_linear
from nibblemoe.kernels.block import DeltaHeads, Dense, Fp4Dense, Heads, Norm
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.shard import Local

_FIXED_ROPES = ("default", "linear", "yarn", "llama3")  # the others change with the text's length
_LARGEST_HEAD, _DELTA_SIZES = 256, (16, 32, 64, 128)


class NotFused(Exception):
    """Says why a model cannot take the fused step."""


@dataclass(frozen=True)
class _Family:
    """What its modules' attributes do not say."""

    scoring: str = "softmax"
    window: Callable[[Any], int | None] = lambda attention: None
    qk_norm: str = "head"
    norm_offset: float = 0.0
    unset: tuple[str, ...] = ()  # config keys that ask for what the kernels lack


def _own_window(attention: Any) -> int | None:
    return getattr(attention, "sliding_window", None)


def _models_window(attention: Any) -> int | None:
    return attention.config.sliding_window


FAMILIES = {
    "glm4_moe": _Family("sigmoid"),
    "gpt_oss": _Family(window=_own_window),
    "granitemoe": _Family(),
    "minimax_m2": _Family("sigmoid", qk_norm="all", unset=("sliding_window",)),
    "mixtral": _Family(window=_models_window),
    "olmoe": _Family(qk_norm="all", unset=("clip_qkv", "sliding_window")),
    "qwen2_moe": _Family(window=_own_window),
    "qwen3_moe": _Family(window=_models_window),
    "qwen3_5_moe": _Family(norm_offset=1.0),
}


def describe(model: PreTrainedModel) -> Description:
    try:
        return _describe(model)
    except (AttributeError, TypeError) as error:
        raise NotFused(f"its modules are not the family's usual ones ({error})") from error


def _describe(model: PreTrainedModel) -> Description:
    config = model.config.get_text_config()
    name = config.model_type.removesuffix("_text")
    if (family := FAMILIES.get(name)) is None:
        raise NotFused(f"there is no fused step for {name}")
    for key in family.unset:
        _require(getattr(config, key, None) is None, f"its config sets {key}")
    _require(getattr(config, "is_causal", True), "its config unsets is_causal")
    _require(model.device.type != "cpu" or not has_adapter(model), "it has an adapter")
    for path, module in model.named_modules():
        known = wraps_linear(module) or wraps_experts(module) or not is_wrapper(module)
        _require(known, f"its adapter is on {path}, where the fused step takes none")
    stack = getattr(model.model, "language_model", model.model)
    _check_classes(model, stack)
    rope, table = stack.rotary_emb, stack.embed_tokens
    _require(rope.rope_type in _FIXED_ROPES, f"its {rope.rope_type} RoPE changes with the text's length")
    _require(type(table) is nn.Embedding and table.max_norm is None, f"its embedding is a {type(table).__name__}")
    layers = stack.layers[: config.num_hidden_layers]
    reader = _Reader(family, table.weight.dtype, 2 * len(rope.inv_freq))
    multipliers = {float(getattr(layer, "residual_multiplier", 1)) for layer in layers}
    _require(len(multipliers) == 1, "its layers differ in their residual multiplier")
    granite = name == "granitemoe"
    return Description(
        _plain(table.weight), _plain(rope.inv_freq), float(rope.attention_scaling), tuple(map(reader.block, layers)),
        reader.norm(stack.norm), reader.linear(model.lm_head), float(stack.embedding_multiplier) if granite else 1.0,
        multipliers.pop(), float(config.logits_scaling) if granite else 1.0,
    )  # fmt: skip


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotFused(otherwise)


def _check_classes(model: PreTrainedModel, stack: nn.Module) -> None:
    """Each module must run the code of the family, of PyTorch or of ours, and not that of a wrapper or a patch."""
    own = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")).__module__
    homes = own, "torch.nn.modules.", "transformers.activations", "nibblemoe."
    parts = (module for module in (*model.lm_head.modules(), *stack.modules()) if not wraps_linear(module))
    for kind in {type(model), *map(type, parts)}:
        code = getattr(getattr(kind, "forward", None), "__module__", None) or ""
        _require(kind.__module__.startswith(homes) and code.startswith(homes), f"its {kind.__name__} runs other code")


def _plain(tensor: Any) -> torch.Tensor:
    usable = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    _require(usable, "one of its weights is a view or a tensor subclass")
    return tensor


def _first(module: nn.Module, *names: str) -> Any:
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


def _cast_and_multiply(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x.to(weight.dtype), weight, bias)


@dataclass(frozen=True)
class _Reader:
    family: _Family
    dtype: torch.dtype
    rotary: int

    def block(self, layer: Any) -> Block:
        mixer = self.delta_net(layer.linear_attn) if hasattr(layer, "linear_attn") else self.attention(layer.self_attn)
        mlp = _first(layer, "mlp", "block_sparse_moe")
        routed, shared = (
            (self.routed(mlp), _first(mlp, "shared_expert", "shared_experts"))
            if hasattr(mlp, "experts")
            else (None, mlp)
        )
        dense = None if shared is None else self.mlp(shared, _first(mlp, "shared_expert_gate"))
        return Block(self.norm(layer.input_layernorm), mixer, self.norm(layer.post_attention_layernorm), routed, dense)

    def norm(self, module: Any) -> Norm:
        _require("RMSNorm" in type(module).__name__, f"one of its norms is a {type(module).__name__}")
        return Norm(_plain(module.weight), float(_first(module, "variance_epsilon", "eps")), self.family.norm_offset)

    def linear(self, module: Any) -> Linear:
        if wraps_linear(module):
            return self.adapted(module)
        if type(module) is Fp4ModelLinear:
            spec, packed = module._spec, module._store.packed
            fits = spec.precision == "w4a16" or packed.weights.is_cpu
            return Linear(module.out_features, module, Fp4Dense(spec, packed) if fits else None)
        if type(module) is Fp8Linear:
            return Linear(module.out_features, module, module.for_gemv())
        _require(type(module) in (nn.Linear, CpuLinear), f"one of its linear layers is a {type(module).__name__}")
        _require(module.weight.dtype == self.dtype, f"its linear layers are not all {self.dtype}")
        return self.matrix(module)

    def adapted(self, module: Any) -> Linear:
        base, active = (
            self.linear(module.base_layer),
            [name for name in module.active_adapters if name in module.lora_A],
        )
        _require(not (module.merged and module.disable_adapters), "its adapter is merged and disabled")
        if module.merged or module.disable_adapters or not active:
            return base
        _require(len(active) == 1, "several of its adapters are active")
        a, b = self.matrix(module.lora_A[active[0]]), module.lora_B[active[0]]
        _require(active[0] not in module.lora_variant and b.bias is None, "its adapter is not plain LoRA")
        update = Update(a, _plain(b.weight), float(module.scaling[active[0]]))
        return replace(base, call=module, stored=a.stored and base.stored, update=update)

    def matrix(self, module: Any) -> Linear:
        weight, bias = _plain(module.weight), getattr(module, "bias", None)
        stored = Dense(weight, None, bias) if weight.shape[1] % 16 == 0 else None
        return Linear(len(weight), partial(_cast_and_multiply, weight, bias), stored)

    def attention(self, module: Any) -> Attention:
        size, inputs = module.head_dim, tuple(self.linear(getattr(module, f"{name}_proj")) for name in "qkv")
        _require(size <= _LARGEST_HEAD and size % 8 == 0, f"its heads have {size} columns")
        count = module.o_proj.in_features // size
        norms = [self.norm(getattr(module, name)) for name in ("q_norm", "k_norm") if hasattr(module, name)]
        _require(len({norm.eps for norm in norms}) < 2, "its q and k norms differ in eps")
        heads = Heads(
            count, inputs[1].rows // size, size, self.rotary, float(module.scaling), self.family.window(module) or 0,
            self.family.qk_norm if norms else "", norms[0].eps if norms else 0.0, self.family.norm_offset,
            gated=inputs[0].rows > count * size,
        )  # fmt: skip
        _require(heads.scale > 0, "its attention's scale is not positive")
        gains: list[Any] = [norm.gain for norm in norms] or [None, None]
        sinks = _plain(module.sinks) if hasattr(module, "sinks") else None
        return Attention(heads, inputs, self.linear(module.o_proj), (*gains, sinks))

    def delta_net(self, module: Any) -> DeltaNet:
        sizes, norm, conv = (module.head_k_dim, module.head_v_dim), self.norm(module.norm), module.conv1d
        fits = all(size in _DELTA_SIZES for size in sizes)
        _require(fits, f"its DeltaNet's heads are {sizes[0]} by {sizes[1]}")
        _require(SPELLINGS.get(module.activation) == "silu" and conv.bias is None, "its DeltaNet is not the usual one")
        heads = DeltaHeads(module.num_k_heads, module.num_v_heads, *sizes, conv.kernel_size[0], norm.eps)
        inputs = tuple(self.linear(getattr(module, f"in_proj_{name}")) for name in ("qkv", "z", "b", "a"))
        weights = _plain(conv.weight), _plain(module.A_log), _plain(module.dt_bias), norm.gain
        return DeltaNet(heads, inputs, self.linear(module.out_proj), weights)

    def mlp(self, module: Any, gate: Any) -> Mlp:
        name = SPELLINGS.get(module.config.hidden_act)
        _require(name in ("silu", "gelu", "gelu_tanh", "relu2"), f"its MLP's activation is {module.config.hidden_act}")
        inputs = tuple(self.linear(each) for each in (module.gate_proj, module.up_proj, gate) if each is not None)
        return Mlp(inputs, self.linear(module.down_proj), Activation(str(name), None, None).curve)

    def routed(self, module: Any) -> Routed:
        router, holder = _first(module, "gate", "router"), module.experts
        updates: list[Any] = []
        while wraps_experts(holder):
            updates, holder = [*updates, *holder.updates()], holder.base_layer
        _require(type(holder) is RoutedExperts, f"one layer's experts are a {type(holder).__name__}")
        _require(isinstance(holder.packed, Local), "its experts are shared among ranks")
        _require(not updates or isinstance(holder.packed, Fp4Experts), "its adapter is on experts that are not FP4")
        _require(not is_wrapper(router), "its adapter is on the router, where the fused step takes none")
        bias = _first(router, "e_score_correction_bias")
        bias = _first(module, "e_score_correction_bias") if bias is None else bias
        rule = {
            "scoring": self.family.scoring,
            "renormalize": bool(getattr(router, "norm_topk_prob", True)),
            "bias": None if bias is None else _plain(bias),
            "groups": getattr(router, "num_group", 1),
            "top_groups": getattr(router, "topk_group", 1),
            "scale": float(getattr(router, "routed_scaling_factor", 1)),
        }
        return Routed(self.matrix(router), router.top_k, rule, holder.packed, tuple(updates))

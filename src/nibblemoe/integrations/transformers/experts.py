"""What a transformers experts module computes, and the module that computes it from packed weights instead."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from nibblemoe.checkpoint.adapter.experts import Stacking
from nibblemoe.checkpoint.errors import CheckpointError, UnknownModelError
from nibblemoe.checkpoint.models.config import Probe
from nibblemoe.checkpoint.models.families import Family
from nibblemoe.formats.activation import ACTIVATIONS, Activation
from nibblemoe.integrations.transformers import _private
from nibblemoe.layers.adapted import Updates, run_adapted
from nibblemoe.layers.offloaded import OffloadedExperts
from nibblemoe.layers.protocol import Experts
from nibblemoe.layers.shard import refuse_partial
from nibblemoe.ops.checks import HALVES

STACKS = "gate_up_proj", "up_proj", "down_proj"  # the parameters that transformers' experts may have


class RoutedExperts(nn.Module):
    """Holds one layer's `Fp4Experts` as `packed`. Offloaded experts stay where they are when the model is moved."""

    packed: Experts
    stacking: Stacking | None = None  # of the module that it replaces; pickles of 0.1.0 have none
    _shown_dtype: torch.dtype | None = None  # of the placeholders, once PEFT is to see them
    gate_up_proj, up_proj, down_proj = (property(methodcaller("placeholder", name)) for name in STACKS)

    def __init__(self, original: Any):
        super().__init__()
        self.offloaded = False
        self.num_experts = len(original.get_parameter("down_proj"))
        family, (_, hidden, inner) = _traits(original), _sizes(original)
        self.stacking = Stacking(
            self.num_experts, hidden, inner, family.gated, family.transposed, getattr(original, "is_transposed", False),
            family.interleaved,
        )  # fmt: skip
        self._normalize = None
        if getattr(original, "has_post_expert_norm", False):
            self.post_expert_norm = original.post_expert_norm
            self._normalize = _private.post_expert_norm(type(original))

    def forward(
        self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, *, updates: Updates = ()
    ) -> torch.Tensor:
        if self._normalize is None:
            return self._run(x, top_k_index, top_k_weights, updates)
        # The norm comes before the weighted sum, so each of a token's slots runs as a token of its own.
        ids, weights = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
        slots = self._run(x.repeat_interleave(top_k_index.shape[1], 0), ids, torch.ones_like(weights), updates)
        return (self._normalize(self, slots, ids[:, 0]) * weights).unflatten(0, top_k_index.shape).sum(1).to(x.dtype)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, updates: Updates) -> torch.Tensor:
        refuse_partial(self.packed)
        run = partial(run_adapted, self.packed, updates) if updates else self.packed
        if not self.offloaded:
            return run(x, ids, weights)
        device = self.packed.device
        return run(x.to(device), ids.to(device), weights.to(device)).to(x.device)

    def show_parameters(self, dtype: torch.dtype) -> None:
        """From now on it lists placeholders among its parameters. The model's own list does not ask it."""
        assert self.stacking is not None
        self._shown_dtype, self.is_transposed = dtype, self.stacking.marked_transposed

    def placeholder(self, name: str) -> nn.Parameter:
        """One NaN, in the shape of a stacked parameter of the 16-bit model."""
        if not (self.stacking and self._shown_dtype and name in self.stacking.parameters):
            raise AttributeError(name)
        shape = self.stacking.shape(self.stacking.parameters[name])[:: -1 if self.stacking.transposed else 1]
        value = torch.full((), torch.nan, dtype=self._shown_dtype, device=self.packed.device)
        return nn.Parameter(value.expand(self.num_experts, *shape), requires_grad=False)

    def named_parameters(self, prefix: str = "", *more: Any, **keywords: Any) -> Iterator[tuple[str, nn.Parameter]]:
        if self.stacking and self._shown_dtype:
            yield from (
                (f"{prefix}.{name}".removeprefix("."), self.placeholder(name)) for name in self.stacking.parameters
            )
        yield from super().named_parameters(prefix, *more, **keywords)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> RoutedExperts:
        for name, child in self.named_children():
            if not (self.offloaded and name == "packed"):
                child._apply(fn)
            elif isinstance(child, OffloadedExperts) and child.cache is not None:
                moved = fn(torch.empty(0, dtype=torch.bfloat16, device=child.device))
                if moved.device != child.device or moved.dtype not in HALVES:  # which only the CPU's kernels can follow
                    child.cpu()
        return self


class Llama4Moe(Llama4TextMoe):
    """Sends each token to its own experts only. Llama-4's own block gives all of them a weighted copy."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The modules on transformers' experts interface, which gives them these attributes, and Llama-4's."""
    return {
        path: module
        for path, module in model.named_modules()
        if (hasattr(module, "has_gate") and hasattr(module, "is_transposed")) or isinstance(module, Llama4TextExperts)
    }


def require_experts(model: nn.Module, where: str) -> dict[str, nn.Module]:
    if modules := find_experts(model):
        return modules
    raise UnknownModelError(f"{where}: {type(model).__name__} has no routed experts on transformers' experts interface")


def layer_index(name: str) -> int | None:
    match = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", name)
    return int(match[1]) if match else None


def replace_experts(model: nn.Module, path: str) -> None:
    """Put a `RoutedExperts`, as yet without weights, at `path`."""
    original, parent = model.get_submodule(path), path.rpartition(".")[0]
    model.set_submodule(path, RoutedExperts(original))
    if isinstance(original, Llama4TextExperts):
        model.get_submodule(parent).__class__ = Llama4Moe


def probe(module: nn.Module, where: str) -> Probe:
    """The module's own account of its experts, which the tensors are then checked against."""
    family = _traits(module)
    activation = _identify_activation(module, family)
    if activation is None:
        raise CheckpointError(
            f"{where}: the activation of {type(module).__name__} is none of those that the experts can compute "
            f"({', '.join(ACTIVATIONS)}, each with or without a clamp)"
        )
    return Probe(type(module).__name__, replace(family, activation=activation), _sizes(module))


def _traits(module: nn.Module) -> Family:
    """All but the activation."""
    llama4 = isinstance(module, Llama4TextExperts)
    return Family(
        gated=getattr(module, "has_gate", True),
        biased=getattr(module, "has_bias", False),
        weight_on_input=llama4,
        transposed=getattr(module, "is_transposed", llama4),
        interleaved=not getattr(module, "is_concatenated", True),
        normed=getattr(module, "has_post_expert_norm", False),
    )


def _sizes(module: nn.Module) -> tuple[int, ...]:
    """E, H and I."""
    down = module.get_parameter("down_proj")
    return tuple((down.mT if _traits(module).transposed else down).shape)


def _identify_activation(module: Any, family: Family) -> Activation | None:
    """By its values, since families name the same function and its clamp in many ways."""
    sizes = torch.logspace(-2, 4, 49, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).unbind(1)
    if not family.gated:
        theirs = module.act_fn(up)
    elif apply_gate := _private.gate_function(module):
        theirs = apply_gate(torch.stack([gate, up], int(family.interleaved)).reshape(1, -1))[0]
    else:
        theirs = module.act_fn(gate) * up
    slack = 1e-6 * (1 + up.abs())  # float32's error in an activation near 0, once multiplied by `up`

    def misfit(function: Activation) -> float:
        ours = function.apply(gate if family.gated else None, up)
        return ((theirs - ours).abs() / (1e-5 * ours.abs() + slack)).nan_to_num(torch.inf).max().item()

    best = min(_candidates(module, family.gated), key=misfit)  # a clamp at 16 is almost the same on either side of SiLU
    return best if misfit(best) <= 1 else None


def _candidates(module: nn.Module, gated: bool) -> Iterator[Activation]:
    """Every form, with every number in the module that might be its limit or its alpha."""
    settings = (item for part in module.modules() for item in vars(part).items())
    values = (value for name, value in settings if re.search("limit|clamp|cap|alpha|beta", name))
    numbers = [None, *dict.fromkeys(float(value) for value in values if isinstance(value, Real) and value is not True)]
    for limit, alpha, name in itertools.product(numbers, numbers, ACTIVATIONS):
        with suppress(ValueError):
            yield Activation.checked(name, limit, alpha, gated=gated)

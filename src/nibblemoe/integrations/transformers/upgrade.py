"""State dicts of 0.1.0, in which a mixed checkpoint's 16-bit experts were the parameters of transformers' module."""

from functools import partial
from typing import Any

import torch
from torch import nn

from nibblemoe.checkpoint.layout import row_slices
from nibblemoe.checkpoint.models.families import Family
from nibblemoe.layers.shard import ExpertsShard


def take_released_state_dicts(experts: nn.Module, family: Family) -> None:
    experts.register_load_state_dict_pre_hook(partial(_rename, family.gated, family.transposed, family.interleaved))


def _rename(
    gated: bool, transposed: bool, interleaved: bool, module: Any, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Each rank held the whole of such a layer, and now takes its share."""
    whole, path, held, inner = module.packed, f"{prefix}packed.", slice(None), slice(None)
    for name, shard in whole.named_modules():
        if isinstance(shard, ExpertsShard):
            path += f"{name}.local.".removeprefix(".")
            held, inner = (slice(span.start, span.stop) for span in (shard.expert_range, shard.inner_range))
    parts = row_slices("gate_up" if gated else "up", whole.inner_size, interleaved).values()
    for old, new in ("gate_up_proj" if gated else "up_proj", "up"), ("down_proj", "down"):
        for suffix, field in ("", "weights"), ("_bias", "bias"):
            if (stack := state.pop(prefix + old + suffix, None)) is None:
                continue
            stack = (stack.mT if transposed and not suffix else stack)[held]
            if new == "up":
                stack = torch.cat([stack[:, part][:, inner] for part in parts], 1)
            if (key := f"{path}{new}_{field}") in module.state_dict(prefix=prefix):
                state[key] = stack[..., inner] if (new, field) == ("down", "weights") else stack

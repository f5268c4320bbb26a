"""The memory that a model takes once it is loaded in bfloat16, from its headers and its skeleton alone."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from nibblemoe.checkpoint.errors import one_line
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices
from nibblemoe.checkpoint.report import CacheSize, Memory
from nibblemoe.checkpoint.schemes import BIAS, Fp4Scheme
from nibblemoe.formats import Format
from nibblemoe.integrations.transformers._private import takes_standard_cache
from nibblemoe.integrations.transformers.experts import replace_experts
from nibblemoe.integrations.transformers.inventory import Inventory
from nibblemoe.kernels.layouts.records import RecordLayout
from nibblemoe.kernels.layouts.strips import StripLayout
from nibblemoe.kernels.spec import Geometry

_META = torch.device("meta")
_FLOAT32 = torch.float32.itemsize
_TOKENS = 128  # a multiple of the rate of any compressed cache
_Kind = type[RecordLayout] | type[StripLayout]


def measure(model: PreTrainedModel, inventory: Inventory, quantize: Format | None) -> Memory:
    """With `quantize`, the routed experts are rounded to that format. The skeleton is of no use afterwards."""
    for path in inventory.experts:
        replace_experts(model, path)
        model.get_submodule(path).packed = _NoExperts()
    for twin, path in inventory.twins.items():
        model.set_submodule(twin, model.get_submodule(path))
    tensors = itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
    plain = {id(each): each.nbytes for name, each in tensors if name.rpartition(".")[0] not in inventory.linears}

    def dense(kind: _Kind) -> int:
        linears = inventory.linears.items()
        return sum(plain.values()) + sum(
            _linear(each, f"{path}.bias" in inventory.tensors, kind) for path, each in linears
        )

    def experts(kind: _Kind) -> int:
        return sum(_experts(layout, quantize, kind) for layout in inventory.experts.values())

    memory = Memory(
        on_gpu=dense(RecordLayout) + experts(RecordLayout),
        on_cpu=dense(StripLayout) + experts(StripLayout),
        offloaded_on_gpu=dense(RecordLayout),
        offloaded_on_host=experts(StripLayout),
    )
    if not isinstance(model, GenerationMixin):
        return replace(memory, cache_unknown=f"{type(model).__name__} does not write text a token at a time")
    try:
        return replace(memory, cache=_cache_size(model.to(_META)))
    except Exception as error:  # of model code that asks for a value, which a meta tensor lacks
        return replace(memory, cache_unknown=f"{type(model).__name__} does not run without weights: {one_line(error)}")


class _NoExperts(nn.Module):
    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return x


def _packed(geometry: Geometry, biased: bool, kind: _Kind) -> int:
    packed = kind(geometry, _META).allocate(biased)
    return sum(each.nbytes for each in packed._replace(input_scales=packed.factors) if each is not None)


def _linear(matrix: StoredMatrix, biased: bool, kind: _Kind) -> int:
    if isinstance(matrix.scheme, Fp4Scheme):
        return _packed(Geometry(matrix.scheme.format, 1, *matrix.shape, False, False), biased, kind)
    return sum(entry.nbytes for entry in matrix.fields.values())


def _experts(layout: Layout, quantize: Format | None, kind: _Kind) -> int:
    matrices = expert_matrices(layout, 0)
    if not quantize and not isinstance(layout.scheme, Fp4Scheme):
        return layout.experts * sum(map(_unpacked, matrices.values()))
    format = layout.fp4_format(quantize)
    up = Geometry(format, layout.experts, layout.inner, layout.hidden, "gate" in matrices, True)
    down = Geometry(format, layout.experts, layout.hidden, layout.inner, False, False)
    return _packed(up, BIAS in matrices["up"].fields, kind) + _packed(down, BIAS in matrices["down"].fields, kind)


def _unpacked(matrix: StoredMatrix) -> int:
    """An expert's matrix in 16 bits, or in FP8 with its scales repeated for each row."""
    (rows, columns), stack = matrix.shape, matrix.expert is not None
    size = rows * _FLOAT32 * (BIAS in matrix.fields)
    if (scales := matrix.fields.get(getattr(matrix.scheme, "scales", ""))) is None:
        return size + rows * columns * torch.bfloat16.itemsize
    shape = scales.shape[stack:][:: -1 if matrix.transposed else 1]
    across = torch.Size(shape[1:]).numel()
    return size + rows * (columns + across * _FLOAT32)


def _cache_size(model: PreTrainedModel) -> CacheSize:
    """From what the model's own code keeps of two prompts."""
    short, long = (_filled_cache(model, tokens) for tokens in (_TOKENS, 2 * _TOKENS))

    def growth(part: Callable[[Any], Any]) -> int:
        return (_bytes(part(long)) - _bytes(part(short))) * 1000 // _TOKENS

    return CacheSize(
        per_1000_tokens=growth(lambda cache: cache),
        fixed=max(0, 2 * _bytes(short) - _bytes(long)),
        windowed_per_1000_tokens=growth(lambda cache: [(layer.keys, layer.values) for layer in _windows(cache)]),
        window=max((layer.sliding_window for layer in _windows(_empty_cache(model))), default=None),
    )


def _empty_cache(model: PreTrainedModel) -> DynamicCache | None:
    return DynamicCache(config=model.config) if takes_standard_cache(model) else None


def _windows(cache: Any) -> list[Any]:
    return [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "sliding_window")]


@torch.no_grad()
def _filled_cache(model: PreTrainedModel, tokens: int) -> Any:
    """Its sliding windows drop no token."""
    cache = _empty_cache(model)
    for layer in _windows(cache):
        layer.sliding_window = tokens + 1
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ids = torch.zeros(1, tokens, dtype=torch.long, device=_META)
    return model(input_ids=ids, use_cache=True, **{name: cache})[name]


def _bytes(value: Any) -> int:
    """Without the counters."""
    return sum({id(each): each.nbytes for each in _tensors(value) if each.ndim > 1}.values())


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif hasattr(value, "is_compileable"):  # a cache, or one of its layers
        yield from _tensors(vars(value))

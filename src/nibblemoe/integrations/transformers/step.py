"""Cheaper ways to the same results for a step of one token. They go into a replica, and the model stays as it is."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, StaticLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from nibblemoe.integrations.transformers._private import attention_name, with_attention
from nibblemoe.integrations.transformers.leaves import faster

_LONGEST_FUSED_SORT = 512  # the compiler's limit


def replicate(module: Any, probed: dict[Any, Any] | None = None) -> Any:
    """A tree of modules with the same weights, whose configs name our attention or mask where they can.

    With `probed`, which starts empty, its norms and linear layers take our kernels where those fit.
    """
    if module is None or not module._modules:
        return module if module is None or probed is None else faster(module, probed)
    replica = object.__new__(type(module))
    children = {name: replicate(child, probed) for name, child in module._modules.items()}
    vars(replica).update(vars(module), _modules=children)
    config = getattr(module, "config", None)
    if isinstance(config, PreTrainedConfig) and _can_rename(type(module), usual := attention_name(config)):
        replica.config = with_attention(config, f"nibblemoe_{usual}")
    return replica


def _can_rename(kind: type, usual: str) -> bool:
    """Of sdpa we replace the attention. Of eager only the model's mask, so each family's sinks and soft caps stay."""
    methods = [inspect.unwrap(value).__code__ for value in vars(kind).values() if inspect.isfunction(value)]
    if any(repr(usual) in str(code.co_consts) for code in methods):
        return False  # it branches on the name: under another, sparse attention would leave its mask out
    attends = any("get_interface" in code.co_names for code in methods)
    return attends if usual == "sdpa" else usual == "eager" and issubclass(kind, PreTrainedModel)


def _mask(*, dtype: torch.dtype = torch.float32, **keywords: Any) -> torch.Tensor | None:
    """The additive mask. That of transformers 5.17 sends its zero from the host, which no graph can do."""
    seen = sdpa_mask(**keywords | {"allow_is_causal_skip": False})
    return None if seen is None else torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, torch.finfo(dtype).min)


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """The heads that share a key head count as its queries, where transformers would copy the cache for each.

    The products are written out, because PyTorch's kernels for a mask give each head's whole cache to one block.
    """
    batch, heads, tokens, size = query.shape
    plain = keywords.get("position_bias") is None and keywords.get("softcap") is None
    if not plain or tokens != 1 or attention_mask is None or attention_mask.shape[1] != 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)
    scale = size**-0.5 if keywords.get("scaling") is None else keywords["scaling"]
    scores = _scores(query.reshape(batch, key.shape[1], -1, size).float(), key) * scale
    scores = scores.where(attention_mask, -torch.inf) if attention_mask.dtype == torch.bool else scores + attention_mask
    return (scores.softmax(-1).to(value.dtype) @ value).reshape(batch, 1, heads, -1), None


def _scores(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """In float32. Written as a sum, the product compiles to one kernel that makes no float32 copy of the keys."""
    return (query[:, :, :, None] * key[:, :, None]).sum(-1) if torch.compiler.is_compiling() else query @ key.float().mT


AttentionInterface.register("nibblemoe_sdpa", _attention)
AttentionMaskInterface.register("nibblemoe_sdpa", sdpa_mask)
AttentionMaskInterface.register("nibblemoe_eager", _mask)


class _OwnCache:
    """The cache as one layer sees it. The layer's number goes unused, so one compilation serves all like layers."""

    def __init__(self, cache: Cache, index: int):
        self._cache, self._layer = cache, cache.layers[index]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._layer.update(keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._layer.get_seq_length()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def compile_layers(replica: PreTrainedModel, cache: Cache) -> None:
    """Compile the layers with plain attention, one by one: the whole model would take minutes."""

    def forward(compiled: Callable[..., Any], layer: nn.Module, own: _OwnCache, *args: Any, **kwargs: Any) -> Any:
        args = tuple(own if value is cache else value for value in args)
        return compiled(layer, *args, **{name: own if value is cache else value for name, value in kwargs.items()})

    # For Llama-4, the decoder that transformers 5.17 finds is the whole model.
    stack = next(module.layers for module in replica.get_decoder().modules() if hasattr(module, "layers"))
    layers = [
        (index, layer)
        for index, (layer, kept) in enumerate(zip(stack, cache.layers, strict=False))
        if type(kept) is StaticLayer and "forward" not in vars(layer)
        if {getattr(module, "layer_idx", None) for module in layer.modules()} <= {None, index}
    ]
    compiled = {type(layer): torch.compile(type(layer).forward, backend=_compile, dynamic=False) for _, layer in layers}
    for index, layer in layers:
        # A copy, since a layer that referred to itself would hold the cache until a garbage collection.
        layer.forward = partial(forward, compiled[type(layer)], copy.copy(layer), _OwnCache(cache, index))


def _compile(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor, with a router's top-k as a sort: that fuses with its neighbours, where top-k is two slow kernels."""
    for node in graph.graph.nodes:
        if (node.op, node.target) in (("call_function", torch.topk), ("call_method", "topk")):
            node.op, node.target = "call_function", _top_k
    graph.recompile()
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def _top_k(input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if input.shape[dim] > _LONGEST_FUSED_SORT:
        return input.topk(k, dim, largest, sorted)
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()))

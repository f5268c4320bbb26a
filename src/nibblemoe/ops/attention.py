"""Attention over a paged cache: one op for decode, prefill and batches that mix them."""

import math
from typing import Any

import torch

from nibblemoe.kernels.cpu import attention as cpu
from nibblemoe.kernels.paged import HEAD_SIZES, UNBOUNDED, Paged
from nibblemoe.ops.checks import INDICES, check_activations, check_devices, check_dtype, check_shape, check_tensors
from nibblemoe.ops.library import define, gpu_kernels
from nibblemoe.ops.outputs import check_writable, store


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    query_offsets: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = True,
    window_left: int | None = None,
    window_right: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend from each sequence's last tokens to its keys and values, which the caches already hold.

    Args:
        query: [T, heads, D], sequence after sequence.
        key_cache: [blocks, key heads, block size, D]. Consecutive query heads share a key head.
        value_cache: The same.
        block_tables: [B, width]; key j of sequence b is in block `block_tables[b, j // block size]`. The keys of a
            block outside the cache are not seen.
        seq_lens: [B], the keys of each sequence. It is clamped to what a table holds.
        query_offsets: [B + 1], where each sequence's queries start. Without it, each has one.
        scale: Multiplies the scores; 1 / sqrt(D) by default.
        causal: No query sees a later key.
        window_left: A query sees at most this many earlier keys.
        window_right: A query sees at most this many later keys.
        out: Is filled and returned, if given.

    Returns:
        A tensor like `query`, with zeros for a token that sees no key or belongs to no sequence.
    """
    check_tensors(query=query, key_cache=key_cache, value_cache=value_cache, block_tables=block_tables)
    check_tensors(seq_lens=seq_lens)
    if query_offsets is not None:
        check_tensors(query_offsets=query_offsets)
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")
    left, right = _side("window_left", window_left), _side("window_right", window_right)
    paged = key_cache, value_cache, block_tables, seq_lens, query_offsets
    arguments = query, *paged, scale, left, 0 if causal else right
    if out is None:
        return _op(*arguments)
    check_tensors(out=out)
    if torch.compiler.is_compiling():
        return store("out", out, _op(*arguments))
    _op_into(out, *arguments)
    return out


def _side(name: str, keys: int | None) -> int:
    if keys is not None and (not isinstance(keys, int) or keys < 0):
        raise ValueError(f"{name} must be a whole number of at least 0, or None for no limit, got {keys!r}")
    return UNBOUNDED if keys is None else min(keys, UNBOUNDED)


def _checked(out: torch.Tensor | None, query: torch.Tensor, *arguments: Any) -> Paged:
    keys, values, tables, lengths, offsets, scale, left, right = arguments
    check_devices(
        query=query, key_cache=keys, value_cache=values, block_tables=tables, seq_lens=lengths, query_offsets=offsets,
        out=out,
    )  # fmt: skip
    check_activations("query", query.dtype, query.is_cuda)
    check_shape("query", query, "T", "heads", "D")
    tokens, heads, size = query.shape
    if query.is_cuda and size not in HEAD_SIZES:
        raise ValueError(f"query must have heads of size 64, 128 or 256 on a GPU, got {tuple(query.shape)}")
    check_shape("key_cache", keys, "blocks", "key heads", "block size", size)
    if min(keys.shape[1:]) < 1 or heads % keys.shape[1]:
        raise ValueError(
            f"key_cache must be [blocks, key heads, block size, D] with sizes of at least 1 and key heads that divide "
            f"the query's {heads}, got {tuple(keys.shape)}"
        )
    check_shape("value_cache", values, *keys.shape)
    check_shape("block_tables", tables, tokens if offsets is None else "B", "width")
    check_shape("seq_lens", lengths, tables.shape[0])
    for name, value in ("key_cache", keys), ("value_cache", values):
        check_dtype(name, value, [query.dtype])
    for name, value in ("block_tables", tables), ("seq_lens", lengths):
        check_dtype(name, value, INDICES)
    if offsets is not None:
        check_shape("query_offsets", offsets, tables.shape[0] + 1, dtypes=INDICES)
    if out is not None:
        check_shape("out", out, *query.shape, dtypes=[query.dtype])
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    return Paged(keys, values, tables, lengths, offsets, size**-0.5 if scale is None else scale, left, right)


def _check_memory(keys: torch.Tensor, values: torch.Tensor) -> None:
    """The GPU reads the caches where they lie, since a copy would cost more than the attention."""
    for name, cache in ("key_cache", keys), ("value_cache", values):
        *outer, inner = cache.stride()
        if inner != 1 or math.gcd(*outer) % 8 or cache.data_ptr() % 16:
            raise ValueError(
                f"{name} must have contiguous heads that start at multiples of 16 bytes, got strides {cache.stride()} "
                f"from offset {cache.storage_offset()}"
            )
    if values.stride() != keys.stride():
        raise ValueError(f"value_cache must have the strides of key_cache, {keys.stride()}, got {values.stride()}")


def _run_into(out: torch.Tensor, query: torch.Tensor, *arguments: Any) -> None:
    paged = _checked(out, query, *arguments)
    check_writable(out=out)
    if query.is_cuda:
        _check_memory(paged.keys, paged.values)
    if query.numel():
        (gpu_kernels("attention") if query.is_cuda else cpu).attend(query, paged, out)


def _run(query: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _run_into(out := query.new_empty(query.shape), query, *arguments)
    return out


def _fake_into(out: torch.Tensor, query: torch.Tensor, *arguments: Any) -> None:
    _checked(out, query, *arguments)


def _fake(query: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _checked(None, query, *arguments)
    return query.new_empty(query.shape)


_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor? query_offsets, "
    "float? scale, int left, int right"
)
_op = define(f"paged_attention({_ARGUMENTS}) -> Tensor", _run, _fake)
_op_into = define(f"paged_attention_into(Tensor(a!) out, {_ARGUMENTS}) -> ()", _run_into, _fake_into)

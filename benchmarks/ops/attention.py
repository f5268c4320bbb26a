"""Paged attention, in shuffled blocks, against `scaled_dot_product_attention` on the same keys in contiguous memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.ops.harness import Row
from nibblemoe.ops.attention import paged_attention
from nibblemoe.reference import attention as reference


class Case(NamedTuple):
    sequences: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    block_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True

    def __str__(self) -> str:
        notes = [f"{self.sequences} x {self.keys}", f"{self.heads}/{self.kv_heads} x {self.size}"]
        notes += [f"blocks of {self.block_size}"] * (self.block_size != 16) + ["fp16"] * (self.dtype == torch.float16)
        return ", ".join(notes + ["not causal"] * (not self.causal))


DECODE = [
    *(Case(*batch) for batch in [(1, 1024), (1, 8192), (1, 65536), (8, 2048), (32, 4096), (64, 1024), (256, 512)]),
    Case(16, 4096, 32, 32, dtype=torch.float16),
    Case(16, 4096, 32, 4, block_size=128),
    Case(1, 4096, 64, 8, 64),
    Case(32, 4096, 64, 8, 64),
    Case(1, 4096, 16, 2, 256),
    Case(32, 4096, 16, 2, 256),
]
PREFILL = [
    *(Case(*batch) for batch in [(1, 256), (1, 1024), (1, 4096), (1, 8192), (64, 128), (16, 512), (4, 2048)]),
    Case(1, 4096, causal=False),
    Case(2, 2048, 32, 32, dtype=torch.float16),
    Case(1, 4096, 32, 4, block_size=128),
    Case(8, 512, 64, 8, 64),
    Case(1, 4096, 64, 8, 64),
    Case(8, 512, 16, 2, 256),
    Case(1, 4096, 16, 2, 256),
]


def inputs(case: Case, prefill: bool) -> tuple[torch.Tensor | None, ...]:
    """The baseline's query, keys and values, then our arguments."""
    count, width = case.keys if prefill else 1, case.keys // case.block_size
    with torch.device("cuda"):
        query = torch.randn(case.sequences, case.heads, count, case.size, dtype=case.dtype)
        dense = torch.randn(2, case.sequences, case.kv_heads, case.keys, case.size, dtype=case.dtype)
        order = torch.randperm(case.sequences * width)
        caches = dense.unflatten(3, (width, case.block_size)).transpose(2, 3).flatten(1, 2)[:, order].contiguous()
        tables = order.argsort().view(case.sequences, width).int()
        lengths = torch.full((case.sequences,), case.keys, dtype=torch.int32)
        offsets = torch.arange(case.sequences + 1, dtype=torch.int32) * count if prefill else None
    return query, *dense, query.transpose(1, 2).flatten(0, 1).contiguous(), *caches, tables, lengths, offsets


def row(case: Case, prefill: bool) -> Row:
    return Row(
        f"{'prefill' if prefill else 'decode'} {case}",
        lambda: inputs(case, prefill),
        lambda *given: paged_attention(*given[3:], causal=case.causal),
        lambda *given: functional.scaled_dot_product_attention(
            *given[:3], is_causal=prefill and case.causal, enable_gqa=case.heads != case.kv_heads
        ),
        lambda *given: reference.paged_attention(*given[3:], causal=case.causal),
        "scaled_dot_product_attention",
        target=1 / 1.5 if prefill else 1 / 1.3,
    )


def rows() -> Iterator[Row]:
    yield from (row(case, False) for case in DECODE)
    yield from (row(case, True) for case in PREFILL)

"""Each function adds the jobs of one part of a block to a queue, and returns the float32 tensors that they fill."""

from collections.abc import Sequence
from typing import Any

import torch

from nibblemoe.kernels.block import DeltaHeads, Dense, Heads, Input
from nibblemoe.kernels.cpu.choice import block_kernel, instruction_set
from nibblemoe.kernels.cpu.decode import jobs
from nibblemoe.kernels.cpu.jobs import LONGEST_RUN, THREAD_FLOATS
from nibblemoe.kernels.cpu.queue import Queue
from nibblemoe.kernels.cpu.stages import curve_record

KINDS = {torch.bfloat16: jobs.BFLOAT16, torch.float32: jobs.FLOAT32}
_NORMS = {"": jobs.NO_NORM, "head": jobs.EACH_HEAD, "all": jobs.ALL_HEADS}
_TASK_BYTES = 1 << 18  # of weights
_PASS = 8  # the multiplications of a GEMM that take as long as one value does in a loop over rows
_MOST_UNPAIRED, _LEAST_ROWS = 32, 16  # tokens, which fill half a panel; rows of a task, which fill a register of AMX
_FLOAT = torch.float32


def _values(tensor: torch.Tensor | None) -> jobs.Values:
    assert tensor is None or (tensor.is_cpu and tensor.is_contiguous())
    return jobs.Values(tensor, jobs.FLOAT32 if tensor is None else KINDS[tensor.dtype])


def _norm(gain: torch.Tensor | None = None, eps: float = 0.0, offset: float = 0.0) -> jobs.Norm:
    return jobs.Norm(_values(gain), eps, offset)


def embed(
    queue: Queue, table: torch.Tensor, frequencies: torch.Tensor, multiplier: float, amplitude: float,
    tokens: torch.Tensor, positions: torch.Tensor | None, progress: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Each token's row, and its cosines and then sines. Without `positions` it is a step, and advances `progress`."""
    (vocabulary, size), rows, pairs = table.shape, tokens.numel(), len(frequencies)
    x, cos_sin = queue.empty(_FLOAT, rows, size), queue.empty(_FLOAT, rows, 2 * pairs)
    job = jobs.Embedding(
        0, _values(table), vocabulary, size, multiplier, _values(frequencies), pairs, amplitude, tokens, rows,
        positions, progress, x, cos_sin,
    )  # fmt: skip
    queue.add(block_kernel("rows.embed"), job, _PASS * x.numel())
    return x, cos_sin


def finish(queue: Queue, given: Input, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The input's sum, and its finished rows. An activation overwrites `given.x`."""
    (rows, size), x = given.x.shape, given.x
    tasks = min(queue.tasks(work := _PASS * x.numel()), rows)
    if given.activation is not None:
        curve = curve_record(given.activation)
        queue.add(
            block_kernel("rows.gate"), jobs.Gating(0, tasks, rows, size, curve, x, given.delta, KINDS[dtype]), work
        )
    if given.activation is not None or not given.unfinished:
        return x, x
    residual = x if given.delta is None else queue.empty(_FLOAT, rows, size)
    finished = queue.empty(_FLOAT, rows, size) if given.norm else None
    norm = _norm(*given.norm or ())
    job = jobs.Finishing(0, tasks, rows, size, *given[:5], norm, KINDS[dtype], residual, finished)
    queue.add(block_kernel("rows.finish"), job, work)
    return residual, residual if finished is None else finished


def multiply(
    queue: Queue, x: torch.Tensor, layer: Dense, *, beside: bool = False, may_round: bool = False
) -> torch.Tensor:
    """It `may_round` x to bfloat16, and add in an order that depends on the number of tokens, to be faster."""
    (rows, columns), weights, work = layer.weights.shape, layer.weights, len(x) * layer.weights.numel()
    assert x.shape[1] == columns
    pairs = may_round and weights.dtype == torch.bfloat16 and instruction_set().bfloat16
    if pairs and len(x) > _MOST_UNPAIRED and rows >= _LEAST_ROWS and columns % 32 == 0:
        return _multiply_pairs(queue, x, layer)
    task_rows = min(-(-rows // queue.tasks(work)), max(_TASK_BYTES // weights[0].nbytes, 1))
    out, kind = queue.empty(_FLOAT, len(x), rows), jobs.FP8 if layer.scales is not None else KINDS[weights.dtype]
    job = jobs.Product(
        0, -(-task_rows // 4) * 4, block_kernel("tiles.dots").address, kind, weights, rows, columns, layer.scales,
        *layer.block, _values(layer.bias), x, len(x), out,
    )  # fmt: skip
    queue.add(block_kernel("dense.multiply"), job, work, beside=beside)
    return out


def _multiply_pairs(queue: Queue, x: torch.Tensor, layer: Dense) -> torch.Tensor:
    (tokens, columns), rows, width = x.shape, len(layer.weights), instruction_set().panel_rows
    tiles, out = queue.empty(_FLOAT, tokens + -tokens % width, columns // 2), queue.empty(_FLOAT, tokens, rows)
    tiling = jobs.Tiling(0, queue.scratch, x, tokens, columns // 2, width, tiles)
    queue.add(block_kernel("paired.tile"), tiling, _PASS * x.numel())
    tasks = min(-(-rows // (LONGEST_RUN * queue.threads)) * queue.threads, rows // _LEAST_ROWS)
    job = jobs.PairedProduct(
        0, tasks, queue.scratch, layer.weights, rows, torch.arange(rows, device="cpu"), columns // 2,
        _values(layer.bias), tiles, tokens, out,
    )  # fmt: skip
    queue.add(block_kernel("paired.multiply"), job, tokens * layer.weights.numel())
    return out


def route(
    queue: Queue, logits: torch.Tensor, top_k: int, ids: torch.Tensor | None, *, scoring: str, renormalize: bool,
    bias: torch.Tensor | None, groups: int, top_groups: int, scale: float,
) -> list[torch.Tensor]:  # fmt: skip
    """The ids, which may be given, and their weights."""
    (rows, experts), work = logits.shape, _PASS * top_k * logits.numel()
    assert 3 * experts <= THREAD_FLOATS
    chosen = queue.empty(torch.int64, rows, top_k) if ids is None else ids.long().contiguous()
    weights, sigmoid = queue.empty(_FLOAT, rows, top_k), ("softmax", "sigmoid").index(scoring)
    job = jobs.Choice(
        0, min(queue.tasks(work), rows), queue.scratch, logits, rows, experts, top_k, sigmoid, renormalize,
        _values(bias), groups, top_groups, scale, ids is not None, chosen, weights,
    )  # fmt: skip
    queue.add(block_kernel("routing.choose"), job, work)
    return [chosen, weights]


def attend(
    queue: Queue, heads: Heads, qkv: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None],
    cos_sin: torch.Tensor, place: jobs.Place,
) -> torch.Tensor:  # fmt: skip
    """`weights` are the gains of q and of k, and the sinks."""
    rows, sizes = len(qkv[0]), (heads.heads, heads.kv_heads, heads.size)
    queries, out = (queue.empty(_FLOAT, rows, heads.heads * heads.size) for _ in range(2))
    q_norm, k_norm = (_norm(gain, heads.eps, heads.offset) for gain in weights[:2])
    work = 4 * _PASS * out.numel()
    turning = jobs.Turning(
        0, min(queue.tasks(work), rows), queue.scratch, place, *sizes, heads.q_stride, heads.rotary, heads.scale,
        _NORMS[heads.norm], q_norm, k_norm, qkv[0], qkv[1], qkv[2], cos_sin, queries,
    )  # fmt: skip
    queue.add(block_kernel("attention.turn"), turning, work)
    task_queries = min(-(-rows * heads.heads // queue.threads), jobs.MOST_QUERIES)
    attending = jobs.Attending(
        0, task_queries, queue.scratch, block_kernel("tiles.dots").address, block_kernel("tiles.blend").address, place,
        *sizes, heads.window, _values(weights[2]), qkv[0] if heads.gated else None, queries, out,
    )  # fmt: skip
    queue.add(block_kernel("attention.attend"), attending, 2 * out.numel() * (place.past + place.tokens))
    return out


def recur(
    queue: Queue, heads: DeltaHeads, projected: Sequence[torch.Tensor], weights: Sequence[Any], place: jobs.Place
) -> torch.Tensor:
    """`projected` are qkv, z, b and a; `weights` are the taps, A_log, dt_bias and the norm's gain."""
    (qkv, z, b, a), (taps, a_log, dt_bias, gain) = projected, weights
    mixed, out = queue.empty(_FLOAT, *qkv.shape), queue.empty(_FLOAT, *z.shape)
    convolution = jobs.Convolution(
        0, -(-heads.channels // 512), place, heads.channels, heads.taps, _values(taps), qkv, mixed
    )
    queue.add(block_kernel("deltanet.convolve"), convolution, _PASS * heads.taps * qkv.numel())
    rule = jobs.DeltaRule(
        0, queue.scratch, place, heads.key_heads, heads.value_heads, heads.key_size, heads.value_size, mixed, z, b, a,
        _values(a_log), _values(dt_bias), _norm(gain, heads.eps), out,
    )  # fmt: skip
    queue.add(block_kernel("deltanet.recur"), rule, _PASS * heads.key_size * z.numel())
    return out

"""Attention for the new tokens of each sequence: one job turns q and k and writes the cache, and one attends.

Keys go by in blocks that start at multiples of `_KEYS` slots, so a query's bits do not depend on its task.
"""

import numpy as np

from nibblemoe.kernels.block import ADDRESS, BASE, ROOM, START
from nibblemoe.kernels.cpu.decode.jobs import (
    ALL_HEADS,
    BFLOAT16,
    MOST_QUERIES,
    NO_NORM,
    Attending,
    Norm,
    Place,
    Turning,
    Values,
)
from nibblemoe.kernels.cpu.decode.values import exp, first_slot, normalize, read, round_to, sigmoid, squares, write
from nibblemoe.kernels.cpu.jit import as_bytes, as_shorts, as_words, at, call, inner, present, reordering, take_task
from nibblemoe.kernels.cpu.jobs import THREAD_FLOATS, Floats

_KEYS = 128
_LOWEST = np.float32(-3e38)


@inner
def _cached(place: Place, kv_heads: int, size: int, side: int, sequence: int, kv_head: int) -> Values:
    """One head's keys or values, as if they began at slot 0."""
    row = ((side * place.batch + sequence) * kv_heads + kv_head) * place.cache[ROOM] - place.cache[BASE]
    return Values(as_shorts(place.cache[ADDRESS] + row * size * (2 if place.kind == BFLOAT16 else 4)), place.kind)


def turn(thread: int, end: int, address: list[Turning]) -> None:
    job = address[0]
    place, size, group, key = job.place, job.size, job.heads // job.kv_heads, at(job.scratch, thread * THREAD_FLOATS)
    rows = place.batch * place.tokens
    while True:
        task = take_task(address)
        if task >= job.tasks:
            return
        for row in range(task * rows // job.tasks, (task + 1) * rows // job.tasks):
            sequence, token, cos_sin = row // place.tokens, row % place.tokens, at(job.cos_sin, row * job.rotary)
            q, k = at(job.q, row * job.heads * job.q_stride), at(job.k, row * job.kv_heads * size)
            q_squares = k_squares = 0.0
            if job.norm == ALL_HEADS:
                for head in range(job.heads):
                    q_squares += squares(at(q, head * job.q_stride), size) / job.heads
                k_squares = squares(k, job.kv_heads * size) / job.kv_heads
            for head in range(job.heads):
                own = ((sequence * job.kv_heads + head // group) * place.tokens + token) * group + head % group
                query = at(job.queries, own * size)
                _norm_and_turn(job, at(q, head * job.q_stride), head, job.q_norm, q_squares, cos_sin, query)
                for i in range(size):
                    query[i] *= np.float32(job.scale)
            start = (first_slot(place) + token) * size
            for head in range(job.kv_heads):
                _norm_and_turn(job, at(k, head * size), head, job.k_norm, k_squares, cos_sin, key)
                for side in range(2):
                    target = _cached(place, job.kv_heads, size, side, sequence, head)
                    source = at(job.v, (row * job.kv_heads + head) * size) if side else key
                    for i in range(size):
                        write(target, start + i, source[i])


@inner
def _norm_and_turn(
    job: Turning, given: Floats, head: int, norm: Norm, mean_squares: float, cos_sin: Floats, out: Floats
) -> None:
    """`mean_squares` is of all heads' sums of squares."""
    if job.norm == NO_NORM:
        for i in range(job.size):
            out[i] = given[i]
    else:
        whole = job.norm == ALL_HEADS
        total = mean_squares if whole else squares(given, job.size)
        normalize(given, job.size, total / job.size, norm, whole * head * job.size, out)
    half = job.rotary // 2
    for i in range(half):
        low, high, cos, sin = out[i], out[half + i], cos_sin[i], cos_sin[half + i]
        out[i], out[half + i] = low * cos - high * sin, high * cos + low * sin


def attend(thread: int, end: int, address: list[Attending]) -> None:
    """A task is some of the queries of one head of keys, the latest first. A token of padding gives zeros."""
    job = address[0]
    place, size, group = job.place, job.size, job.heads // job.kv_heads
    scores = at(job.scratch, thread * THREAD_FLOATS)
    tops = at(scores, MOST_QUERIES * _KEYS)
    sums = at(tops, MOST_QUERIES)
    acc, queries = at(sums, MOST_QUERIES), place.tokens * group
    parts = (queries + job.task_queries - 1) // job.task_queries
    while True:
        task = take_task(address)
        if task >= place.batch * job.kv_heads * parts:
            return
        sequence, kv_head = task // parts // job.kv_heads, task // parts % job.kv_heads
        first = (parts - 1 - task % parts) * job.task_queries
        count, past, start = (
            min(job.task_queries, queries - first),
            first_slot(place),
            place.progress[4 * sequence + START],
        )
        keys = as_bytes(_cached(place, job.kv_heads, size, 0, sequence, kv_head).address)
        values = as_bytes(_cached(place, job.kv_heads, size, 1, sequence, kv_head).address)
        for i in range(count * size):
            acc[i] = 0
        for i in range(count):
            sunk = present(job.sinks.address)  # a sink is one more score, which has no value
            tops[i], sums[i] = read(job.sinks, kv_head * group + (first + i) % group) if sunk else _LOWEST, sunk
        earliest, stop = _earliest(job, start, past + first // group), past + (first + count - 1) // group + 1
        own = at(job.queries, (task // parts * queries + first) * size)
        for block in range(earliest // _KEYS * _KEYS, stop if earliest < stop else 0, _KEYS):
            low, high, by_slot = max(block, earliest), min(block + _KEYS, stop), at(scores, -block)
            call(job.dots, (place.kind, keys, low, high, size, own, count, by_slot, _KEYS, scores, 1, 1))
            for i in range(count):
                slot = past + (first + i) // group
                seen = _earliest(job, start, slot) - block, slot + 1 - block
                _softmax(at(scores, i * _KEYS), seen[0], seen[1], at(tops, i), at(sums, i), at(acc, i * size), size)
            call(job.blend, (place.kind, values, low, high, size, by_slot, count, acc, _KEYS))
        for i in range(count):
            head = (sequence * place.tokens + (first + i) // group) * job.heads + kv_head * group + (first + i) % group
            out, factor = at(job.out, head * size), np.float32(1 / sums[i] if sums[i] != 0 else 0)
            for column in range(size):
                out[column] = acc[i * size + column] * factor
            for column in range(size if present(job.gates) else 0):
                out[column] *= sigmoid(job.gates[(2 * head + 1) * size + column])
            round_to(place.kind, out, size)


@inner
def _earliest(job: Attending, start: int, slot: int) -> int:
    """The first slot that the token in `slot` sees."""
    return max(start, slot + 1 - job.window) if job.window else start


@inner
def _softmax(scores: Floats, low: int, high: int, top: Floats, total: Floats, acc: Floats, size: int) -> None:
    """The scores from `low` to `high` become weights under the largest score so far, and the others 0."""
    for i in range(min(low, _KEYS)):
        scores[i] = -np.inf
    for i in range(max(high, 0), _KEYS):
        scores[i] = -np.inf
    largest = np.int32(-(2**31))
    for i in range(_KEYS):
        largest = max(largest, _ordered(as_words(scores)[i]))
    new = max(top[0], np.int32(_ordered(largest)).view(np.float32))
    for i in range(_KEYS):
        scores[i] = exp(scores[i] - new)
    if new != top[0]:
        fading = exp(top[0] - new)
        top[0], total[0] = new, total[0] * fading
        for i in range(size):
            acc[i] *= fading
    total[0] += _sum(scores)


@inner
def _ordered(bits: np.int32) -> np.int32:
    """Between a float's bits and an integer that is ordered as the float is. LLVM vectorises only integers' maxima."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@reordering
def _sum(weights: Floats) -> np.float32:
    total = np.float32(0)
    for i in range(_KEYS):
        total += weights[i]
    return total

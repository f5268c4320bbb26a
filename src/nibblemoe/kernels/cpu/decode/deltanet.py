"""A gated DeltaNet, a token at a time. A head's state S decays, and is corrected towards mapping k to v:

    S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = S^T q

A token of padding counts as zeros, and leaves the state at zero.
"""

import math

import numpy as np

from nibblemoe.kernels.block import HISTORY, START, STATE
from nibblemoe.kernels.cpu.decode.jobs import Convolution, DeltaRule, Values
from nibblemoe.kernels.cpu.decode.values import first_slot, normalize, read, round_to, sigmoid, squares, write
from nibblemoe.kernels.cpu.jit import as_floats, as_shorts, at, contracting, take_task
from nibblemoe.kernels.cpu.jobs import THREAD_FLOATS, Floats


def convolve(thread: int, end: int, address: list[Convolution]) -> None:
    """A task is some channels of a sequence. The input of slot s lies in row s % taps of the history."""
    job = address[0]
    place, channels, taps = job.place, job.channels, job.taps
    while True:
        task = take_task(address)
        if task >= place.batch * job.tasks:
            return
        sequence, part, history = (
            task // job.tasks,
            task % job.tasks,
            Values(as_shorts(place.cache[HISTORY]), place.kind),
        )
        first = part * channels // job.tasks
        count = (part + 1) * channels // job.tasks - first
        for token in range(place.tokens):
            slot, start = first_slot(place) + token, (sequence * place.tokens + token) * channels + first
            inputs, out, padding = (
                at(job.inputs, start),
                at(job.out, start),
                slot < place.progress[4 * sequence + START],
            )
            newest = (sequence * taps + slot % taps) * channels + first
            for i in range(count):
                write(history, newest + i, np.float32(0) if padding else inputs[i])
                out[i] = 0
            for tap in range(taps):
                row = (sequence * taps + (slot + 1 + tap) % taps) * channels + first
                for i in range(count):
                    out[i] += read(history, row + i) * read(job.weights, (first + i) * taps + tap)
            for i in range(count):
                out[i] *= sigmoid(out[i])


def recur(thread: int, end: int, address: list[DeltaRule]) -> None:
    """A task is one head of a sequence."""
    job = address[0]
    place, size, change = job.place, job.value_size, at(job.scratch, thread * THREAD_FLOATS)
    all_keys = job.key_heads * job.key_size
    while True:
        task = take_task(address)
        if task >= place.batch * job.value_heads:
            return
        sequence, head = task // job.value_heads, task % job.value_heads
        state = at(as_floats(as_shorts(place.cache[STATE])), task * job.key_size * size)
        for row in range(sequence * place.tokens, (sequence + 1) * place.tokens):
            mixed, own = at(job.mixed, row * (2 * all_keys + job.value_heads * size)), row * job.value_heads + head
            q = at(mixed, head // (job.value_heads // job.key_heads) * job.key_size)
            k, v, out = at(q, all_keys), at(mixed, 2 * all_keys + head * size), at(job.out, own * size)
            q_unit = np.float32(1 / math.sqrt((squares(q, job.key_size) + 1e-6) * job.key_size))
            k_unit = np.float32(1 / math.sqrt(squares(k, job.key_size) + 1e-6))
            time = np.float64(job.a[own] + read(job.dt_bias, head))
            softplus = time if time > 20 else math.log1p(math.exp(time))
            decay, beta = np.float32(math.exp(-math.exp(read(job.a_log, head)) * softplus)), sigmoid(job.b[own])
            _recall(state, job.key_size, size, k, change)
            for i in range(size):
                change[i] = (v[i] - change[i] * decay * k_unit) * beta * k_unit
            _update(state, job.key_size, size, decay, k, change, q, out)
            for i in range(size):
                out[i] *= q_unit
            normalize(out, size, squares(out, size) / size, job.norm, 0, out)
            for i in range(size):
                out[i] *= job.z[own * size + i] * sigmoid(job.z[own * size + i])
            round_to(place.kind, out, size)


@contracting
def _recall(state: Floats, keys: int, size: int, k: Floats, out: Floats) -> None:
    for i in range(size):
        out[i] = 0
    for key in range(keys):
        row, factor = at(state, key * size), k[key]
        for i in range(size):
            out[i] += row[i] * factor


@contracting
def _update(
    state: Floats, keys: int, size: int, decay: np.float32, k: Floats, change: Floats, q: Floats, out: Floats
) -> None:
    """And recall for q, in the same pass."""
    for i in range(size):
        out[i] = 0
    for key in range(keys):
        row, factor, query = at(state, key * size), k[key], q[key]
        for i in range(size):
            row[i] = value = row[i] * decay + factor * change[i]
            out[i] += value * query

"""Sorting pairs into runs, and the two products over those runs. Compiled by Numba, for any instruction set.

Threads take tasks until none is left. No two tasks write the same value, and each adds in a fixed order, so the bits do
not depend on which thread took which task, nor on how the work was cut.
"""

import numpy as np

from nibblemoe.kernels.cpu.activation import activate
from nibblemoe.kernels.cpu.jit import at, call, inner, present, take_task
from nibblemoe.kernels.cpu.jobs import (
    LONGEST_RUN,
    NO_ACTIVATION,
    TILE_FLOATS,
    Bytes,
    Floats,
    Multiplication,
    Product,
    Routing,
)
from nibblemoe.kernels.layouts.strips import STRIP_ROWS

_DOUBLE_EXPONENT = 0x7FF << 52


def route(address: list[Routing]) -> int:
    """A stable counting sort, which leaves out ids outside the layer. Returns the number of runs."""
    job = address[0]
    for expert in range(job.experts):
        job.cursors[expert] = 0
    for pair in range(job.pairs):
        if job.ids[pair] >= 0 and job.ids[pair] < job.experts:
            job.cursors[job.ids[pair]] += 1
    runs = slots = 0
    for expert in range(job.experts):
        count, job.cursors[expert] = job.cursors[expert], slots
        for left in range((count + LONGEST_RUN - 1) // LONGEST_RUN, 0, -1):
            length = count // left
            job.runs[3 * runs], job.runs[3 * runs + 1], job.runs[3 * runs + 2] = expert, slots, length
            runs, slots, count = runs + 1, slots + length, count - length
    for pair in range(job.pairs):
        expert = job.ids[pair]
        if expert >= 0 and expert < job.experts:
            slot = job.cursors[expert]
            job.slot_pairs[slot], job.slot_tokens[slot], job.cursors[expert] = pair, pair // job.top_k, slot + 1
    return runs


def multiply(thread: int, end: int, address: list[Multiplication]) -> None:
    """A task is one part of the panels: for one run, or, to combine, for all runs by rising expert."""
    job = address[0]
    product = job.product[0]
    tile = at(job.scratch, thread * (TILE_FLOATS + 2 * LONGEST_RUN * job.panel_rows))
    sums = at(tile, TILE_FLOATS)
    panels = (product.rows + job.panel_rows - 1) // job.panel_rows
    while True:
        task = take_task(address)
        if task >= job.parts * (1 if product.combine else job.run_count):
            return
        first_run, part = task // job.parts, task % job.parts
        stop_run = job.run_count if product.combine else first_run + 1
        first, stop = part * panels // job.parts, (part + 1) * panels // job.parts
        for token in range(job.tokens if product.combine else 0):
            for row in range(first * job.panel_rows, min(stop * job.panel_rows, product.rows)):
                job.outputs[token * product.rows + row] = 0
        for run in range(first_run, stop_run):
            size = job.runs[3 * run + 2] * job.panel_rows
            for panel in range(first, stop):
                for matrix in range(product.matrices):
                    if matrix + 1 < product.matrices:
                        ahead = _weights(job, product, run, matrix + 1, panel)
                    elif panel + 1 < stop:
                        ahead = _weights(job, product, run, 0, panel + 1)
                    elif run + 1 < stop_run:
                        ahead = _weights(job, product, run + 1, 0, first)
                    else:
                        ahead = _weights(job, product, run, matrix, panel)
                    _sums(job, product, run, matrix, panel, ahead, tile, at(sums, matrix * size))
                if product.activation != NO_ACTIVATION:
                    activate(product, sums, at(sums, size), size)
                _write(job, product, run, panel * job.panel_rows, sums)


@inner
def _weights(job: Multiplication, product: Product, run: int, matrix: int, panel: int) -> Bytes:
    strips = (product.rows + STRIP_ROWS - 1) // STRIP_ROWS
    strip = (job.runs[3 * run] * product.matrices + matrix) * strips + panel * (job.panel_rows // STRIP_ROWS)
    return at(job.weights, strip * product.blocks * product.block_bytes)


@inner
def _sums(
    job: Multiplication, product: Product, run: int, matrix: int, panel: int, ahead: Bytes, tile: Floats, sums: Floats
) -> None:
    """[the run's slots, panel rows], with the matrix's factor and bias."""
    stacked = job.runs[3 * run] * product.matrices + matrix
    start, count = job.runs[3 * run + 1], job.runs[3 * run + 2]
    unit, factor = np.float64(job.factors[stacked]), 1.0
    if present(job.fp8_units):
        fp8_unit = job.fp8_units[run * product.matrices + matrix]
        unit, factor = 1 / fp8_unit, unit * fp8_unit
    elif job.factor_last and unit != 0:
        binade = np.int64(np.float64(unit).view(np.int64) & _DOUBLE_EXPONENT).view(np.float64)
        unit, factor = binade, unit / binade
    row = panel * job.panel_rows
    rows = min(job.panel_rows, product.rows - row)
    call(job.panel, (
        _weights(job, product, run, matrix, panel), (rows + STRIP_ROWS - 1) // STRIP_ROWS, product.blocks, unit, ahead,
        job.inputs, job.bfloat16_inputs, product.by_block, at(job.slot_inputs, start), count, tile, sums,
    ))  # fmt: skip
    if factor != 1 or product.weigh_inputs:
        for i in range(count):
            scale = factor * job.pair_weights[job.slot_pairs[start + i]] if product.weigh_inputs else factor
            for n in range(i * job.panel_rows, (i + 1) * job.panel_rows):
                sums[n] *= scale
    if present(job.bias):
        for i in range(count):
            for n in range(rows):
                sums[i * job.panel_rows + n] += job.bias[stacked * product.rows + row + n]


@inner
def _write(job: Multiplication, product: Product, run: int, row: int, sums: Floats) -> None:
    start, rows = job.runs[3 * run + 1], min(job.panel_rows, product.rows - row)
    for i in range(job.runs[3 * run + 2]):
        source, pair = at(sums, i * job.panel_rows), job.slot_pairs[start + i]
        if product.combine:
            target = at(job.outputs, job.slot_tokens[start + i] * product.rows + row)
            weight = job.pair_weights[pair] if product.weigh_outputs else np.float32(1)
            for n in range(rows):
                target[n] += source[n] * weight
        else:
            target = at(job.outputs, pair * product.rows + row)
            for n in range(rows):
                target[n] = source[n]

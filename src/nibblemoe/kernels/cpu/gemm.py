"""Sorting pairs into runs, and the two GEMMs over those runs. Compiled by Numba, for any instruction set.

Threads take tasks until none is left. No two tasks write the same value, and each adds in a fixed order, so the bits do
not depend on which thread took which task, nor on how the work was cut.
"""

import numpy as np

from nibblemoe.kernels.cpu.activation import activate
from nibblemoe.kernels.cpu.jit import at, call, inner, present, take_task
from nibblemoe.kernels.cpu.jobs import (
    LONGEST_RUN,
    NO_ACTIVATION,
    THREAD_FLOATS,
    TILE_FLOATS,
    Bytes,
    Floats,
    Gemm,
    GemmJob,
    Routing,
)
from nibblemoe.kernels.layouts.strips import STRIP_ROWS

_DOUBLE_EXPONENT = 0x7FF << 52


def route(thread: int, end: int, address: list[Routing]) -> None:
    """A stable counting sort, which leaves out ids outside the layer."""
    if take_task(address):
        return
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
            job.slot_to_pair[slot], job.slot_to_token[slot], job.cursors[expert] = pair, pair // job.top_k, slot + 1
    job.run_count[0] = runs


def multiply(thread: int, end: int, address: list[GemmJob]) -> None:
    """A task is one part of the panels: for one run, or, to combine, for all runs by rising expert."""
    job = address[0]
    gemm = job.gemm[0]
    tile = at(job.scratch, thread * THREAD_FLOATS)
    acc = at(tile, TILE_FLOATS)
    panels = (gemm.rows + job.panel_rows - 1) // job.panel_rows
    tasks_a_part = 1 if gemm.combine else job.run_count[0]
    parts = min(-(-job.tasks // max(tasks_a_part, 1)), panels)
    while True:
        task = take_task(address)
        if task >= parts * tasks_a_part:
            return
        first_run, part = task // parts, task % parts
        stop_run = job.run_count[0] if gemm.combine else first_run + 1
        first, stop = part * panels // parts, (part + 1) * panels // parts
        for token in range(job.tokens if gemm.combine else 0):
            for row in range(first * job.panel_rows, min(stop * job.panel_rows, gemm.rows)):
                job.outputs[token * gemm.rows + row] = 0
        for run in range(first_run, stop_run):
            size = job.runs[3 * run + 2] * job.panel_rows
            for panel in range(first, stop):
                for matrix in range(gemm.matrices):
                    if matrix + 1 < gemm.matrices:
                        ahead = _weights(job, gemm, run, matrix + 1, panel)
                    elif panel + 1 < stop:
                        ahead = _weights(job, gemm, run, 0, panel + 1)
                    elif run + 1 < stop_run:
                        ahead = _weights(job, gemm, run + 1, 0, first)
                    else:
                        ahead = _weights(job, gemm, run, matrix, panel)
                    _accumulators(job, gemm, run, matrix, panel, ahead, tile, at(acc, matrix * size))
                if gemm.activation != NO_ACTIVATION:
                    activate(gemm, acc, at(acc, size), size)
                _write(job, gemm, run, panel * job.panel_rows, acc)


@inner
def _weights(job: GemmJob, gemm: Gemm, run: int, matrix: int, panel: int) -> Bytes:
    strips = (gemm.rows + STRIP_ROWS - 1) // STRIP_ROWS
    strip = (job.runs[3 * run] * gemm.matrices + matrix) * strips + panel * (job.panel_rows // STRIP_ROWS)
    return at(job.weights, strip * gemm.blocks * gemm.block_bytes)


@inner
def _accumulators(
    job: GemmJob, gemm: Gemm, run: int, matrix: int, panel: int, ahead: Bytes, tile: Floats, acc: Floats
) -> None:
    """[the run's slots, panel rows], with the matrix's factor and bias."""
    stacked = job.runs[3 * run] * gemm.matrices + matrix
    start, count = job.runs[3 * run + 1], job.runs[3 * run + 2]
    unit, factor = np.float64(job.factors[stacked]), 1.0
    if present(job.fp8_units):
        fp8_unit = job.fp8_units[run * gemm.matrices + matrix]
        unit, factor = 1 / fp8_unit, unit * fp8_unit
    elif job.factor_last and unit != 0:
        binade = np.int64(np.float64(unit).view(np.int64) & _DOUBLE_EXPONENT).view(np.float64)
        unit, factor = binade, unit / binade
    row = panel * job.panel_rows
    rows = min(job.panel_rows, gemm.rows - row)
    paired = job.pairings > 0
    for task in range(job.pairings):
        paired &= job.usable[task] != 0
    call(job.panel, (
        _weights(job, gemm, run, matrix, panel), (rows + STRIP_ROWS - 1) // STRIP_ROWS, gemm.blocks, unit, ahead,
        job.inputs, job.bfloat16_inputs, np.int64(paired), gemm.by_block, at(job.slot_to_input, start), count, tile,
        acc,
    ))  # fmt: skip
    if factor != 1 or gemm.weigh_inputs:
        for i in range(count):
            scale = factor * job.pair_weights[job.slot_to_pair[start + i]] if gemm.weigh_inputs else factor
            for n in range(i * job.panel_rows, (i + 1) * job.panel_rows):
                acc[n] *= scale
    if present(job.bias):
        for i in range(count):
            for n in range(rows):
                acc[i * job.panel_rows + n] += job.bias[stacked * gemm.rows + row + n]


@inner
def _write(job: GemmJob, gemm: Gemm, run: int, row: int, acc: Floats) -> None:
    start, rows = job.runs[3 * run + 1], min(job.panel_rows, gemm.rows - row)
    for i in range(job.runs[3 * run + 2]):
        source, pair = at(acc, i * job.panel_rows), job.slot_to_pair[start + i]
        if gemm.combine:
            target = at(job.outputs, job.slot_to_token[start + i] * gemm.rows + row)
            weight = job.pair_weights[pair] if gemm.weigh_outputs else np.float32(1)
            for n in range(rows):
                target[n] += source[n] * weight
        else:
            target = at(job.outputs, pair * gemm.rows + row)
            for n in range(rows):
                target[n] = source[n]

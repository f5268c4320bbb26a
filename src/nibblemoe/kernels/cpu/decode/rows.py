"""The rows that a block's GEMMs read: embedding, the residual sum with RMSNorm, and an MLP's activation."""

import math

import numpy as np

from nibblemoe.kernels.block import LENGTH, POSITION
from nibblemoe.kernels.cpu.activation import activate
from nibblemoe.kernels.cpu.decode.jobs import Embedding, Finishing, Gating
from nibblemoe.kernels.cpu.decode.values import normalize, read, round_to, sigmoid, squares
from nibblemoe.kernels.cpu.jit import at, present, take_task


def embed(thread: int, end: int, address: list[Embedding]) -> None:
    job = address[0]
    while True:
        row = take_task(address)
        if row >= job.rows:
            return
        token = min(max(job.tokens[row], 0), job.vocabulary - 1)  # a finished sequence's padding may be any id
        for i in range(job.size):
            job.x[row * job.size + i] = read(job.table, token * job.size + i) * np.float32(job.multiplier)
        if present(job.positions):
            position = job.positions[row]
        else:
            position = job.progress[4 * row + POSITION]
            job.progress[4 * row + POSITION] += 1
            job.progress[4 * row + LENGTH] += 1
        for i in range(job.pairs):
            angle = np.float64(np.float32(position) * read(job.frequencies, i))
            job.cos_sin[2 * row * job.pairs + i] = math.cos(angle) * job.amplitude
            job.cos_sin[(2 * row + 1) * job.pairs + i] = math.sin(angle) * job.amplitude


def finish(thread: int, end: int, address: list[Finishing]) -> None:
    job = address[0]
    multiplier = np.float32(job.multiplier)
    while True:
        task = take_task(address)
        if task >= job.tasks:
            return
        for row in range(task * job.rows // job.tasks, (task + 1) * job.rows // job.tasks):
            start = row * job.size
            x, delta, shared, total = (
                at(job.x, start),
                at(job.delta, start),
                at(job.shared, start),
                at(job.residual, start),
            )
            if present(job.shared):
                share = sigmoid(job.shared_gate[row]) if present(job.shared_gate) else np.float32(1)
                for i in range(job.size):
                    total[i] = x[i] + (delta[i] + share * shared[i]) * multiplier
            elif present(job.delta):
                for i in range(job.size):
                    total[i] = x[i] + delta[i] * multiplier
            else:
                total = x
            if present(job.finished):
                normalize(total, job.size, squares(total, job.size) / job.size, job.norm, 0, at(job.finished, start))
                round_to(job.kind, at(job.finished, start), job.size)


def gate(thread: int, end: int, address: list[Gating]) -> None:
    job = address[0]
    while True:
        task = take_task(address)
        if task >= job.tasks:
            return
        for row in range(task * job.rows // job.tasks, (task + 1) * job.rows // job.tasks):
            activate(job.curve[0], at(job.gate, row * job.size), at(job.up, row * job.size), job.size)
            round_to(job.kind, at(job.gate, row * job.size), job.size)

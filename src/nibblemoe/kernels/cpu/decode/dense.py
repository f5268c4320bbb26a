"""A linear layer in FP8 or wider. A task's weights stay in the second-level cache while all tokens pass."""

from nibblemoe.kernels.cpu.decode.jobs import Product
from nibblemoe.kernels.cpu.decode.values import read
from nibblemoe.kernels.cpu.jit import call, present, take_task


def multiply(thread: int, end: int, address: list[Product]) -> None:
    job = address[0]
    while True:
        first = take_task(address) * job.task_rows
        if first >= job.rows:
            return
        stop = min(first + job.task_rows, job.rows)
        call(job.dots, (
            job.kind, job.weights, first, stop, job.columns, job.x, job.tokens, job.out, job.rows, job.scales,
            job.block_rows, job.block_columns,
        ))  # fmt: skip
        for token in range(job.tokens if present(job.bias.address) else 0):
            for row in range(first, stop):
                job.out[token * job.rows + row] += read(job.bias, row)

"""Check and time nibblemoe beside its peers on one GPU: python -m benchmarks.run [SUITE ...]

Run `make peers` first. Kernels are compiled once, and kept in TRITON_CACHE_DIR, HUMMING_CACHE_DIR and CUDA_CACHE_PATH.
Without a SUITE, all run but FlashInfer's, which need `make flashinfer`.
The status is 1 if nibblemoe failed a check or the run is incomplete; a peer's failure is reported in its row.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import results, warm, worker
from benchmarks.contenders import OURS, PEERS
from benchmarks.suites import DEFAULT_SUITES, SHAPES, SUITES, plan

STALL_SECONDS = 90  # without a finished cell, after which a worker counts as hung
PROCESSES = multiprocessing.get_context("forkserver")  # workers start with torch imported and CUDA untouched


def warm_up(rows: list[dict], jobs: int, seconds: float) -> None:
    start, queue, taken = time.monotonic(), warm.tasks(rows), PROCESSES.Value("i", 0)
    workers = [PROCESSES.Process(target=warm.work_through, args=(queue, taken)) for _ in range(min(jobs, len(queue)))]
    for process in workers:
        process.start()
    for process in workers:
        process.join(max(0, start + seconds - time.monotonic()))
    stopped = [process for process in workers if process.is_alive()]
    for process in stopped:
        process.kill()
        process.join()
    begun = f"{min(taken.get_obj().value, len(queue))} of {len(queue)} tasks begun, {len(stopped)} cut short"
    print(f"warm-up: {begun}, {time.monotonic() - start:.0f} s", flush=True)


def supervise(work: Callable[[Path], None], path: Path, seconds: float, stall: float = STALL_SECONDS) -> bool:
    """Run `work` in one process after another, for as long as each adds results. True if one ended cleanly."""

    def cells() -> int:
        return sum(len(row["results"]) for row in results.load(path)["rows"])

    deadline = time.monotonic() + seconds
    while True:
        before, started, process = cells(), time.time(), PROCESSES.Process(target=work, args=(path,))
        process.start()
        while process.is_alive():
            process.join(0.2)
            if time.monotonic() > deadline or time.time() - max(started, path.stat().st_mtime) > stall:
                process.kill()
                process.join()
        if process.exitcode == 0:
            return True
        if time.monotonic() > deadline or cells() == before:
            return False


def print_tables(run: dict) -> None:
    """Microseconds; a shape's name appears once."""
    suites = results.by_suite(run)
    for name, rows in suites.items():
        print(f"\n{name}")
        heading, *lines = (line[1:] for line in results.table(rows, run["machine"]["teraflops"]))
        widths = [max(map(len, column)) for column in zip(heading, *lines, strict=True)]
        print(*map(str.rjust, heading, widths))
        for previous, row, line in zip([None, *rows], rows, lines, strict=False):
            first = previous is None or previous["shape"] != row["shape"]
            print(*map(str.rjust, line, widths), *[row["shape"]] * first)
        for failure in results.failures(rows):
            print(failure)
    print(f"\n{results.describe(run['machine'])}")
    for name, rows in suites.items():
        print(f"{name}: {results.summary(rows)}")


def our_faults(run: dict) -> list[str]:
    return [
        f"{name} on {row['shape']} at {row['tokens']} tokens ({row['suite']})"
        for row in run["rows"]
        for name, result in row["results"].items()
        if name in OURS and ("failure" in result or not result["repeatable"])
    ]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark.json"), help="default: %(default)s")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, metavar="SHAPE", help="only these of the suites' shapes")
    parser.add_argument("--tokens", nargs="+", type=int, help="in place of the suites' token counts")
    parser.add_argument("--without", nargs="+", choices=[*OURS, *PEERS], default=[], help="contenders to leave out")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="warm-up processes; 0 for none")
    parser.add_argument("--warm-seconds", type=float, default=600, help="end the warm-up after this long")
    parser.add_argument("--seconds", type=float, default=3600, help="end the whole run after this long")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    if options.tokens and min(options.tokens) < 1:
        parser.error("token counts must be positive")
    return options


def main() -> None:
    start, options = time.monotonic(), arguments()
    rows = plan(options.suites or DEFAULT_SUITES, options.shapes, options.tokens, options.without)
    if not rows:
        sys.exit("none of these suites has one of these shapes")
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs an NVIDIA GPU; `nibblemoe bench` runs without one")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import initialises CUDA before a fork
    PROCESSES.set_forkserver_preload(["benchmarks.warm", "torch._dynamo", "triton"])
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results.save({"rows": rows}, options.output)
    if options.jobs > 0:
        warm_up(rows, options.jobs, min(options.warm_seconds, options.seconds))
    complete = supervise(worker.measure_rows, options.output, start + options.seconds - time.monotonic())
    run = results.load(options.output)
    if "machine" not in run:
        sys.exit("nothing was measured")
    print_tables(run)
    print(f"{options.output}, {time.monotonic() - start:.0f} s", flush=True)
    if faults := our_faults(run):
        sys.exit(f"nibblemoe failed, was wrong or did not repeat in {len(faults)} cells, first {faults[0]}")
    if not complete:
        sys.exit("the run is incomplete")


if __name__ == "__main__":
    main()

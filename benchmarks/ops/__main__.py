"""Check the single ops against their references, and time them against their baselines with a cold L2 cache.

python -m benchmarks.ops                               every family
python -m benchmarks.ops norm rotary --output ops.json

The exit status is 1 if a result is wrong or a target is missed.
"""

import argparse
import json
import multiprocessing
import pkgutil
import sys
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path

import torch

from benchmarks.ops.harness import Result, Row, WrongResult, measure


def families() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    return sorted(name for name in names if name != "harness" and not name.startswith("_"))


def selected_rows(names: list[str], match: str) -> list[Row]:
    return [row for name in names for row in import_module(f"benchmarks.ops.{name}").rows() if match in row.name]


def _compile(names: list[str], match: str, share: slice) -> None:
    """Fill the compilers' disk caches."""
    torch._inductor.config.compile_threads = 1
    for row in selected_rows(names, match)[share]:
        torch.compiler.reset()
        inputs = row.inputs()
        row.baseline(*inputs)
        row.ours(*inputs)
        del inputs
        torch.cuda.empty_cache()


def compile_ahead(names: list[str], match: str, jobs: int) -> None:
    """In forked processes, so before this one touches the GPU. Whatever fails here fails again when it is measured."""
    import_module("torch._inductor.compile_fx")
    shares = [(names, match, slice(job, None, jobs)) for job in range(jobs)]
    workers = [multiprocessing.get_context("fork").Process(target=_compile, args=share) for share in shares]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def line(result: Result) -> str:
    target = "" if result.target is None else f"{result.target:.2f}{'' if result.met else ' MISSED'}"
    times = f"{result.ours_microseconds:9.1f} | {result.baseline_microseconds:9.1f}"
    return f"| {result.name:<48} | {times} | {result.ratio:5.2f} | {target:<6} | {result.baseline_name} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(families()))
    parser.add_argument("--match", default="", help="only rows whose name contains this")
    parser.add_argument("--jobs", type=int, default=0, help="compile first, in this many processes")
    parser.add_argument("--output", type=Path, help="write the results as JSON")
    options = parser.parse_args()
    names = options.families or families()
    if unknown := sorted(set(names) - set(families())):
        parser.error(f"FAMILY must be one of {', '.join(families())}, got {', '.join(unknown)}")
    if not (rows := selected_rows(names, options.match)):
        parser.error(f"no row's name contains {options.match!r}")
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a CUDA device")
    if options.jobs:
        compile_ahead(names, options.match, options.jobs)

    report = {"device": torch.cuda.get_device_name(), **{name: metadata.version(name) for name in ("torch", "triton")}}
    print(", ".join(f"{name} {value}" for name, value in report.items()))
    print(f"| {'Row':<48} | Ours (us) | Base (us) | Ratio | Target | Baseline |\n|---|--:|--:|--:|---|---|")
    results, wrong = [], []
    for row in rows:
        try:
            results.append(measure(row))
            print(line(results[-1]), flush=True)
        except WrongResult as error:
            wrong.append(str(error))
            print(f"WRONG {error}", flush=True)
        if options.output:
            options.output.write_text(json.dumps({**report, "rows": list(map(asdict, results)), "wrong": wrong}))
    return 0 if not wrong and all(result.met for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

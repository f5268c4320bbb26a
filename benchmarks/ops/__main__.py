"""Check the single ops against their references, and time them against their baselines with a cold L2 cache.

python -m benchmarks.ops                               every family
python -m benchmarks.ops norm rotary --output ops.json

The exit status is 1 if a result is wrong or a target is missed.
"""

import argparse
import json
import pkgutil
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.ops._workers import outcome, outcomes, selected_rows
from benchmarks.ops.harness import Result


def families() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    return sorted(name for name in names if name != "harness" and not name.startswith("_"))


def line(result: Result) -> str:
    target = "" if result.target is None else f"{result.target:.2f}{'' if result.met else ' MISSED'}"
    times = f"{result.ours_microseconds:9.1f} | {result.baseline_microseconds:9.1f}"
    return f"| {result.name:<48} | {times} | {result.speed_up:8.2f} | {target:<6} | {result.baseline_name} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(families()))
    parser.add_argument("--match", default="", help="only rows whose name this regular expression finds")
    parser.add_argument("--jobs", type=int, default=0, help="compile in this many processes")
    parser.add_argument("--output", type=Path, help="write the results as JSON")
    options = parser.parse_args()
    names = options.families or families()
    if unknown := sorted(set(names) - set(families())):
        parser.error(f"FAMILY must be one of {', '.join(families())}, got {', '.join(unknown)}")
    if not (rows := selected_rows(names, options.match)):
        parser.error(f"no row's name matches {options.match!r}")
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a CUDA device")

    versions = {name: metadata.version(name) for name in ("torch", "triton")}
    print(f"| {'Row':<48} | Ours (us) | Base (us) | Speed-up | Target | Baseline |")
    print("|---|--:|--:|--:|---|---|", flush=True)
    results, wrong = [], []
    for found in outcomes(names, options.match, options.jobs) if options.jobs > 0 else map(outcome, rows):
        if isinstance(found, Result):
            results.append(found)
        else:
            wrong.append(str(found))
        print(line(found) if isinstance(found, Result) else f"WRONG {found}", flush=True)
    setting = {"device": torch.cuda.get_device_name(), **versions}
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    if options.output:
        options.output.write_text(json.dumps({**setting, "rows": list(map(asdict, results)), "wrong": wrong}, indent=1))
    return 0 if not wrong and all(result.met for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())

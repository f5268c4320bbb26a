"""The process that checks and times the rows of a results file, one shape at a time.

A kernel that faults takes its process's CUDA context with it. So each cell is saved as a crash before it starts and
overwritten when it ends, and a new worker goes on from the file.
"""

import math
import time
import traceback
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

import nibblemoe
from benchmarks import contenders, results, timers
from benchmarks.peers import FLASHINFER, WHEELS
from benchmarks.suites import SHAPES
from nibblemoe.measure import timing
from nibblemoe.measure.error import layer_error, worst_row_error
from nibblemoe.measure.inputs import RANKS, Call, random_calls, random_weights

DEVICE = torch.device("cuda", 0)
CRASH = "crashed or hung, and was not run again on this shape"
CHECKED_TOKENS = 64  # a row checks as many whole calls as hold this many tokens, and at least one


def ranks_of(routing: str) -> int:
    return RANKS if routing == "remote" else 1


def reason(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


class ShapeBench:
    """One shape's weights, inputs, expected outputs and contenders, each made once for all suites."""

    def __init__(self, name: str, rows: list[dict]):
        self.shape = SHAPES[name]
        self.weights = random_weights(self.shape, DEVICE)
        self.copies = timing.cold_copies(self.shape, DEVICE)
        self.calls = {key: self._calls(*key) for key in dict.fromkeys(map(self._key, rows))}
        self.expected = self._expected()
        self.built: dict[str, list[contenders.Contender]] = {}

    @staticmethod
    def _key(row: dict) -> tuple[int, str]:
        return row["tokens"], row["routing"]

    def _calls(self, tokens: int, routing: str) -> list[Call]:
        count = timing.routing_count(tokens, self.copies)
        return random_calls(self.shape, tokens, count, routing, device=DEVICE, seed=tokens)

    def _checked(self, key: tuple[int, str]) -> list[Call]:
        return self.calls[key][: max(1, CHECKED_TOKENS // key[0])]

    def _expected(self) -> dict[tuple[int, str], torch.Tensor]:
        """All rows go through the reference as one batch, so that each expert is dequantised once."""
        checked = [call for key in self.calls for call in self._checked(key)]
        batch = (torch.cat(part) for part in zip(*checked, strict=True))
        out = nibblemoe.reference.fp4_experts(*batch, **self.weights.arguments())
        return dict(zip(self.calls, out.split([key[0] * len(self._checked(key)) for key in self.calls]), strict=True))

    def work(self, row: dict) -> timing.Work:
        return timing.mean_work(self.shape, self.calls[self._key(row)])

    def measure(self, row: dict, name: str) -> dict:
        if name not in self.built:
            self.built[name] = [contenders.build(name, self.shape, self.weights) for _ in range(self.copies)]
        key, copies = self._key(row), self.built[name]
        runs = [copies[i % len(copies)].bind(call, ranks_of(row["routing"])) for i, call in enumerate(self.calls[key])]
        checked, expected = self._checked(key), self.expected[key]
        out, again = (torch.cat([run() for run in runs[: len(checked)]]) for _ in range(2))
        errors = {"error": max(worst_row_error(each, expected) for each in (out, again))}
        if contenders.precision(name) != "w4a16":
            own = layer_error(copies[0].layer, checked[0], out[: row["tokens"]], self.weights.arguments())
            errors = {"error": own, "error_from_w4a16": errors["error"]}
        result = {kind: error if math.isfinite(error) else None for kind, error in errors.items()}
        result["repeatable"] = torch.equal(out, again)
        result["us"] = timers.eager_microseconds(runs) if row["eager"] else timing.graph_microseconds(runs)
        if errors["error"] > contenders.tolerance(name):
            result["failure"] = f"wrong output: error {errors['error']:.2g}, tolerance {contenders.tolerance(name)}"
        return result


def machine() -> dict:
    versions = {"nibblemoe": nibblemoe.__version__, "torch": torch.__version__, "triton": metadata.version("triton")}
    ceilings = asdict(timing.measure_ceilings(DEVICE)) | {"sustained_teraflops": timers.sustained_teraflops(DEVICE)}
    return {
        "card": torch.cuda.get_device_name(DEVICE),
        **ceilings,
        "versions": versions | WHEELS | {"flashinfer": FLASHINFER},
    }


def earlier_result(rows: list[dict], row: dict, name: str) -> dict | None:
    """The result of the same cell in another suite, or the crash of this contender, among one shape's rows."""
    known = [(other, other["results"][name]) for other in rows if name in other["results"]]
    same = [result for other, result in known if all(other[key] == row[key] for key in ("tokens", "routing", "eager"))]
    return next(iter(same + [result for _, result in known if result.get("failure") == CRASH]), None)


def measure_shape(run: dict, name: str, path: Path) -> None:
    rows = [row for row in run["rows"] if row["shape"] == name]
    cells = [(row, each) for row in rows for each in row["contenders"] if each not in row["results"]]
    if not cells:
        return
    start, bench = time.monotonic(), ShapeBench(name, rows)
    ceilings = timing.Ceilings(run["machine"]["gigabytes_per_second"], run["machine"]["teraflops"])
    for row in rows:
        work = bench.work(row)
        row.update(asdict(work), floor_us=work.floor_microseconds(ceilings))
    traced = set()
    for row, contender in cells:
        result = earlier_result(rows, row, contender)
        if result is None:
            row["results"][contender] = {"failure": CRASH}
            results.save(run, path)
            try:
                result = bench.measure(row, contender)
            except Exception as error:
                result = {"failure": reason(error)}
                if contender not in traced:
                    traced.add(contender)
                    traceback.print_exc(limit=-6)
                (torch.rand(1, device=DEVICE) + 1).item()  # raises, and leaves the crash on file, if CUDA is lost
        row["results"][contender] = result
    results.save(run, path)
    print(f"{name}: {len(cells)} cells in {time.monotonic() - start:.0f} s", flush=True)


@torch.no_grad()
def measure_rows(path: Path) -> None:
    run = results.load(path)
    if "machine" not in run:
        run["machine"] = machine()
        results.save(run, path)
    for name in dict.fromkeys(row["shape"] for row in run["rows"]):
        measure_shape(run, name, path)
        torch.cuda.empty_cache()

"""Whole models on one GPU, with published shapes and random weights.

    python -m benchmarks.model [MODEL ...] [--peers PEER ...] [--layers N] [--output FILE] [--plot FILE]

Each checkpoint is written to the temporary folder and loaded from there. Qwen3-30B also runs with `dense=`, at a
long context, in a batch, and in the peers. They start side by side, and are timed one after another.
"""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from benchmarks.checkpoints import CONFIGS, write_checkpoint
from benchmarks.model import ours, peers, report
from benchmarks.model.work import BATCH, HEADLINE, LONG
from benchmarks.results import save

MODELS = [name for name in CONFIGS if name != "tiny"]
WORKS = [HEADLINE, LONG, BATCH]


def _peers(folder: Path, names: list[str], options: str) -> Iterator[tuple[str, dict]]:
    """One that fails has no results."""
    workers = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in names}
    started = {name: worker.submit(peers.prepare, name, folder, WORKS, options) for name, worker in workers.items()}
    wait(started.values())
    for name, worker in workers.items():
        with worker:
            timed = (
                started[name]
                if started[name].exception()
                else worker.submit(peers.measure, name, folder, WORKS, options)
            )
        if error := timed.exception():
            traceback.print_exception(error)
        yield name, {} if error else timed.result()


def _contenders(folder: Path, everything: bool, arguments: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    for dense in [None, "fp8", "nvfp4"] if everything else [None]:
        works = WORKS if everything and not dense else [HEADLINE]
        yield f'nibblemoe, dense="{dense}"' if dense else "nibblemoe", dict(ours.measure(folder, dense, works))
    if everything:
        torch.cuda.empty_cache()
        yield from _peers(folder, [name for name in peers.PEERS if name in arguments.peers], arguments.vllm_options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installed = [name for name in peers.PEERS if find_spec(name.partition("-")[0])]
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; all by default")
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed, help="bf16 needs 65 GB on the GPU")
    parser.add_argument("--vllm-options", default="{}", metavar="JSON", help="more arguments of its LLM class")
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"a model is one of {', '.join(MODELS)}, got {unknown[0]!r}")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    run: dict = {"machine": machine + f", {arguments.layers} layers" * bool(arguments.layers), "results": {}}
    for model in arguments.models or MODELS:
        with tempfile.TemporaryDirectory() as name:
            write_checkpoint(Path(name), model, arguments.layers)
            for contender, results in _contenders(Path(name), model == "qwen3-30b", arguments):
                run["results"].setdefault(model, {})[contender] = results
                print(model, contender, results, file=sys.stderr, flush=True)
                if arguments.output:
                    save(run, arguments.output)
    print(report.markdown(run))
    if arguments.plot:
        report.plot(run, arguments.plot)
    if failed := [name for contenders in run["results"].values() for name, found in contenders.items() if not found]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

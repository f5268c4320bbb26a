"""How fast `load_model` reads a checkpoint that is in the page cache, on the GPU if there is one.

    python -m benchmarks.load [SHAPE ...] [--layers N] [--dense FORMAT] [--profile]

Each checkpoint has random weights, and is written to the temporary folder. It is loaded twice, and the second load is
timed, which leaves out imports and compilation. "tiny" has almost no bytes, and shows the cost of each tensor.
"""

import argparse
import cProfile
import gc
import pstats
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import nibblemoe as nm
from benchmarks.checkpoints import CONFIGS, write_checkpoint


def timed_load(folder: Path, device: str, **options: Any) -> tuple[float, str]:
    """The seconds, and on a GPU a remark on memory."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = nm.load_model(folder, device, **options)
    if device != "cuda":
        return time.perf_counter() - start, ""
    torch.cuda.synchronize()
    seconds, kept = time.perf_counter() - start, torch.cuda.memory_allocated(model.device)
    peaks = torch.cuda.max_memory_allocated() / kept, torch.cuda.max_memory_reserved() / kept
    return seconds, ", peak memory {:.3f} times the weights ({:.3f} reserved)".format(*peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(CONFIGS)}; all by default")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--dense", choices=["fp8", "nvfp4"], help="as for load_model")
    parser.add_argument("--profile", action="store_true", help="load a third time, and list the slowest functions")
    arguments = parser.parse_args()
    if unknown := [shape for shape in arguments.shapes if shape not in CONFIGS]:
        parser.error(f"a shape is one of {', '.join(CONFIGS)}, got {unknown[0]!r}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"dense": arguments.dense} if arguments.dense else {}
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", f"torch {torch.__version__}", sep=", ")
    for shape in arguments.shapes or CONFIGS:
        layers = arguments.layers or CONFIGS[shape]["num_hidden_layers"]
        with tempfile.TemporaryDirectory() as name:
            tensors, size = write_checkpoint(folder := Path(name), shape, layers)
            (first, _), (seconds, memory) = (timed_load(folder, device, **options) for _ in range(2))
            print(
                f"{shape}, {layers} layers: {size / 1e9:.2f} GB in {seconds:.2f} s (at first {first:.2f} s), "
                f"{size / 1e9 / seconds:.2f} GB/s, {1e6 * seconds / tensors:.0f} µs a tensor, of {tensors}{memory}",
                flush=True,
            )
            if arguments.profile:
                with cProfile.Profile() as profile:
                    nm.load_model(folder, device, **options)
                stats = pstats.Stats(profile).strip_dirs()
                stats.sort_stats("cumulative").print_stats(45).sort_stats("tottime").print_stats(15)


if __name__ == "__main__":
    main()

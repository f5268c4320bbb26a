"""Check and time the CPU kernel, with its peers in the same run: python -m benchmarks.cpu COMMAND

Every contender gets torch.get_num_threads() threads. The status is 1 if a result is wrong or a target is missed.
"""

import argparse
import platform
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.cpu import decode, large, layer, quality, scaling, sizes
from nibblemoe.kernels.cpu import kernel_for
from nibblemoe.measure.shapes import SHAPES

_ON_GRANITE = {
    "decode": ("a whole model's decoding and prefill, beside llama.cpp", decode.beside_llama),
    "bf16": ("its decoding, beside the bf16 model in transformers", decode.beside_transformers),
    "busy": ("its step, while another process takes a core", decode.with_a_core_busy),
    "quality": ("its KL, beside llama.cpp's", quality.run),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("layer", help="one layer, beside transformers' bf16 experts")
    one.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    one.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    commands.add_parser("scaling", help="time and scratch memory with ten times the experts or tokens")
    whole = commands.add_parser("large", help="Qwen3-30B's shape beside the memory's bandwidth; it takes 20 GB")
    whole.add_argument("--layers", type=int, help="in place of its 48")
    whole.add_argument("--rounds", type=int, default=3)
    exports = commands.add_parser("sizes", help="KL against size for exports of Granite, beside llama.cpp's own")
    exports.add_argument("checkpoints", type=Path, nargs="+")
    exports.add_argument("--plot", type=Path, help="a .png or .svg file")
    for name, (purpose, _) in _ON_GRANITE.items():
        model = commands.add_parser(name, help=purpose)
        model.add_argument("checkpoint", help="Granite 3.1 1B, written by `nibblemoe quantize`")
        if name != "quality":
            model.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    kernel = kernel_for("nvfp4", "w4a16")
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, kernel", end=" ")
    print(kernel.variant.instructions.name if kernel else "pytorch", end=", ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    with torch.inference_mode():
        if arguments.command == "layer":
            missed = layer.run(SHAPES[arguments.shape], arguments.tokens)
        elif arguments.command == "scaling":
            missed = scaling.run()
        elif arguments.command == "large":
            missed = large.run(arguments.layers, arguments.rounds)
        elif arguments.command == "sizes":
            missed = sizes.run(arguments.checkpoints, arguments.plot)
        else:
            missed = _ON_GRANITE[vars(arguments).pop("command")][1](**vars(arguments))
    for target in missed:
        print(f"missed: {target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Check and time the CPU kernel, with its peers in the same run: python -m benchmarks.cpu {layer,scaling,decode}

Every contender gets torch.get_num_threads() threads. The status is 1 if a result is wrong or a target is missed.
"""

import argparse
import platform
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.cpu import decode, layer, scaling
from nibblemoe.kernels.cpu import kernel_for
from nibblemoe.measure.shapes import SHAPES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    one = commands.add_parser("layer", help="one layer, beside transformers' bf16 experts")
    one.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    one.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    commands.add_parser("scaling", help="time and scratch memory with ten times the experts or tokens")
    model = commands.add_parser("decode", help="a whole model, beside the bf16 model in transformers")
    model.add_argument("checkpoint", help="written by `nibblemoe quantize`")
    model.add_argument("--baseline", default=decode.GRANITE, help="the 16-bit model that it was made from")
    model.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, for llama.cpp")
    model.add_argument("--llama-bench", default="llama-bench", help="the program")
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
        else:
            missed = decode.run(arguments.checkpoint, arguments.baseline, arguments.gguf, arguments.llama_bench)
    for target in missed:
        print(f"missed: {target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

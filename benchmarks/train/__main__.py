"""LoRA of rank 16 on the experts and the attention of Qwen3-30B-A3B's shape, on the GPU if there is one.

    python -m benchmarks.train [layer] [step] [decode] [--tiny]
    python -m benchmarks.train --quality granite-nvfp4

layer     one layer's forward and backward pass, beside frozen bf16 experts on torch._grouped_mm with the same adapters
step      the time and the peak memory of a whole step of AdamW, with gradient checkpointing
decode    model.generate with an adapter and without
--quality the run of examples/finetune.py on a checkpoint's dequantised weights, with plain PEFT
"""

import argparse

import torch

from benchmarks.train import layer, model, quality

ROWS = {"layer": layer.measure, "step": model.step, "decode": model.decode}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="all three by default")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that it runs")
    parser.add_argument("--quality", metavar="CHECKPOINT")
    options, device = parser.parse_args(arguments), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"rows are {', '.join(ROWS)}, got {', '.join(unknown)}")
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}", flush=True)
    if options.quality:
        print(quality.measure(options.quality))
    for name in options.rows or ([] if options.quality else ROWS):
        for line in ROWS[name](device, options.tiny):
            print(line, flush=True)


if __name__ == "__main__":
    main()

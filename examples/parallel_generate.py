"""Run a whole model with its routed experts spread over the ranks. Each rank reads only its own share of them.

    torchrun --nproc-per-node 4 examples/parallel_generate.py CHECKPOINT "Once upon a time" "The capital of France"

The ranks form a grid with --tensor columns. Each row holds some of the experts, and its columns cut their inner size.
A row continues prompts of its own, or with --replicated all rows continue the same ones.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

import nibblemoe as nm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder or a hub id")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tensor", type=int, default=1, help="ranks that share each expert")
    parser.add_argument("--replicated", action="store_true", help="all ranks work on the same tokens")
    parser.add_argument("--quantize", choices=["nvfp4", "mxfp4"], help="for a 16-bit checkpoint")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    world = int(os.environ["WORLD_SIZE"])
    if options.tensor < 1 or world % options.tensor:
        parser.error(f"--tensor must divide the number of ranks, {world}")

    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (world // options.tensor, options.tensor), mesh_dim_names=("expert", "tensor"))

    shard = [(kind, mesh[kind].get_local_rank(), mesh[kind].size()) for kind in ("expert", "tensor")]
    model = nm.load_model(options.checkpoint, device, quantize=options.quantize, shard=shard)
    nm.parallel.expert_parallel(model, mesh["expert"], replicated=options.replicated)
    nm.parallel.tensor_parallel(model, mesh["tensor"])

    # Every rank must run the model equally often. One that is out of prompts repeats the last, and prints nothing;
    # `synced_gpus` keeps one whose text has ended running until all have.
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    row, rows = (0, 1) if options.replicated else (mesh["expert"].get_local_rank(), mesh["expert"].size())
    prints = dist.get_rank() == row * options.tensor
    for first in range(0, len(options.prompts), rows):
        prompt = options.prompts[min(first + row, len(options.prompts) - 1)]
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(device)
        tokens = model.generate(**inputs, max_new_tokens=options.max_new_tokens, do_sample=False, synced_gpus=True)
        if prints and first + row < len(options.prompts):
            print(f"[{first + row}] {tokenizer.decode(tokens[0], skip_special_tokens=True)}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

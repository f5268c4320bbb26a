"""How fast `load_model` reads a checkpoint that is in the page cache, on the GPU if there is one.

    python -m benchmarks.load [SHAPE ...] [--layers N] [--dense FORMAT] [--profile]

Each checkpoint has random weights, and is written to the temporary folder. It is loaded twice, and the second load is
timed, which leaves out imports and compilation. "tiny" has almost no bytes, and shows the cost of each tensor.
"""

import argparse
import cProfile
import gc
import json
import pstats
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import nibblemoe as nm
from nibblemoe.checkpoint.io.shard import Slot, write_shard
from nibblemoe.checkpoint.io.tensors import DTYPES


def _qwen3(layers: int, experts: int, hidden: int, inner: int, **rest: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "hidden_size": hidden, "moe_intermediate_size": inner}
    return {"model_type": "qwen3_moe", "quantization_config": {"quant_method": "modelopt"}, **sizes, **rest}


CONFIGS = {
    "qwen3-30b": _qwen3(48, 128, 2048, 768, head_dim=128),  # ModelOpt's NVFP4, with four tensors for each matrix
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "tiny": _qwen3(61, 384, 64, 32, vocab_size=256, num_attention_heads=4),
}
SHARD_BYTES, PIECE_BYTES = 5 * 10**9, 1 << 24


def _slot(dtype: str, *shape: int) -> Slot:
    return Slot(dtype, shape, DTYPES[dtype].itemsize)


def _slots(config: transformers.PreTrainedConfig) -> Iterator[tuple[str, Slot]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if ".experts." not in name or name.endswith("bias"):
            yield name, _slot("BF16", *tensor.shape)
        elif config.model_type == "gpt_oss":
            experts, columns, rows = tensor.shape
            yield f"{name}_blocks", _slot("U8", experts, rows, columns // 32, 16)
            yield f"{name}_scales", _slot("U8", experts, rows, columns // 32)
        else:
            owner, _, fused = name.rpartition(".")
            roles = fused.split("_")[:-1]
            rows, columns = tensor.shape[1] // len(roles), tensor.shape[2]
            for module in (f"{owner}.{expert}.{role}_proj" for expert in range(len(tensor)) for role in roles):
                yield f"{module}.weight", _slot("U8", rows, columns // 2)
                yield f"{module}.weight_scale", _slot("F8_E4M3", rows, columns // 16)
                yield f"{module}.weight_scale_2", _slot("F32")
                yield f"{module}.input_scale", _slot("F32")


def _pieces(slots: dict[str, Slot], pools: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, slot in slots.items():
        pool = pools["E8M0" if name.endswith("_scales") else slot.dtype].view(torch.uint8)
        for start in range(0, slot.nbytes, len(pool)):
            yield name, pool[: slot.nbytes - start]


def write_checkpoint(folder: Path, settings: dict[str, Any]) -> tuple[int, int]:
    """Returns the number of tensors and of bytes. They lie in the order in which safetensors would put them."""
    config, generator = transformers.AutoConfig.for_model(**settings), torch.Generator().manual_seed(0)
    config.save_pretrained(folder)
    ranges = {"U8": (0, 256), "F8_E4M3": (0x60, 0x7F), "E8M0": (118, 124)}
    pools = {
        kind: torch.randint(*span, (PIECE_BYTES,), dtype=torch.uint8, generator=generator)
        for kind, span in ranges.items()
    }
    pools["BF16"] = torch.empty(PIECE_BYTES // 2).normal_(std=0.02, generator=generator).bfloat16()
    pools["F32"] = torch.full((1,), 1e-4)
    shards, size = dict[str, dict[str, Slot]](), 0
    for name, slot in _slots(config):
        shards.setdefault(f"model-{size // SHARD_BYTES}.safetensors", {})[name] = slot
        size += slot.nbytes
    for file, slots in shards.items():
        ordered = dict(sorted(slots.items(), key=lambda item: (item[1].dtype, item[0])))
        with (folder / file).open("wb") as stream:
            write_shard(stream, ordered, _pieces(ordered, pools))
    file_of = {name: file for file, slots in shards.items() for name in slots}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return len(file_of), size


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
            tensors, size = write_checkpoint(folder := Path(name), CONFIGS[shape] | {"num_hidden_layers": layers})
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

"""Checkpoints with the shapes of published models and random weights, in the layouts that those are published in."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from nibblemoe.checkpoint.io.shard import Slot, write_shard
from nibblemoe.checkpoint.io.tensors import DTYPES

_KEPT = ["lm_head", "*self_attn*", "*linear_attn*", "*shared_expert*", "*mlp.gate"]
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": _KEPT}


def _qwen3(layers: int, experts: int, hidden: int, inner: int, **rest: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "hidden_size": hidden, "moe_intermediate_size": inner}
    return {"model_type": "qwen3_moe", "quantization_config": _MODELOPT, "norm_topk_prob": True, **sizes, **rest}


CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-30b": _qwen3(48, 128, 2048, 768, head_dim=128),  # four tensors for each matrix
    "granite-routing": _qwen3(24, 32, 2048, 768, head_dim=128, vocab_size=1024),  # Granite's layers and experts
    "qwen3.5-35b": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "quantization_config": _MODELOPT},
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "tiny": _qwen3(61, 384, 64, 32, vocab_size=256, num_attention_heads=4),
}
SHARD_BYTES, POOL_BYTES = 2 * 10**9, 1 << 24


def _slot(dtype: str, *shape: int) -> Slot:
    return Slot(dtype, shape, DTYPES[dtype].itemsize)


def _slots(model: transformers.PreTrainedModel) -> Iterator[tuple[str, Slot]]:
    for name, tensor in model.state_dict().items():
        if ".experts." not in name or name.endswith("bias"):
            yield name, _slot("BF16", *tensor.shape)
        elif model.config.model_type == "gpt_oss":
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


def _pools() -> dict[str, torch.Tensor]:
    """Bytes to fill tensors from, by dtype or by the end of the name.

    A token's embedding outweighs what attention adds, so that different sequences choose different experts.
    """
    generator = torch.Generator().manual_seed(0)
    ranges = {"U8": (0, 256), "F8_E4M3": (0x60, 0x7F), "_scales": (116, 121)}
    pools = {
        kind: torch.randint(*span, (POOL_BYTES,), dtype=torch.uint8, generator=generator)
        for kind, span in ranges.items()
    }
    normal = torch.randn(POOL_BYTES // 2, generator=generator)
    values = {"BF16": normal / 50, "o_proj.weight": normal / 250, "embed_tokens.weight": normal}
    pools |= {kind: each.bfloat16() for kind, each in (values | {"norm.weight": 1 + normal / 10}).items()}
    pools["F32"] = torch.full((POOL_BYTES // 4,), 4e-5)
    return {kind: pool.view(torch.uint8) for kind, pool in pools.items()}


def _pieces(slots: dict[str, Slot], pools: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each starts at another place in its pool, or all routers would be the same."""
    for index, (name, slot) in enumerate(slots.items()):
        pool, left = next((pools[end] for end in pools if name.endswith(end)), pools[slot.dtype]), slot.nbytes
        while left:
            yield name, (piece := pool[(index * 1009 + left // 4099) % 65521 * 4 :][:left])
            left -= len(piece)


def write_checkpoint(folder: Path, shape: str, layers: int | None = None) -> tuple[int, int]:
    """Returns the number of tensors and of bytes. They lie in the order in which safetensors would put them."""
    config = transformers.AutoConfig.for_model(**CONFIGS[shape] | ({"num_hidden_layers": layers} if layers else {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    shards, size, pools = dict[str, dict[str, Slot]](), 0, _pools()
    for name, slot in _slots(model):
        shards.setdefault(f"model-{size // SHARD_BYTES}.safetensors", {})[name] = slot
        size += slot.nbytes

    def write(file: str) -> None:
        ordered = dict(sorted(shards[file].items(), key=lambda item: (item[1].dtype, item[0])))
        with (folder / file).open("wb") as stream:
            write_shard(stream, ordered, _pieces(ordered, pools))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shards))
    file_of = {name: file for file, slots in shards.items() for name in slots}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    return len(file_of), size


def module_bytes(module: torch.nn.Module) -> int:
    """As it was loaded."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

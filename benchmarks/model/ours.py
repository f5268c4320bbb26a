"""`load_model` and `generate`, and the floor: the bytes that a step must read, over the bandwidth."""

import gc
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import nibblemoe as nm
from benchmarks.checkpoints import module_bytes
from benchmarks.model.work import FEW_STEPS, STEPS, Work, generator, seconds, time_calls
from nibblemoe.generation.description import Attention
from nibblemoe.integrations.transformers.describe import describe
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.measure.timing import measure_ceilings


def cache_bytes(model: Any, length: int) -> int:
    """Of one sequence."""
    mixers = [block.mixer for block in describe(model).blocks]
    return sum(
        4 * heads.kv_heads * heads.size * min(length, heads.window or length)
        if isinstance(mixer, Attention)
        else 4 * heads.value_heads * heads.key_size * heads.value_size
        for mixer, heads in ((mixer, mixer.heads) for mixer in mixers)
    )


@torch.no_grad()
def step_bytes(model: Any, work: Work) -> float:
    """Every dense weight but the embedding, the cache, and once each expert that the timed steps choose."""
    sequences, touched = generator(model, work)(FEW_STEPS + STEPS), []

    def count(module: RoutedExperts, arguments: tuple[torch.Tensor, ...]) -> None:
        steps = arguments[1].view(*sequences.shape, -1)[:, -STEPS:].transpose(0, 1).flatten(1).long()
        chosen = steps.new_zeros(STEPS, module.num_experts).scatter_(1, steps, 1)
        touched.append(chosen.float().mean().item() * module_bytes(module))

    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    hooks = [module.register_forward_pre_hook(count) for module in layers]
    model(sequences, use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    dense = module_bytes(model) - sum(map(module_bytes, layers)) - module_bytes(model.get_input_embeddings())
    return dense + sum(touched) + work.batch * cache_bytes(model, work.context + FEW_STEPS + STEPS // 2)


def measure(folder: Path, dense: str | None, works: list[Work]) -> Iterator[tuple[str, dict[str, float]]]:
    """Memory is PyTorch's peak of allocated bytes, over those of the weights and the cache."""
    bandwidth = measure_ceilings(torch.device("cuda")).gigabytes_per_second * 1e9
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, before = time.perf_counter(), torch.cuda.memory_allocated()
    model = nm.load_model(folder, "cuda", dense=dense)
    torch.cuda.synchronize()
    loading, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    first = seconds(lambda: generator(model, works[0])(1))
    yield (
        "load",
        {"gigabytes_a_second": size / 1e9 / loading, "memory": peak / module_bytes(model), "first_token_s": first},
    )
    if (path := nm.decoding_path(model)).name != "fused":
        raise RuntimeError(f"the model is not fused: {path.reason}")
    for work in works:
        torch.cuda.reset_peak_memory_stats()
        result = time_calls(generator(model, work), work.batch)
        needed = module_bytes(model) + work.batch * cache_bytes(model, work.context + FEW_STEPS + STEPS)
        result["memory"] = (torch.cuda.max_memory_allocated() - before) / needed
        yield str(work), result | {"floor": work.batch * bandwidth / step_bytes(model, work)}

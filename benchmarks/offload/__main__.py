"""Offloaded experts on one GPU, each figure beside a ceiling from the same run.

    python -m benchmarks.offload [qwen3] [granite] [gpt-oss]

qwen3     Qwen3-30B's shape: decoding and a prompt with no cache, and decoding with every expert on the card
granite   decoding under routing that Granite chose on real text, with experts of Qwen3-30B's size
gpt-oss   gpt-oss-120b's shape with PyTorch capped at 24 GB. It takes 65 GB of disk and as much memory
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import nibblemoe as nm
from benchmarks.checkpoints import write_checkpoint
from benchmarks.model.work import Work, seconds
from benchmarks.offload import routing
from nibblemoe.integrations.transformers.offload import cache_counts
from nibblemoe.integrations.transformers.paths import forget
from nibblemoe.layers.offloaded import OffloadedExperts, caches_in, share_cache
from nibblemoe.measure.timing import measure_ceilings

FEW = 4  # tokens, of the call whose time is taken off
CAP = 24 * 10**9


class Ceilings(NamedTuple):
    """In GB/s."""

    host: float
    bus: float


class Decoding(NamedTuple):
    tokens_a_second: float
    hit_rate: float
    gigabytes_a_second: float  # of the routed experts, wherever they were

    def __str__(self) -> str:
        return f"{self[0]:.1f} tokens/s, {self[2]:.1f} GB/s routed, {self[1]:.0%} found on the card"


def ceilings() -> Ceilings:
    host, card = torch.ones(2**28, pin_memory=True), torch.empty(2**28, device="cuda")
    copying = min(seconds(lambda: card.copy_(host, non_blocking=True)) for _ in range(3))
    return Ceilings(measure_ceilings(torch.device("cpu")).gigabytes_per_second, host.nbytes / copying / 1e9)


def offloaded(model: Any) -> list[OffloadedExperts]:
    return [module for module in model.modules() if isinstance(module, OffloadedExperts)]


def expert_bytes(model: Any) -> int:
    return sum(store.weights.nbytes for layer in offloaded(model) for store in layer._stores())


def with_cache(model: Any, share: float) -> Any:
    """As `expert_cache=` would load it, without reading it again."""
    forget(model)
    share_cache(offloaded(model), lambda gpu: int(share * expert_bytes(model)))
    return model


def generator(model: Any, prompt: torch.Tensor, sample: bool = True) -> Callable[[int], torch.Tensor]:
    """Sampled tokens are uniform, where a random model's own soon repeat."""
    given = {"input_ids": prompt.cuda(), "attention_mask": torch.ones_like(prompt).cuda(), "do_sample": sample}
    given |= {"temperature": 1e4, "top_k": 0} if sample else {}
    return lambda count: model.generate(**given, max_new_tokens=count, min_new_tokens=count)


def decode(model: Any, generate: Callable[[int], torch.Tensor], steps: int) -> Decoding:
    def call(count: int) -> torch.Tensor:
        generate(FEW)  # so that the prompt finds the same experts in both calls
        before, elapsed = cache_counts(model) or (0, 0), seconds(lambda: generate(count))
        return torch.tensor(
            [elapsed, *(b - a for a, b in zip(before[:2], cache_counts(model) or (0, 0), strict=False))]
        )

    elapsed, pairs, absent = torch.stack([call(FEW + steps) - call(FEW) for _ in range(3)]).median(0).values.tolist()
    each = expert_bytes(model) / max(1, sum(layer.num_experts for layer in offloaded(model)))
    return Decoding(steps / elapsed, 1 - absent / max(pairs, 1), pairs * each / elapsed / 1e9)


def prefill(model: Any, tokens: int) -> float:
    generate = generator(model, Work(1, tokens).prompts())
    generate(1)
    return statistics.median(seconds(lambda: generate(1)) for _ in range(3))


def qwen3(folder: Path, most: Ceilings) -> Iterator[str]:
    model, prompt = nm.load_model(folder, "cuda", experts_device="cpu", expert_cache=0), Work(1, 2).prompts()
    bare = decode(model, generator(model, prompt), 32)
    yield f"no cache: {bare}; {bare[2] / most.host:.0%} of the host's bandwidth, {bare[2] / most.bus:.0%} of the bus's"
    rate = expert_bytes(model) / (elapsed := prefill(model, 4096)) / 1e9
    yield f"a prompt of 4096: {4096 / elapsed:.0f} tokens/s, {rate:.1f} GB/s; {rate / most.bus:.0%} of the bus's"
    results = [decode(each, generator(each, prompt), 128) for each in (with_cache(model, 1), nm.load_model(folder, 0))]
    yield f"all resident: {results[0]}; {results[0][0] / results[1][0]:.0%} of {results[1][0]:.1f} without offload"


def granite(folder: Path, most: Ceilings) -> Iterator[str]:
    model, trace = nm.load_model(folder, "cuda", experts_device="cpu", expert_cache=0), routing.recorded()
    routing.script(model, trace)
    generate, speeds = generator(model, torch.zeros((1, 1), dtype=torch.int64), sample=False), []
    for name, share in ("no cache", 0), ("a third resident", 1 / 3), ("two thirds", 2 / 3):
        speeds.append(decode(with_cache(model, share), generate, len(trace) - FEW))
        yield f"{name}: {speeds[-1]}; {speeds[-1][0] / speeds[0][0]:.2f} times the first"
    if generate(len(trace))[0].tolist() != list(range(len(trace) + 1)):
        raise RuntimeError("the model has left its script")


def gpt_oss(folder: Path, most: Ceilings) -> Iterator[str]:
    torch.cuda.set_per_process_memory_fraction(min(1.0, CAP / torch.cuda.mem_get_info()[1]))
    torch.cuda.reset_peak_memory_stats()
    start, model = time.perf_counter(), nm.load_model(folder, "cuda", experts_device="cpu", expert_cache="auto")
    pool = sum(cache.nbytes for cache in caches_in(model.modules()))
    yield f"loaded in {time.perf_counter() - start:.0f} s; {pool / 1e9:.1f} of {expert_bytes(model) / 1e9:.1f} GB held"
    model.get_input_embeddings().weight.mul_(routing.LOUD)  # so that each token takes other experts
    yield f"uniform routing: {decode(model, generator(model, Work(1, 2).prompts()), 48)}"
    yield f"a prompt of 4096: {4096 / prefill(model, 4096):.0f} tokens/s"
    yield f"peak: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB reserved"
    torch.cuda.set_per_process_memory_fraction(1.0)


ROWS = {"qwen3": ("qwen3-30b", qwen3), "granite": ("granite-routing", granite), "gpt-oss": ("gpt-oss-120b", gpt_oss)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="all three by default")
    parser.add_argument("--checkpoints", type=Path, help="keep them in this folder, and use those that it has")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"rows are {', '.join(ROWS)}, got {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    most = ceilings()
    print(f"{torch.cuda.get_device_name()}: the host reads {most.host:.0f} GB/s, and the bus carries {most.bus:.0f}")
    for name in options.rows or ROWS:
        shape, measure = ROWS[name]
        with tempfile.TemporaryDirectory() as temporary:
            if not (folder := (options.checkpoints or Path(temporary)) / shape).exists():
                write_checkpoint(folder, shape)
            for line in measure(folder, most):
                print(f"{name}, {line}", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()

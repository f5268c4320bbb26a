"""Qwen3-30B-A3B's shape with random weights through `model.generate`, beside the memory's bandwidth."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import PreTrainedModel

from benchmarks.checkpoints import module_bytes, write_checkpoint
from benchmarks.cpu.decode import PROMPT_TOKENS, decoding, load, prefill
from benchmarks.cpu.harness import print_heading, print_row

_STEPS, _TARGET = 24, 0.65


def _step_bytes(model: PreTrainedModel) -> float:
    """Every weight but the embedding and the experts that a token does not choose."""
    experts, config = sum(module_bytes(layer.mlp.experts) for layer in model.model.layers), model.config
    unread = experts * (1 - config.num_experts_per_tok / config.num_experts) + module_bytes(
        model.get_input_embeddings()
    )
    return module_bytes(model) - unread


def _bandwidth(memory: torch.Tensor) -> float:
    """The best of five sums."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        memory.sum()
        times.append(time.perf_counter() - start)
    return memory.nbytes / min(times)


def measure(model: PreTrainedModel, rounds: int) -> list[str]:
    """Print the table, and return the targets that were missed."""
    memory = torch.ones(2**29)
    decoding(model, 2)
    turns = [(decoding(model, _STEPS), _bandwidth(memory)) for _ in range(rounds)]
    rate, bandwidth = (statistics.median(each) for each in zip(*turns, strict=True))
    share = rate * _step_bytes(model) / bandwidth
    print_heading("Decode, tokens/s", "GB a step", "Of the memory's bandwidth", f"Prefill of {PROMPT_TOKENS}, tokens/s")
    prompts = statistics.median(prefill(model) for _ in range(rounds))
    print_row(
        f"{rate:.1f}", f"{_step_bytes(model) / 1e9:.2f}", f"{share:.0%} of {bandwidth / 1e9:.1f}", f"{prompts:.0f}"
    )
    return [f"{_TARGET:.0%} of the memory's bandwidth"] * (share < _TARGET)


def run(layers: int | None, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), "qwen3-30b", layers)
        model = load(folder)
    return measure(model, rounds)

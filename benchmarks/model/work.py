"""What every contender does, and how it is timed."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

STEPS, FEW_STEPS, REPEATS = 128, 8, 3


class Work(NamedTuple):
    batch: int
    context: int

    def __str__(self) -> str:
        return f"batch {self.batch}, context {self.context}"

    def prompts(self) -> torch.Tensor:
        return torch.randint(100_000, self, generator=torch.Generator().manual_seed(0))


HEADLINE, LONG, BATCH = Work(1, 256), Work(1, 4096), Work(8, 256)


def seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_calls(generate: Callable[[int], object], batch: int) -> dict[str, float]:
    """`generate(n)` is one whole greedy call for n new tokens. Decoding is the difference between two of them."""

    def median(count: int) -> float:
        return statistics.median(seconds(lambda: generate(count)) for _ in range(REPEATS))

    generate(FEW_STEPS + STEPS)
    whole, few, first = median(FEW_STEPS + STEPS), median(FEW_STEPS), median(1)
    return {
        "tokens_a_second": batch * STEPS / (whole - few),
        "whole_call": batch * (FEW_STEPS + STEPS) / whole,
        "prefill_ms": 1e3 * first,
    }


def generator(model: torch.nn.Module, work: Work) -> Callable[[int], torch.Tensor]:
    tokens = work.prompts().cuda()
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "do_sample": False}
    return lambda count: model.generate(**given, max_new_tokens=count, min_new_tokens=count)

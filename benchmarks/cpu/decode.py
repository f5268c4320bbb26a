"""Granite through `model.generate`, in turns with llama.cpp and with transformers in bf16."""

import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import nibblemoe as nm
from benchmarks.cpu import llama
from benchmarks.cpu.harness import SETTINGS, Setting, print_heading, print_row

NEW_TOKENS, PROMPT_TOKENS = 64, 512
# The options of `load_model`, what is in Q4_0 in the peer's file, and the speed-ups wanted in decoding and prefill.
ROWS = {
    "default": ({}, "experts", (1.1, 2.2)),
    "w4i8": ({"precision": "w4i8"}, "experts", (1.0, 0)),
    'w4i8, dense="nvfp4"': ({"precision": "w4i8", "dense": "nvfp4", "method": "search"}, "throughout", (1.1, 2.2)),
}
_MOST_SLOWING = 3


class _Clock(list):
    """A streamer for `generate`, which is handed the prompt and then each new token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def load(checkpoint: str, **options: str) -> PreTrainedModel:
    model = nm.load_model(checkpoint, **options)
    if (path := nm.decoding_path(model)).name != "fused":
        raise SystemExit(f"{checkpoint} does not take the fused step: {path.reason}")
    return model


def _times(model: PreTrainedModel, prompt_tokens: int, new_tokens: int) -> list[float]:
    """From the call to each new token. The prompt is random, as llama.cpp's is."""
    prompt = torch.randint(model.config.vocab_size, (1, prompt_tokens), generator=torch.Generator().manual_seed(0))
    given = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    clock, start = _Clock(), time.perf_counter()
    model.generate(prompt, **given, do_sample=False, streamer=clock)
    return [each - start for each in clock[1:]]


def decoding(model: PreTrainedModel, steps: int = NEW_TOKENS) -> float:
    times = _times(model, 1, steps + 1)
    return steps / (times[-1] - times[0])


def prefill(model: PreTrainedModel) -> float:
    return PROMPT_TOKENS / _times(model, PROMPT_TOKENS, 1)[0]


def _rates(model: PreTrainedModel) -> tuple[float, float]:
    return decoding(model), prefill(model)


def beside_llama(checkpoint: str, rounds: int) -> list[str]:
    """Print the table, and return the targets that were missed."""
    contenders = {name: partial(_rates, load(checkpoint, **options)) for name, (options, *_) in ROWS.items()}
    for measure in contenders.values():
        measure()
    contenders |= {peer: partial(llama.rates, peer, NEW_TOKENS, PROMPT_TOKENS) for _, peer, _ in ROWS.values()}
    turns = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    print_heading("nibblemoe", "llama.cpp's Q4_0", "Work", "Ours, tokens/s", "Theirs", "Speed-up", "Range")
    missed = []
    for name, (_, peer, targets) in ROWS.items():
        for index, work in enumerate(("decode", "prefill")):
            ours, theirs = (statistics.median(turn[each][index] for turn in turns) for each in (name, peer))
            gains = [turn[name][index] / turn[peer][index] for turn in turns]
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            print_row(name, peer, work, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", spread)
            missed += [f"a speed-up of {targets[index]} in {work}, {name}"] * (ours < targets[index] * theirs)
    return missed


def beside_transformers(checkpoint: str, rounds: int) -> list[str]:
    """Decoding, in the peer's fastest setting."""
    ours, theirs = load(checkpoint), AutoModelForCausalLM.from_pretrained(llama.GRANITE, dtype=torch.bfloat16)

    def rate(setting: Setting, steps: int) -> float:
        theirs.set_experts_implementation(setting.experts)
        with setting.applied():
            return decoding(theirs, steps)

    rate(SETTINGS[0], 16)  # which brings most weights into memory
    fastest = max(SETTINGS, key=partial(rate, steps=8))
    turns = [(decoding(ours), rate(fastest, NEW_TOKENS)) for _ in range(rounds)]
    rates = [statistics.median(each) for each in zip(*turns, strict=True)]
    print_heading("Setting", "Ours, tokens/s", "Theirs", "Speed-up")
    print_row(fastest, *(f"{each:.1f}" for each in rates), f"{rates[0] / rates[1]:.2f}")
    return []


def with_a_core_busy(checkpoint: str, rounds: int) -> list[str]:
    """Another process spins. That takes a core only if PyTorch has a thread for each."""
    model, turns = load(checkpoint), []
    for _ in range(rounds):
        alone = decoding(model)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                turns.append((alone, decoding(model)))
            finally:
                other.kill()
    alone, busy = (statistics.median(each) for each in zip(*turns, strict=True))
    print_heading("A step alone, ms", "With a core busy", "Ratio")
    print_row(f"{1e3 / alone:.1f}", f"{1e3 / busy:.1f}", f"{alone / busy:.2f}")
    return [f"a step at most {_MOST_SLOWING} times as long"] * (alone > _MOST_SLOWING * busy)

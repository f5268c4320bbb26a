"""Greedy decoding of one sequence: the FP4 model, the bf16 model in each of its settings, and llama.cpp."""

import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.cpu.harness import SETTINGS, Setting, print_heading, print_row
from nibblemoe.integrations import load_model
from nibblemoe.integrations.transformers.cpu_linear import CpuLinear

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The history of the printing press begins"
NEW_TOKENS, ROUNDS, TARGET = 32, 3, 1.7
OURS = "nibblemoe"


class _Clock:
    """A streamer for `generate`, which is handed the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def run(checkpoint: str, baseline: str, ggufs: Sequence[Path], llama_bench: str) -> list[str]:
    """Print the table, and return the targets that were missed."""
    tokenizer = AutoTokenizer.from_pretrained(baseline)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ours, theirs = load_model(checkpoint), AutoModelForCausalLM.from_pretrained(baseline, dtype=torch.bfloat16)
    ours_plain, texts = load_model(checkpoint), {}
    for module in ours_plain.modules():
        if type(module) is CpuLinear:
            module.__class__ = torch.nn.Linear

    def generate(name: str, model: PreTrainedModel) -> float:
        """Tokens a second, from the median step after the prompt's."""
        clock, lengths = _Clock(), {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
        texts[name] = tokenizer.decode(model.generate(**prompt, **lengths, do_sample=False, streamer=clock)[0])
        return 1 / torch.tensor(clock.times[1:], dtype=torch.float64).diff().median().item()

    def generate_in(setting: Setting) -> float:
        theirs.set_experts_implementation(setting.experts)
        with setting.applied():
            return generate(str(setting), theirs)

    peers = {f"transformers, bf16, {setting}": partial(generate_in, setting) for setting in SETTINGS}
    others = {f"{OURS}, with PyTorch's dense layers": partial(generate, "plain", ours_plain)}
    others |= {f"llama.cpp, {path.name}": partial(_llama_rate, llama_bench, path) for path in ggufs}
    contenders = {OURS: partial(generate, OURS, ours)} | peers | others
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    fastest = max(rates[name] for name in peers)
    print_heading("Model", "Tokens a second", "Speed-up over the fastest bf16")
    for name, rate in rates.items():
        print_row(name, f"{rate:.1f}", f"{rate / fastest:.2f}")
    print(f"\nFP4:  {texts[OURS]!r}\nbf16: {texts[str(SETTINGS[0])]!r}")
    return [f"a speed-up of {TARGET}"] if rates[OURS] < TARGET * fastest else []


def _llama_rate(program: str, gguf: Path) -> float:
    options = f"-p 0 -n {NEW_TOKENS} -r 3 -ngl 0 -t {torch.get_num_threads()} -o json".split()
    done = subprocess.run([program, "-m", gguf, *options], capture_output=True, text=True, check=True)
    return statistics.median(json.loads(done.stdout)[0]["samples_ts"])

"""The plug-in beside stock vLLM, in an installation that has both: python -m benchmarks.engines [SHAPE ...]

Each contender is vLLM's offline engine, compiled and in CUDA graphs, on the same random checkpoint. As many as fit the
card start together, and they are timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks.checkpoints import write_checkpoint

# The plug-in's precision, or else vLLM's backend.
OURS, STOCK = {"plug-in": "w4a16", "plug-in w4a8": "w4a8"}, ("auto", "marlin")
BATCHES, PROMPT, STEPS, FEW_STEPS, PREFILL = (1, 16, 128), 64, 128, 8, 8192
CACHE_BYTES, OTHER_BYTES = 3 << 30, 3 << 30  # of an engine, beside its weights
ROUNDS = 16  # of timing, at most
SPREAD, BURST = 0.02, 0.1  # how near a time's repeat must come; and how much faster a lone call on a cool card can be
TOLERANCE = 0.25  # of the spread of a prompt's log-probabilities. Deep random models amplify any rounding


class Inspector:
    """It joins vLLM's worker."""

    def uses_nibblemoe(self) -> bool:
        return any(hasattr(module, "nibblemoe") for module in self.get_model().modules())


def start(name: str, folder: Path, options: dict):
    os.environ |= {"NIBBLEMOE_VLLM": str(int(name in OURS)), "NIBBLEMOE_VLLM_PRECISION": OURS.get(name, "w4a16")}
    from vllm import LLM

    settings = {
        "moe_backend": "auto" if name in OURS else name, "worker_extension_cls": "benchmarks.engines.Inspector",
        "max_model_len": PREFILL + 16, "max_num_seqs": max(BATCHES), "max_num_batched_tokens": PREFILL,
        "gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": CACHE_BYTES,  # so that engines can share the card
        "skip_tokenizer_init": True, "enable_prefix_caching": False,
    }  # fmt: skip
    engine = LLM(str(folder), **settings | options)
    if engine.collective_rpc("uses_nibblemoe")[0] != (name in OURS):
        raise RuntimeError(f"{name} runs the wrong experts: is nibblemoe installed, and not only on the path?")
    return engine


def _repeated(times: list[float], within: float) -> float | None:
    """The fastest time that another call came near, unless some call was far faster still."""
    near = (first for first, second in pairwise(sorted(times)) if second - first <= within)
    return next((each for each in near if each <= (1 + BURST) * min(times)), None)


def steady_seconds(long: Callable[[], float], short: Callable[[], float] = lambda: 0.0) -> float:
    """The long call's time less the short one's, once both repeat.

    Requests reach the engine in other groups each time, and a backend may compile for each size that it meets.
    """
    longs, shorts = [long(), long()], [short(), short()]
    while len(longs) < ROUNDS:
        longs.append(long())
        shorts.append(short())
        whole, start = (_repeated(times, SPREAD * (min(longs) - min(shorts))) for times in (longs, shorts))
        if whole is not None and start is not None:
            return whole - start
    raise RuntimeError(f"the times did not settle in {ROUNDS} rounds: {longs} and {shorts}")


def measure(engine) -> dict:
    """Tokens a second, and the log-probabilities of one prompt. Decoding is the difference between two calls."""
    from vllm import SamplingParams

    def generate(batch: int, length: int, tokens: int, **more):
        prompts = torch.randint(100_000, (batch, length), generator=torch.Generator().manual_seed(batch)).tolist()
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more)
        began, given = time.perf_counter(), [{"prompt_token_ids": prompt} for prompt in prompts]
        return engine.generate(given, sampling, use_tqdm=False), time.perf_counter() - began

    def timer(*sizes: int) -> Callable[[], float]:
        return lambda: generate(*sizes)[1]

    speeds = {}
    for batch in BATCHES:
        elapsed = steady_seconds(timer(batch, PROMPT, FEW_STEPS + STEPS), timer(batch, PROMPT, FEW_STEPS))
        speeds[f"Decode, batch {batch}"] = batch * STEPS / elapsed
    speeds[f"Prefill of {PREFILL}"] = PREFILL / steady_seconds(timer(1, PREFILL, 1))
    rows = generate(1, 2048, 1, prompt_logprobs=0)[0][0].prompt_logprobs[1:]
    last = {answer.outputs[0].token_ids[-1] for answer in generate(max(BATCHES), PROMPT, FEW_STEPS)[0]}
    return {"speeds": speeds, "logprobs": [next(iter(row.values())).logprob for row in rows], "different": len(last)}


def contend(name: str, folder: Path, options: dict, started, timing) -> None:
    """In a process of its own. A failure leaves no result."""
    try:
        engine = start(name, folder, options)
    finally:
        started.wait()
    with timing:
        try:
            (folder / f"{name}.result").write_text(json.dumps(measure(engine)))
        except Exception:
            traceback.print_exc()
        engine.llm_engine.engine_core.shutdown()


def compare(folder: Path, size: int, names: list[str], options: dict) -> dict[str, dict]:
    processes = multiprocessing.get_context("spawn")
    together = max(1, torch.cuda.mem_get_info()[0] // (size + CACHE_BYTES + OTHER_BYTES))
    for group in (names[first : first + together] for first in range(0, len(names), together)):
        turns = processes.Barrier(len(group)), processes.Lock()
        workers = [processes.Process(target=contend, args=(name, folder, options, *turns)) for name in group]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return {name: json.loads(file.read_text()) for name in names if (file := folder / f"{name}.result").exists()}


def report(results: dict[str, dict]) -> bool:
    """Prints the table. True if all agree with the first stock engine, and no batch collapses onto a few experts."""
    stock, ours = ([name for name in names if name in results] for names in (STOCK, OURS))
    print("| Tokens a second |", *(f"{name} |" for name in results), *(f"Speed-up of {name} |" for name in ours))
    for work in results[stock[0]]["speeds"]:
        speeds = {name: result["speeds"][work] for name, result in results.items()}
        ratios = (speeds[name] / max(map(speeds.get, stock)) for name in ours)
        print(f"| {work} |", *(f"{each:,.0f} |" for each in speeds.values()), *(f"{each:.2f} |" for each in ratios))
    logprobs = {name: torch.tensor(result["logprobs"]) for name, result in results.items()}
    errors = {name: (each - logprobs[stock[0]]).abs().median() / each.std() for name, each in logprobs.items()}
    print(f"Log-probabilities beside {stock[0]}'s:", *(f"{name} {error:.3f};" for name, error in errors.items()))
    different = min(result["different"] for result in results.values())
    print(f"Different tokens among {max(BATCHES)} sequences, at least: {different}")
    return all(error < TOLERANCE for error in errors.values()) and different >= max(BATCHES) // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", default=["qwen3-30b", "gpt-oss-120b"])
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--without", nargs="+", choices=[*OURS, *STOCK], default=[])
    parser.add_argument("--options", type=json.loads, default={}, help="JSON for every engine's LLM(...)")
    given, faults = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    names = [name for name in (*OURS, *STOCK) if name not in given.without]
    for shape in given.shapes:
        with tempfile.TemporaryDirectory() as folder:
            results = compare(
                Path(folder), write_checkpoint(Path(folder), shape, given.layers)[1], names, given.options
            )
        print(f"\n{shape}, {given.layers or 'all'} layers, on {torch.cuda.get_device_name()}")
        faults += [f"{name} failed on {shape}" for name in names if name not in results]
        if results.keys() & STOCK and not report(results):
            faults.append(f"the engines disagree or collapse on {shape}")
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()

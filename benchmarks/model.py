"""A whole model on one GPU: Qwen3-30B-A3B's configuration with random weights, packed and in bf16.

    python -m benchmarks.model [--layers N] [--skip RIVAL ...] [--output FILE]

The bf16 model holds the packed one's weights, dequantised, and runs with each of transformers' own experts
implementations. Each contender has a process. They compile and are checked side by side on two layers, and are then
timed one after another.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from benchmarks.results import save
from nibblemoe import Fp4Experts
from nibblemoe.integrations.transformers.decode import GraphDecoder
from nibblemoe.integrations.transformers.experts import find_experts, replace_experts
from nibblemoe.measure.inputs import random_weights
from nibblemoe.measure.shapes import Shape

DEVICE = "cuda"
QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
LAYERS, PROMPT, NEW_TOKENS, PREFILL, REPEATS = 48, 128, 128, 4096, 3
OURS, REFERENCE = "nibblemoe", "eager"
# eager waits for the GPU and cannot be captured. batched_mm would copy 309 GB of weights for each layer of a prefill.
DECODERS, PREFILLERS = (OURS, "grouped_mm", "batched_mm"), (OURS, "grouped_mm", "eager")
CONTENDERS = tuple(dict.fromkeys(DECODERS + PREFILLERS))
CHECKED_STEPS, TOLERANCE = 32, 0.03  # for the best quarter of the rows, since in bf16 near-ties in a router change many


@torch.no_grad()
def build(contender: str, layers: int) -> transformers.PreTrainedModel:
    """The modules that `load_model` would give, filled on the device. Every contender gets the same values."""
    config = transformers.Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=layers)
    implementation = "eager" if contender == OURS else contender
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )
    paths = list(find_experts(model))
    if contender == OURS:
        for path in paths:
            replace_experts(model, path)
    model.to_empty(device=DEVICE).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    generator = torch.Generator(DEVICE).manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(1)
        elif parameter.ndim == 2:
            parameter.normal_(std=1 if "embed_tokens" in name else parameter.shape[1] ** -0.5, generator=generator)
    shape = Shape(config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok)
    for seed, path in enumerate(paths):
        weights, experts = random_weights(shape, DEVICE, seed), model.get_submodule(path)
        if contender == OURS:
            experts.packed = Fp4Experts(**weights.arguments())
        else:
            stacks = zip(
                (*experts.gate_up_proj.chunk(2, 1), experts.down_proj),
                (weights.gate, weights.up, weights.down),
                strict=True,
            )
            for stack, weight in stacks:
                stack.copy_(weight.dequantize())
    return model


def _tokens(count: int) -> torch.Tensor:
    return torch.randint(QWEN3_30B["vocab_size"], (1, count), generator=torch.Generator().manual_seed(0)).to(DEVICE)


@torch.no_grad()
def check(contender: str) -> dict[str, torch.Tensor]:
    """Logits by each route that will be timed, on two layers. The reference runs without a cache."""
    model, tokens, logits = build(contender, 2), _tokens(PROMPT + CHECKED_STEPS), {}
    if contender in PREFILLERS:
        logits["prefill"] = model(_tokens(PREFILL), logits_to_keep=CHECKED_STEPS).logits[0]
    if contender == REFERENCE:
        logits["graph"] = logits["compiled"] = model(tokens, use_cache=False, logits_to_keep=CHECKED_STEPS).logits[0]
    for route in ("graph", "compiled") if contender in DECODERS else ():
        decoder = GraphDecoder(model, PROMPT + NEW_TOKENS, compile=route == "compiled")
        decoder.prefill(tokens[:, :PROMPT])
        logits[route] = torch.cat([decoder.step(token).clone() for token in tokens[:, PROMPT:].split(1, 1)])
    return {route: rows.float().cpu() for route, rows in logits.items()}


def _seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _tokens_a_second(model: transformers.PreTrainedModel, compile: bool) -> float:
    """Greedy decoding, with each token read by the host as a stream would."""
    decoder = GraphDecoder(model, PROMPT + NEW_TOKENS, compile=compile)

    def once() -> float:
        token = decoder.prefill(_tokens(PROMPT)).argmax(-1, keepdim=True)

        def decode(token: torch.Tensor = token) -> None:
            for _ in range(NEW_TOKENS):
                token = decoder.step(token).argmax(-1, keepdim=True)
                token.item()

        return NEW_TOKENS / _seconds(decode)

    return statistics.median(once() for _ in range(REPEATS))


@torch.no_grad()
def measure(contender: str, layers: int) -> dict[str, float]:
    """Memory is PyTorch's peak of allocated bytes while decoding, weights included."""
    model, result = build(contender, layers), {}
    torch.cuda.reset_peak_memory_stats()
    if contender in DECODERS:
        result |= {route: _tokens_a_second(model, route == "compiled") for route in ("graph", "compiled")}
        result["gigabytes"] = torch.cuda.max_memory_allocated() / 1e9
    if contender in PREFILLERS:
        tokens = _tokens(PREFILL)
        times = [_seconds(lambda: model(tokens, logits_to_keep=1)) for _ in range(REPEATS)]
        result["prefill_ms"] = 1e3 * statistics.median(times)
    return result


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def processes(names: Iterable[str]) -> Iterator[dict[str, Executor]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for name in names}


def errors(workers: dict[str, Executor]) -> dict[str, float]:
    """Each contender's largest error from the reference, over its routes."""
    pending = {name: worker.submit(check, name) for name, worker in workers.items()}
    logits = {name: future.result() for name, future in pending.items()}
    for worker in workers.values():
        worker.submit(release).result()

    def error(rows: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return ((rows - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.25)

    return {
        name: torch.stack([error(rows, logits[REFERENCE][route]) for route, rows in routes.items()]).max().item()
        for name, routes in logits.items()
    }


def timings(workers: dict[str, Executor], layers: int) -> Iterator[tuple[str, dict[str, float]]]:
    for name, worker in workers.items():
        yield name, worker.submit(measure, name, layers).result()
        worker.submit(release).result()


def table(results: dict[str, dict[str, float]]) -> str:
    """With our gain over the best of the others: above 1 is better in every row."""
    rows = [
        ("Decode, graph (tokens/s)", "graph", max),
        ("Decode, compiled and graph (tokens/s)", "compiled", max),
        ("Memory while decoding (GB)", "gigabytes", min),
        (f"Prefill of {PREFILL} tokens (ms)", "prefill_ms", min),
    ]
    lines = [["", *results, "speed-up"], ["---"] * (len(results) + 2)]
    for title, key, best in rows:
        cells = [f"{result[key]:.1f}" if key in result else "" for result in results.values()]
        rival = best(result[key] for name, result in results.items() if name != OURS and key in result)
        gain = results[OURS][key] / rival if best is max else rival / results[OURS][key]
        lines.append([title, *cells, f"{gain:.2f}" + " times less" * (key == "gigabytes")])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LAYERS, help=f"all {LAYERS} need 65 GB of GPU memory")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    parser.add_argument(
        "--skip", nargs="*", default=[], choices=["batched_mm", "eager"], help="rivals to leave untimed"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    timed, results = [name for name in CONTENDERS if name not in arguments.skip], {}
    with processes(dict.fromkeys([*timed, REFERENCE])) as workers:
        checked = errors(workers)
        print(f"errors from the reference: {checked}", file=sys.stderr, flush=True)
        if not all(error <= TOLERANCE for error in checked.values()):
            sys.exit(f"an error is over {TOLERANCE}")
        for name, result in timings({name: workers[name] for name in timed}, arguments.layers):
            results[name] = result | {"error": checked[name]}
            print(name, results[name], file=sys.stderr, flush=True)
            if arguments.output:
                save({"machine": machine, "layers": arguments.layers, "results": results}, arguments.output)
        print(f"{machine}, {arguments.layers} layers\n\n{table(results)}", flush=True)


if __name__ == "__main__":
    main()

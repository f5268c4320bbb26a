"""The peers. Each runs in a process of its own: `prepare` may overlap with other work, and `measure` must not."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.model.work import FEW_STEPS, STEPS, Work, generator, time_calls

PEERS = {
    "vllm": ("vLLM", "auto"),
    "vllm-marlin": ("vLLM", "marlin"),
    "transformers": ("transformers, bf16", "grouped_mm"),
    "transformers-graph": ("transformers, bf16", "grouped_mm"),
}


def prepare(peer: str, folder: Path, works: list[Work], options: str) -> None:
    if peer.startswith("vllm"):
        _engine(folder, PEERS[peer][1], max(work.context for work in works), options)
    elif peer == "transformers-graph":
        _graph(_bfloat16(folder, PEERS[peer][1], layers=2), works[0])(2)  # all layers share what this compiles


def measure(peer: str, folder: Path, works: list[Work], options: str) -> dict[str, dict[str, float]]:
    if peer.startswith("vllm"):
        engine = _engine(folder, PEERS[peer][1], max(work.context for work in works), options)
        results = {str(work): time_calls(_offline(engine, work), work.batch) for work in works}
        engine.llm_engine.engine_core.shutdown()
        return results
    model, call = _bfloat16(folder, PEERS[peer][1]), _graph if peer == "transformers-graph" else generator
    return {str(works[0]): time_calls(call(model, works[0]), works[0].batch)}


@cache
def _engine(folder: Path, backend: str, context: int, options: str) -> Any:
    """The offline engine, compiled and in CUDA graphs, without our plug-in."""
    os.environ["NIBBLEMOE_VLLM"] = "0"
    from vllm import LLM

    sizes = {"max_model_len": context + FEW_STEPS + STEPS, "max_num_seqs": 8, "max_num_batched_tokens": 2 * context}
    memory = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 1 << 30}  # so that engines can share the card
    settings = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "moe_backend": backend}
    return LLM(str(folder), **sizes | memory | settings | json.loads(options))


def _offline(engine: Any, work: Work) -> Any:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt} for prompt in work.prompts().tolist()]
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return lambda count: engine.generate(prompts, SamplingParams(max_tokens=count, **greedy), use_tqdm=False)


def _bfloat16(folder: Path, experts: str, layers: int | None = None) -> Any:
    """The same shape with transformers' own random weights."""
    config = transformers.AutoConfig.from_pretrained(folder, **{"num_hidden_layers": layers} if layers else {})
    del config.quantization_config
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=experts
        )
    return model.eval().requires_grad_(False)


def _graph(model: Any, work: Work) -> Any:
    """transformers' code at its fastest: each layer compiled, and the whole step in a CUDA graph."""
    from nibblemoe.integrations.transformers.captured import GraphDecoder

    decoder = GraphDecoder(model, work.context + FEW_STEPS + STEPS, compile=True, batch=work.batch)
    tokens = work.prompts().cuda()

    def generate(count: int) -> None:
        logits = decoder.prefill(tokens)
        for _ in range(count - 1):
            logits = decoder.step(logits.argmax(-1, keepdim=True))

    return generate

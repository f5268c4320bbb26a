"""How far the contenders of `decode` are from the original Granite in float32, on the prose of docs/quantize.md."""

from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.cpu import llama
from benchmarks.cpu.decode import ROWS, load
from benchmarks.cpu.harness import print_heading, print_row
from nibblemoe.measure.quality import cut_windows, score

TOKENS, WINDOW = 2048, 512


def prose() -> list[torch.Tensor]:
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions")).split())
    return cut_windows(AutoTokenizer.from_pretrained(llama.GRANITE).encode(text)[:TOKENS], WINDOW)


def run(checkpoint: str) -> list[str]:
    """Print the table, and return the targets that were missed."""
    baseline = _in_float32(windows := prose())
    contenders = {name: _stepped(checkpoint, options, windows) for name, (options, *_) in ROWS.items()}
    contenders |= {f"llama.cpp, Q4_0 {peer}": llama.logits(llama.built(peer), windows) for _, peer, _ in ROWS.values()}
    print_heading("Model", "Perplexity", "KL", "Top-1")
    found = {}
    for name, logits in contenders.items():
        found[name] = each = score(windows, logits, baseline)
        print_row(name, f"{each.perplexity:.2f}", f"{each.kl_divergence:.4f}", f"{each.top1_agreement:.1%}")
    return [
        f"no higher KL than llama.cpp's, {name}"
        for name, (_, peer, _) in ROWS.items()
        if found[name].kl_divergence > found[f"llama.cpp, Q4_0 {peer}"].kl_divergence
    ]


def _in_float32(windows: Sequence[torch.Tensor]) -> torch.Tensor:
    """One layer is widened at a time, which halves the memory."""
    model = AutoModelForCausalLM.from_pretrained(llama.GRANITE, dtype=torch.bfloat16)
    for module in model.lm_head, model.model.embed_tokens, model.model.norm:
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.bfloat16() and None)
    return model(torch.stack(windows), use_cache=False).logits


def _stepped(checkpoint: str, options: dict[str, str], windows: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    model = load(checkpoint, **options)
    for window in windows:
        yield _forced(model, window)


def _forced(model: PreTrainedModel, window: torch.Tensor) -> torch.Tensor:
    """The logits [T, V] of `generate`, which is made to write the window."""

    def force(sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.fill_(0).index_fill_(1, window[sequences.shape[1] % len(window)], 1)

    kept = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    return torch.cat(
        model.generate(window[None, :1], max_new_tokens=len(window), logits_processor=[force], **kept).logits
    )

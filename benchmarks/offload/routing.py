"""Routing that Granite chose on real text, and a model that repeats it.

    python -m benchmarks.offload.routing granite-nvfp4      records it again

Random routers choose the same experts at every step, or any with equal odds. Neither says what a cache is worth.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch

import nibblemoe as nm
from nibblemoe.integrations.transformers.experts import RoutedExperts

FILE = Path(__file__).with_name("granite_routing.npy")  # bits [tokens, layers, experts]
TOPICS, TOKENS = ("assignment", "exceptions", "objects", "execmodel"), 96  # of Python's own help, and of each
LOUD = 1e4  # a token's embedding, beside which the layers add nothing


@torch.no_grad()
def chosen(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Booleans [tokens, layers, experts], for one sequence."""
    found, layers = [], [module for module in model.modules() if isinstance(module, RoutedExperts)]

    def note(module: RoutedExperts, arguments: tuple[torch.Tensor, ...]) -> None:
        found.append(torch.zeros(len(tokens), module.num_experts).scatter_(1, arguments[1].long().cpu(), 1).bool())

    hooks = [module.register_forward_pre_hook(note) for module in layers]
    model(tokens[None].to(model.device), use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1)


def recorded() -> torch.Tensor:
    return torch.from_numpy(numpy.unpackbits(numpy.load(FILE), -1)).bool()


@torch.no_grad()
def script(model: Any, routing: torch.Tensor) -> None:
    """Token t is then followed by t + 1, and its embedding tells each router the experts that `routing[t]` has."""
    (tokens, layers, experts), table, head = routing.shape, model.model.embed_tokens.weight, model.lm_head.weight
    names = torch.randn(tokens, table.shape[1] - layers * experts, generator=torch.Generator().manual_seed(0))
    table[:tokens] = LOUD * torch.cat([routing.flatten(1), names], 1)
    head.zero_()[1 : tokens + 1, layers * experts :] = names
    for index, layer in enumerate(model.model.layers):
        layer.mlp.gate.weight.zero_()[:, index * experts : (index + 1) * experts] = torch.eye(experts)
    if not torch.equal(chosen(model, torch.arange(tokens)), routing):
        raise RuntimeError("the model does not repeat the routing")


def main(checkpoint: str) -> None:
    from transformers import AutoTokenizer

    model, tokenizer = nm.load_model(checkpoint), AutoTokenizer.from_pretrained(checkpoint)
    texts = (torch.tensor(tokenizer(topics[topic]).input_ids[:TOKENS]) for topic in TOPICS)
    numpy.save(FILE, numpy.packbits(torch.cat([chosen(model, tokens) for tokens in texts]).numpy(), -1))


if __name__ == "__main__":
    main(*sys.argv[1:])

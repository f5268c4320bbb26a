"""Before its first use, the fused step must agree with the family's own code.

Each half of each layer starts from that code's input and takes that code's experts, since a near-tie in one router
makes whole outputs differ. Some tokens run as a prompt and the rest as steps.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from nibblemoe.generation.decoder import Prompt
from nibblemoe.generation.fused.blocks import Pass
from nibblemoe.generation.fused.decoder import FusedDecoder
from nibblemoe.integrations.transformers.describe import NotFused
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.lora.guards import wraps_experts
from nibblemoe.kernels.block import Input

_POSITIONS = 0, 1, 2, 7, 60, 500, 501, 3000  # far apart, so that RoPE's slow pairs count too
_PROMPT = 6
_TOLERANCE = 0.05  # of what a half adds, for the median token. 16-bit rounding gives about 0.01
_SAME_EXPERTS = 0.75  # of the choices of all the routers


class _Tap(nn.Module):
    """Notes the arguments of a module."""

    def __init__(self, module: nn.Module, seen: list[Any]):
        super().__init__()
        self.module, self.seen = module, seen

    def forward(self, *arguments: torch.Tensor) -> Any:
        self.seen.append(arguments)
        return self.module(*arguments)


def _tapped(module: Any, seen: dict[str, list[Any]]) -> Any:
    """A replica on the same weights. The model itself is not touched, since other threads may be running it."""
    replica, children = object.__new__(type(module)), {}
    for name, child in module._modules.items():
        routed = isinstance(child, RoutedExperts) or wraps_experts(child)
        if routed or name.endswith("_layernorm") or (name == "norm" and "layers" in module._modules):
            children[name] = _Tap(child, seen["experts" if routed else "stream"])
        else:
            children[name] = _tapped(child, seen) if child is not None and child._modules else child
    vars(replica).update(vars(module), _modules=children)
    return replica


def trial_prompt(decoder: FusedDecoder) -> Prompt:
    table = decoder.description.embedding
    tokens = torch.randint(len(table), (1, len(_POSITIONS)), generator=torch.Generator().manual_seed(0), device="cpu")
    return Prompt.of(tokens.to(table.device))._replace(positions=torch.tensor([_POSITIONS], device=table.device))


@torch.no_grad()
def verify(model: PreTrainedModel, decoder: FusedDecoder) -> None:
    """With a decoder for one sequence."""
    prompt, seen = trial_prompt(decoder), defaultdict[str, list[Any]](list)
    given = {"position_ids": prompt.positions, "attention_mask": torch.ones_like(prompt.tokens), "use_cache": False}
    with torch.autocast(prompt.tokens.device.type, enabled=False):
        logits = _tapped(model, seen)(prompt.tokens, **given).logits[0]
    streams = [arguments[0][0] for arguments in seen["stream"]]
    errors, agreement = defaultdict(list), list[torch.Tensor]()
    decoder.reset(prompt)
    decoder.caches.reserve(len(_POSITIONS))
    for part in slice(_PROMPT), *(slice(token, token + 1) for token in range(_PROMPT, len(_POSITIONS))):
        stepping, last = part.start is not None, slice(part.stop - 1, part.stop)
        if stepping:
            decoder.end_prompt(prompt.positions[:, part] - 1)
        with decoder.stepping() if stepping else nullcontext():
            run = decoder.new_pass(stepping)
            x = run.embed(prompt.tokens[:, part].clone(), None if stepping else prompt.positions[:, part].clone()).x
            results: list[Any] = [("embedding", x, streams[0][part], None)]
            results += _halves(run, [stream[part].clone() for stream in streams], seen["experts"], part, agreement)
            ours = run.logits(Input(streams[-1][last].clone(), torch.zeros_like(x[:1])))
        for name, *compared in [*results, ("head", ours, logits[last], None)]:
            errors[name, stepping].append(_error(*compared))
        decoder.caches.length = part.stop
    decoder.release()
    worst = torch.stack([torch.cat(each).quantile(0.5, interpolation="lower") for each in errors.values()]).tolist()
    for (name, _), error in zip(errors, worst, strict=True):
        if not error <= _TOLERANCE:
            raise NotFused(f"the fused step differs from its own code by {error:.0%} in {name}")
    if agreement and torch.cat(agreement).mean() < _SAME_EXPERTS:
        raise NotFused("the fused step's routers choose other experts than its own")


def _halves(
    run: Pass, streams: list[torch.Tensor], routings: list[Any], part: slice, agreement: list[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    """Names, each with our result, theirs, and the input that is part of both."""
    theirs = iter(routings)
    weights: Any
    for index, block in enumerate(run.description.blocks):
        before, between, after = streams[2 * index : 2 * index + 3]
        mixed = run.mix(index, Input(before))
        yield f"the attention of layer {index}", run.total(mixed), between, before
        _, ids, weights = next(theirs) if block.routed else [None] * 3
        routing = None if ids is None else [ids[part].int()]
        stream = mixed._replace(x=between, delta=torch.zeros_like(between))
        yield f"the MLP of layer {index}", run.total(run.feed_forward(block, stream, routing)), after, between
        if routing:
            yield f"the router of layer {index}", routing[1], weights[part], None
            agreement.append((routing[2][:, :, None] == routing[0][:, None]).any(2).flatten().float())


def _error(ours: torch.Tensor, theirs: torch.Tensor, before: torch.Tensor | None) -> torch.Tensor:
    """For each token. The residual sum's own rounding is allowed for."""
    distance, size = (ours.float() - theirs).norm(dim=1), theirs.float().norm(dim=1)
    if before is not None:
        distance, size = distance - torch.finfo(before.dtype).eps * size, (theirs.float() - before).norm(dim=1)
    return distance / size.clamp(min=1e-30)

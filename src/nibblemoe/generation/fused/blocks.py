"""A description's kernels, in order. A step of a few sequences takes eight launches a layer, the experts' included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nibblemoe.generation.description import Attention, Block, DeltaNet, Description, Linear
from nibblemoe.generation.fused.cache import AttentionCache, Caches, DeltaCache
from nibblemoe.kernels.block import START, Dense, Fp4Dense, Input
from nibblemoe.kernels.gpu.decode import attention, deltanet, deltanet_prompt, fp4_gemv, gemv, prompt, rows
from nibblemoe.kernels.gpu.runtime.launch import Launch, Launcher
from nibblemoe.kernels.tuning.decode import MOST_TOKENS
from nibblemoe.ops import rms_norm, route


class Projected(NamedTuple):
    residual: torch.Tensor  # the input's sum
    finished: torch.Tensor  # the rows that were multiplied, if they were to be kept
    outs: list[torch.Tensor]


@dataclass
class Pass:
    """Some new tokens of each sequence, as rows [B T, ...], on their way through the blocks."""

    description: Description
    device: Launcher
    caches: Caches
    stepping: bool  # one token each, whose place only the device knows
    cos_sin: torch.Tensor = None  # type: ignore[assignment]

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> Input:
        model, table = self.description, self.description.embedding
        x = table.new_empty((tokens.numel(), table.shape[1]))
        self.cos_sin = x.new_empty((len(x), 2 * len(model.frequencies)), dtype=torch.float32)
        given = tokens, positions, self.caches.progress if self.stepping else None
        self._run(
            rows.embed(table, model.frequencies, model.embedding_multiplier, model.amplitude, *given, x, self.cos_sin)
        )
        return Input(x)

    def all_blocks(self, stream: Input) -> Input:
        for index, block in enumerate(self.description.blocks):
            stream = self.feed_forward(block, self.mix(index, stream))
        return stream

    def mix(self, index: int, stream: Input) -> Input:
        block = self.description.blocks[index]
        mixer = block.mixer
        x, _, outs = self.project(stream._replace(norm=block.mixer_norm), mixer.inputs)
        mixed = self._attend(index, mixer, outs) if isinstance(mixer, Attention) else self._recur(index, mixer, outs)
        (delta,) = self.project(Input(mixed), [mixer.output]).outs
        return Input(x, delta, multiplier=self.description.residual_multiplier)

    def feed_forward(self, block: Block, stream: Input, routing: list[torch.Tensor] | None = None) -> Input:
        """For checks, `routing` may hold the experts to take. It then gains their weights, and the router's choice."""
        routed, mlp, deltas, gate = block.routed, block.mlp, [], None
        layers = [*([routed.router] if routed else []), *(mlp.inputs if mlp else [])]
        x, normed, outs = self.project(stream._replace(norm=block.mlp_norm), layers, wide=int(bool(routed)), keep=True)
        if mlp:
            first, up, *rest = outs[bool(routed) :]
            deltas = self.project(Input(first, up, activation=mlp.activation), [mlp.output]).outs
            gate = rest[0] if rest else None
        if routed:
            ids, weights = route(outs[0], routed.top_k, **routed.rule)
            if routing:
                own, (ids, weights) = ids, route(outs[0], routed.top_k, **routed.rule, ids=routing[0])
                routing += [weights, own]
            deltas = [routed.experts(normed, ids, weights), *deltas]
        shared = deltas[1] if deltas[1:] else None
        return Input(x, deltas[0], shared, gate, self.description.residual_multiplier)

    def logits(self, stream: Input) -> torch.Tensor:
        """Float32 [B, V], from each sequence's last token."""
        model, batch = self.description, len(self.caches.progress)
        given = stream._replace(norm=model.norm)
        if len(stream.x) > batch:
            tensors = {name: each for name, each in given._asdict().items() if isinstance(each, torch.Tensor)}
            last: dict[str, Any] = {
                name: each.unflatten(0, (batch, -1))[:, -1].clone() for name, each in tensors.items()
            }
            given = given._replace(**last)
        logits = self.project(given, [model.head], wide=1, few=batch <= MOST_TOKENS).outs[0].float()
        return logits if model.logits_divisor == 1 else logits.div_(model.logits_divisor)

    def total(self, stream: Input) -> torch.Tensor:
        """The residual stream, summed."""
        return self.project(stream, []).residual

    def project(
        self, given: Input, layers: Sequence[Linear], *, wide: int = 0, keep: bool = False,
        few: bool | None = None,
    ) -> Projected:  # fmt: skip
        """Multiply by several layers, in as few launches as their formats allow.

        Args:
            wide: How many of them, from the first, may give float32.
            keep: Give the finished rows too.
            few: Use GEMVs. By default, a step of few sequences does.
        """
        x, gpu, groups = given.x, self.device.gpu, defaultdict[object, list[Any]](list)
        few = self.stepping and len(x) <= MOST_TOKENS if few is None else few
        stored = [layer.stored if few else None for layer in layers]
        outs = [
            None
            if weights is None
            else x.new_empty((len(x), layer.rows), dtype=torch.float32 if index < wide else None)
            for index, (layer, weights) in enumerate(zip(layers, stored, strict=True))
        ]
        for weights, out in zip(stored, outs, strict=True):
            if weights is not None and out is not None:
                groups[fp4_gemv.kind(weights, out) if isinstance(weights, Fp4Dense) else Dense].append((weights, out))
        dense = groups.pop(Dense, [])
        fused = bool(dense) and len(x) == 1
        residual = torch.empty_like(x) if given.delta is not None and given.activation is None else None
        finished = torch.empty_like(x) if given.unfinished and (keep or not fused or len(dense) < len(layers)) else None
        ready = x if finished is None else finished
        if fused:
            self._run(gemv.multiply(gpu, given, residual, finished, dense))
        else:
            self._run(*[] if finished is None else [rows.finish(given, residual, finished)])
            self._run(*[gemv.multiply(gpu, Input(ready), None, None, dense)] if dense else [])
        self._run(*(fp4_gemv.multiply(gpu, ready, group) for group in groups.values()))
        done = [layer.call(ready) if out is None else out for layer, out in zip(layers, outs, strict=True)]
        return Projected(x if residual is None else residual, ready, done)

    def _attend(self, index: int, mixer: Attention, qkv: list[torch.Tensor]) -> torch.Tensor:
        heads, caches = mixer.heads, self.caches
        out = qkv[0].new_empty((len(qkv[0]), heads.heads * heads.size))
        given, cache = (self.device.gpu, heads, tuple(qkv), mixer.weights, self.cos_sin), caches.layers[index]
        assert isinstance(cache, AttentionCache)
        if self.stepping:
            self._run(*attention.step(*given, caches.table[index], caches.progress, out))
        else:
            self._run(*prompt.prompt(*given, cache.rows, cache.base, caches.length, caches.progress, out))
        return out

    def _recur(self, index: int, mixer: DeltaNet, projected: list[torch.Tensor]) -> torch.Tensor:
        (qkv, z, b, a), (*weights, gain), heads, caches = projected, mixer.weights, mixer.heads, self.caches
        out, cache = torch.empty_like(z), caches.layers[index]
        if self.stepping:
            self._run(deltanet.step(heads, tuple(projected), mixer.weights, caches.table[index], caches.progress, out))
            return out
        assert isinstance(cache, DeltaCache)
        history, tokens = cache.inputs(caches.length), len(qkv) // len(cache.states)
        given = heads, (qkv, b, a), tuple(weights), history, cache.states, caches.length, caches.progress
        self._run(*deltanet_prompt.prompt(*given, out))
        latest = torch.cat([history, qkv.unflatten(0, (-1, tokens))[:, -heads.taps :]], 1)[:, -heads.taps :]
        slots = torch.arange((end := caches.length + tokens) - heads.taps, end, device=qkv.device)
        cache.set_inputs(latest * (slots >= caches.progress[:, START, None])[:, :, None], end)
        return rms_norm(out.view(-1, heads.value_size), gain, heads.eps).view(z.shape) * functional.silu(z)

    def _run(self, *launches: Launch) -> None:
        if launches:
            self.device.run(list(launches))

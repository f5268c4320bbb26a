"""The fused decoder on a GPU. A step of a few sequences takes eight launches a layer, the experts' included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from nibblemoe.generation import graph
from nibblemoe.generation.decoder import Prompt
from nibblemoe.generation.description import Attention, DeltaNet, Description, Linear
from nibblemoe.generation.fused.blocks import Pass, Projected
from nibblemoe.generation.fused.cache import DeltaCache
from nibblemoe.generation.fused.decoder import FusedDecoder
from nibblemoe.kernels.block import LENGTH, START, Dense, Fp4Dense, Input
from nibblemoe.kernels.gpu.decode import attention, deltanet, deltanet_prompt, fp4_gemv, gemv, prompt, rows
from nibblemoe.kernels.gpu.lora.step import expand_launch
from nibblemoe.kernels.gpu.runtime import launch
from nibblemoe.kernels.gpu.runtime.launch import Launch, Launcher
from nibblemoe.kernels.tuning.decode import MOST_TOKENS
from nibblemoe.layers.offloaded import caches_in
from nibblemoe.ops import rms_norm

_MOST_REPLAYED = 1024  # tokens of a batch's prompts. With more, the host launches kernels faster than they run


class GpuDecoder(FusedDecoder):
    def __init__(self, description: Description, batch: int):
        super().__init__(description, batch)
        self.device = launch.launcher(description.embedding.get_device())
        self._scratch = graph.Scratch(description.embedding.device)
        self._prompts: dict[int, tuple[torch.Tensor, Callable[[], Input]]] = {}  # by length: tokens over positions

    def new_pass(self, stepping: bool) -> Pass:
        return GpuPass(self.description, self.caches, stepping, device=self.device)

    def stepping(self) -> AbstractContextManager[None]:
        """Where every kernel of a step is ours, each starts while the one before it runs."""
        model = self.description
        linears = [model.head, *(linear for block in model.blocks for linear in block.linears())]
        ours = len(self.tokens) <= MOST_TOKENS and all(linear.stored for linear in linears)
        return launch.chained() if ours else nullcontext()

    def compile_for(self, *prompts: Prompt) -> None:
        """Every kernel that these prompts and their steps need, side by side."""
        found: dict[object, Launch] = {}
        with launch.collecting(found):
            for given in prompts:
                size = min(given.tokens.shape[1], self._chunk())
                inputs = self.tokens.new_zeros((2, len(self.tokens), self._padded(size) or size))
                self.reset(Prompt.of(given.tokens))
                self.caches.reserve(inputs.shape[2])
                self.new_pass(stepping=False).logits(self._prompt(inputs))
            self._step()
        self.device.prepare(found.values())

    def _capture(self) -> Callable[[], torch.Tensor]:
        return graph.capture(self._step, self.tokens.device, self._scratch)

    def _padded(self, tokens: int) -> int | None:
        """The length of the graph for a short prompt: 16, 32, 48, 64, 96 and so on. A recurrence takes no padding."""
        size = tokens + -tokens % max(16, 1 << max((tokens - 1).bit_length() - 2, 0))
        rows = size * len(self.tokens)
        return size if self.forgets_steps and rows <= _MOST_REPLAYED and not self._streams(rows) else None

    def _streams(self, rows: int) -> bool:
        """Whether the host must copy offloaded experts ahead of so many tokens."""
        routed = (block.routed for block in self.description.blocks if block.routed)
        return any(cache.streams(rows * each.top_k) for each in routed for cache in caches_in([each.experts]))

    def _run_chunk(self, run: Pass, tokens: torch.Tensor, positions: torch.Tensor, later: int) -> Input:
        """Padding repeats the last token. Nothing sees its keys, and the next tokens overwrite them."""
        self._progress[:, LENGTH] = self.caches.length
        if (size := self._padded(count := tokens.shape[1])) is None:
            return super()._run_chunk(run, tokens, positions, later)
        self.caches.reserve(size, later)
        inputs, replay = self._prompts.get(size) or self._capture_prompt(size)
        inputs[:, :, :count] = given = torch.stack([tokens, positions])
        inputs[:, :, count:] = given[:, :, -1:]
        return run.rows_at(replay(), count - 1)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _capture_prompt(self, size: int) -> tuple[torch.Tensor, Callable[[], Input]]:
        inputs = self.tokens.new_zeros((2, len(self.tokens), size))
        self._prompts[size] = inputs, graph.capture(partial(self._prompt, inputs), inputs.device, self._scratch)
        return self._prompts[size]

    def _prompt(self, inputs: torch.Tensor) -> Input:
        run = self.new_pass(stepping=False)
        return run.all_blocks(run.embed(*inputs))

    def _step(self) -> torch.Tensor:
        with self.stepping():
            run = self.new_pass(stepping=True)
            return run.logits(run.all_blocks(run.embed(self.tokens, None)))


@dataclass(kw_only=True)
class GpuPass(Pass):
    device: Launcher

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> Input:
        model, table = self.description, self.description.embedding
        x = table.new_empty((tokens.numel(), table.shape[1]))
        self.cos_sin = x.new_empty((len(x), 2 * len(model.frequencies)), dtype=torch.float32)
        given = tokens, positions, self.caches.progress if self.stepping else None
        self._run(
            rows.embed(table, model.frequencies, model.embedding_multiplier, model.amplitude, *given, x, self.cos_sin)
        )
        return Input(x)

    def project(
        self, given: Input, layers: Sequence[Linear], *, wide: int = 0, keep: bool = False,
        few: bool | None = None,
    ) -> Projected:  # fmt: skip
        x, gpu, groups = given.x, self.device.gpu, defaultdict[object, list[Any]](list)
        few = self.stepping and len(x) <= MOST_TOKENS if few is None else few
        updates = {index: each.update for index, each in enumerate(layers) if few and each.stored and each.update}
        count, layers = len(layers), [*layers, *(update.a for update in updates.values())]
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
        if updates:
            parts = zip(done[count:], updates.items(), strict=True)
            self._run(expand_launch([(thin, each.b, each.scale, done[index]) for thin, (index, each) in parts]))
        return Projected(x if residual is None else residual, ready, done[:count])

    def _attend(self, index: int, mixer: Attention, qkv: list[torch.Tensor]) -> torch.Tensor:
        heads, caches = mixer.heads, self.caches
        out = qkv[0].new_empty((len(qkv[0]), heads.heads * heads.size))
        given = heads, tuple(qkv), mixer.weights, self.cos_sin, caches.table[index], caches.progress, out
        self._run(*(attention.step if self.stepping else prompt.prompt)(self.device.gpu, *given))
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

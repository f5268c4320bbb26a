"""The fused decoder on a CPU. A prompt runs job by job, and a step is one `Program`, on one team of threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from nibblemoe.generation.decoder import Prompt
from nibblemoe.generation.description import Attention, DeltaNet, Description, Linear, Routed
from nibblemoe.generation.fused.blocks import Pass, Projected
from nibblemoe.generation.fused.decoder import FusedDecoder
from nibblemoe.kernels.block import Dense, Fp4Dense, Input
from nibblemoe.kernels.cpu.batch import Batch
from nibblemoe.kernels.cpu.choice import block_kernel, step_kernel
from nibblemoe.kernels.cpu.decode import launches
from nibblemoe.kernels.cpu.decode.jobs import Place
from nibblemoe.kernels.cpu.queue import Program, Queue
from nibblemoe.kernels.cpu.stages import expert_stages, linear_stage
from nibblemoe.layers.experts import Fp4Experts

_TOKENS_AT_ONCE = 1024  # enough to hide the dequantisation of each expert, in tens of megabytes of scratch


def unsuited(model: Description) -> str:
    """Why the CPU's kernels cannot run it, if they cannot."""
    if not block_kernel("team.run"):
        return "the CPU's kernels are not in use"
    if others := {each.dtype for each in _read_as_stored(model) if each is not None} - set(launches.KINDS):
        return f"on a CPU the fused step takes bfloat16 and float32, not {others.pop()}"
    sizes = {block.mixer.heads.size for block in model.blocks if isinstance(block.mixer, Attention)}
    return next((f"its heads have {size} columns, not a multiple of 16" for size in sizes if size % 16), "")


def _read_as_stored(model: Description) -> Iterator[torch.Tensor | None]:
    yield from (model.embedding, model.frequencies, model.norm.gain)
    for block in model.blocks:
        yield from (block.mixer_norm.gain, block.mlp_norm.gain, *block.mixer.weights)
        yield block.routed.rule["bias"] if block.routed else None
    for linear in model.head, *(each for block in model.blocks for each in block.linears()):
        if isinstance(stored := linear.stored, Dense):
            yield from (stored.bias, stored.weights if stored.scales is None else None)


class CpuDecoder(FusedDecoder):
    _threads = 0  # that the step was recorded for

    def prepare(self, prompt: Prompt) -> None:
        if self._threads != torch.get_num_threads():
            self._replay = None
        super().prepare(prompt)

    def new_pass(self, stepping: bool) -> Pass:
        return CpuPass(self.description, self.caches, stepping, queue=Queue())

    def _capture(self) -> Callable[[], torch.Tensor]:
        run = CpuPass(self.description, self.caches, stepping=True, queue=(program := Program()))
        logits, self._threads = run.logits(run.all_blocks(run.embed(self.tokens, None))), program.threads

        def replay() -> torch.Tensor:
            program.run()
            return logits

        return replay

    def _chunk(self) -> int:
        return min(super()._chunk(), max(_TOKENS_AT_ONCE // len(self.tokens), 1))


@dataclass(kw_only=True)
class CpuPass(Pass):
    """Its rows are float32. Whatever is not compiled goes through `queue.call`, so that a program repeats it."""

    queue: Queue
    _batches: dict[tuple[object, int], Batch] = field(default_factory=dict)  # of FP4 linear layers, by kernel and rows

    def embed(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> Input:
        model = self.description
        given = model.embedding, model.frequencies, model.embedding_multiplier, model.amplitude
        positions = None if positions is None else positions.long()
        x, self.cos_sin = launches.embed(self.queue, *given, tokens.long(), positions, self.caches.progress)
        return Input(x)

    def all_blocks(self, stream: Input) -> Input:
        """Past the last block's cache, only each sequence's last token matters."""
        *others, last = self.description.blocks
        for index, block in enumerate(others):
            stream = self.feed_forward(block, self.mix(index, stream))
        return self.feed_forward(last, self._last_tokens(self.mix(len(others), stream)))

    def project(
        self, given: Input, layers: Sequence[Linear], *, wide: int = 0, keep: bool = False, few: bool | None = None
    ) -> Projected:
        queue, outs = self.queue, dict[int, torch.Tensor]()
        given = given._replace(x=given.x.float(), delta=None if given.delta is None else given.delta.float())
        residual, x = launches.finish(queue, given, self._dtype)
        in_fp4: dict[tuple[str, str], dict[int, Fp4Dense]] = {}
        for index, layer in enumerate(layers):
            if isinstance(stored := layer.stored, Fp4Dense):
                in_fp4.setdefault((stored.spec.format, stored.spec.precision), {})[index] = stored
            elif stored:
                outs[index] = launches.multiply(queue, x, stored, beside=bool(outs), may_round=self._may_round)
            else:
                outs[index] = self._uncompiled(layer.call, layer.rows, x)
        for (format, precision), group in in_fp4.items():
            kernel = step_kernel(format, precision, len(x))
            if (key := (kernel, len(x))) not in self._batches:
                self._batches[key] = Batch(queue, kernel, 1, x.new_zeros((len(x), 1), dtype=torch.int64))
            gemms = [(linear_stage(stored.spec), stored.packed) for stored in group.values()]
            outs |= zip(group, self._batches[key].first_gemms(gemms, x, self._narrow), strict=True)
        return Projected(residual, x, [outs[index] for index in range(len(layers))])

    def _route(self, routed: Routed, logits: torch.Tensor, ids: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
        return launches.route(self.queue, logits, routed.top_k, ids, **routed.rule)

    def _experts(self, routed: Routed, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if type(experts := routed.experts) is not Fp4Experts:
            return self._uncompiled(experts, x.shape[1], x, ids, weights)
        layer = experts._spec
        tokens = None if layer.batch_invariant else ids.numel() / layer.experts
        kernel = step_kernel(layer.format, layer.precision, tokens)
        batch, (first, second) = Batch(self.queue, kernel, layer.experts, ids, weights), expert_stages(layer)
        (inner,) = batch.first_gemms([(first, experts._up.packed)], x, self._narrow)
        return batch.second_gemm(second, experts._down.packed, inner, self._may_round)

    def _attend(self, index: int, mixer: Attention, qkv: list[torch.Tensor]) -> torch.Tensor:
        return launches.attend(self.queue, mixer.heads, qkv, mixer.weights, self.cos_sin, self._place(index, qkv[0]))

    def _recur(self, index: int, mixer: DeltaNet, projected: list[torch.Tensor]) -> torch.Tensor:
        return launches.recur(self.queue, mixer.heads, projected, mixer.weights, self._place(index, projected[0]))

    def _call(self, function: Callable[[], object]) -> None:
        self.queue.call(function)

    def _place(self, index: int, rows: torch.Tensor) -> Place:
        caches, batch = self.caches, len(self.caches.progress)
        past = -1 if self.stepping else caches.length
        return Place(caches.table[index], launches.KINDS[self._dtype], caches.progress, batch, len(rows) // batch, past)

    def _uncompiled(self, layer: Callable[..., torch.Tensor], columns: int, *given: torch.Tensor) -> torch.Tensor:
        out = self.queue.empty(torch.float32, len(given[0]), columns)
        self._call(partial(_fill, out, layer, self._dtype, *given))
        return out

    @property
    def _dtype(self) -> torch.dtype:
        return self.description.embedding.dtype

    @property
    def _narrow(self) -> bool:
        return self._dtype == torch.bfloat16

    @cached_property
    def _may_round(self) -> bool:
        """The loops that this allows depend on the batch."""
        layers = (block.routed.experts for block in self.description.blocks if block.routed)
        return self._narrow and not any(each.batch_invariant for each in layers)


@torch.no_grad()
def _fill(
    out: torch.Tensor, layer: Callable[..., torch.Tensor], dtype: torch.dtype, x: torch.Tensor, *others: torch.Tensor
) -> None:
    out.copy_(layer(x.to(dtype), *others))

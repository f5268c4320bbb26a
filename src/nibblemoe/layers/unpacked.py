"""Routed experts that a mixed checkpoint leaves in FP8 or wider. They run as stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.kernels.spec import MAX_TOP_K, Unpacked, UnpackedSpec
from nibblemoe.layers.protocol import Experts, Whole
from nibblemoe.ops.experts import check_device
from nibblemoe.ops.staged import Staged
from nibblemoe.ops.unpacked import in_stages, unpacked_experts

_ROLES = {"up": ("gate", "up"), "down": ("down",)}  # of each GEMM's matrices


@dataclass(frozen=True)
class Matrix:
    """One of an expert's matrices [N, K], with its bias, and for FP8 the scale of its input, which is only kept."""

    weight: Fp8Matrix | torch.Tensor
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None

    def window(self, rows: range, columns: range) -> Matrix:
        weight, index = self.weight, (slice(rows.start, rows.stop), slice(columns.start, columns.stop))
        weight = weight.part(rows, columns) if isinstance(weight, Fp8Matrix) else weight[index]
        return Matrix(weight, None if self.bias is None else self.bias[index[0]], self.input_scale)


def narrow_matrices(matrices: Mapping[str, Matrix], inner: range) -> dict[str, Matrix]:
    """These rows of gate and up, and these columns of down."""
    hidden = range(matrices["down"].weight.shape[0])
    return {role: each.window(*(inner, hidden)[:: -1 if role == "down" else 1]) for role, each in matrices.items()}


class UnpackedExperts(Experts):
    """It is called like `Fp4Experts`. It rounds no activation, whatever `precision` says, and follows no cast."""

    def __init__(self, experts: Iterable[Mapping[str, Matrix]], whole: Whole, device: torch.device):
        """Each of `experts` has its "gate" (if there is one), "up" and "down"."""
        super().__init__()
        check_device("w4a16", device)
        self._whole, self._blocks = whole, dict[str, tuple[int, int]]()
        extras: dict[str, list[Matrix]] = {}
        for expert, matrices in enumerate(experts):
            for role, matrix in matrices.items():
                extras.setdefault(role, []).append(self._write(expert, role, matrix, device))
        for name, roles in _ROLES.items():
            self._register_extras(name, {role: extras[role] for role in roles if role in extras}, device)
        activation = Activation.checked(self.activation, self.limit, whole.options["alpha"], gated=whole.gated)
        blocks = (self._blocks.get(name, (0, 0))[1] for name in _ROLES)
        self._spec_text = UnpackedSpec(activation, self.weight_on_input, self.batch_invariant, *blocks).to_text()

    @property
    def device(self) -> torch.device:
        return self._stack("up").weights.device

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        return unpacked_experts(x, topk_ids, topk_weights, self._stack("up"), self._stack("down"), self._spec_text)

    def warmup(self, max_tokens: int, top_k: int | None = None, *, dtype: torch.dtype = torch.bfloat16) -> None:
        """By calls of a doubling number of tokens, which name no expert."""
        if self.device.type != "cuda":
            return
        x = torch.zeros(max_tokens, self.hidden_size, dtype=dtype, device=self.device)
        for k in range(1, min(MAX_TOP_K, self._whole.routed_experts) + 1) if top_k is None else [top_k]:
            for tokens in {min(1 << power, max_tokens) for power in range(max_tokens.bit_length() + 1)}:
                for ids in (x.new_full((tokens, k), -1, dtype=each) for each in (torch.int32, torch.int64)):
                    for weights in torch.float32, dtype:
                        self(x[:tokens], ids, ids.to(weights))

    def expert(self, index: int) -> dict[str, Matrix]:
        """Its matrices, as they were read."""
        matrices = {}
        for role in ("gate", "up", "down")[not self._whole.gated :]:
            name, rows = self._place(role)
            weights, scales, bias = (None if each is None else each[index, rows] for each in self._stack(name))
            assert weights is not None
            weight: Fp8Matrix | torch.Tensor = weights
            if scales is not None:
                block = self._blocks[role]
                weight = Fp8Matrix(weights.view(torch.float8_e4m3fn), scales[:: block[0]], block)
            input_scales = getattr(self, f"{role}_input_scales")
            matrices[role] = Matrix(weight, bias, None if input_scales is None else input_scales[index])
        return matrices

    def extra_repr(self) -> str:
        return f"{self.format}, experts={self.num_experts}, hidden={self.hidden_size}, inner={self.inner_size}"

    def _staged(self) -> Staged:
        return in_stages(UnpackedSpec.from_text(self._spec_text), self._stack("up"), self._stack("down"))

    def _stack(self, name: str) -> Unpacked:
        return Unpacked(*(getattr(self, f"{name}_{field}") for field in Unpacked._fields))

    def _place(self, role: str) -> tuple[str, slice]:
        """A matrix's GEMM, and its rows there."""
        inner = self.inner_size
        return {"gate": ("up", slice(inner)), "up": ("up", slice(-inner, None)), "down": ("down", slice(None))}[role]

    def _write(self, expert: int, role: str, matrix: Matrix, device: torch.device) -> Matrix:
        """Copy the weights in, and give back the rest."""
        (name, rows), weight = self._place(role), matrix.weight
        values = weight.codes.view(torch.uint8) if isinstance(weight, Fp8Matrix) else weight
        if not hasattr(self, f"{name}_weights"):
            shape = self.num_experts, len(values) * (1 + (name == "up" and self._whole.gated)), values.shape[1]
            self.register_buffer(f"{name}_weights", values.new_empty(shape, device=device))
        stack = self.get_buffer(f"{name}_weights")
        if torch.promote_types(stack.dtype, values.dtype) != stack.dtype:  # so that no matrix is rounded
            setattr(self, f"{name}_weights", stack := stack.float())
        stack[expert, rows] = values
        stub = replace(weight, codes=weight.codes.to("meta")) if isinstance(weight, Fp8Matrix) else weight.to("meta")
        return replace(matrix, weight=stub)

    def _register_extras(self, name: str, roles: Mapping[str, list[Matrix]], device: torch.device) -> None:
        """The kernels take a scale for each row, under the largest block of columns that suits every matrix."""
        fp8 = {role: [each.weight for each in own if isinstance(each.weight, Fp8Matrix)] for role, own in roles.items()}
        scales, biases = [], []
        for role, own in roles.items():
            if fp8[role]:
                width = _common_block([each for same in fp8.values() for each in same], 1)
                self._blocks[role] = _common_block(fp8[role], 0), width
                scales.append(torch.stack([each.scales_under((1, width)) for each in fp8[role]]))
            zeros = torch.zeros(own[0].weight.shape[0], dtype=torch.float32, device="cpu")
            biases.append(torch.stack([zeros if each.bias is None else each.bias.cpu().float() for each in own]))
            given = [each.input_scale for each in own if each.input_scale is not None]
            input_scales = torch.stack(given).to(device) if len(given) == len(own) else None
            self.register_buffer(f"{role}_input_scales", input_scales)
        biased = any(each.bias is not None for own in roles.values() for each in own)
        self.register_buffer(f"{name}_scales", torch.cat(scales, 1).to(device) if scales else None)
        self.register_buffer(f"{name}_bias", torch.cat(biases, 1).to(device) if biased else None)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = fn(self._stack("up").weights.new_empty(0)).device
        check_device("w4a16", device)
        return super()._apply(lambda tensor: tensor.to(device), recurse)


def _common_block(matrices: list[Fp8Matrix], axis: int) -> int:
    size = matrices[0].shape[axis]
    return math.gcd(*(each.block[axis] for each in matrices if each.block[axis] < size)) or size

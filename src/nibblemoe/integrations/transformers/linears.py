"""The modules that take the place of a quantised `nn.Linear` or `nn.Embedding`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from nibblemoe.checkpoint.errors import blaming
from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.checkpoint.schemes import Tensors
from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.kernels.block import Dense
from nibblemoe.layers import stored_form
from nibblemoe.layers.checks import LINEAR_PRECISIONS
from nibblemoe.layers.linear import Fp4Linear
from nibblemoe.ops.fp8 import expanded_fp8_linear, fp8_linear

NO_MERGE = (
    "quantised weights cannot be written to, and rounding would lose most of a merged adapter: run it unmerged, or "
    "merge it into the 16-bit source with `nibblemoe quantize --adapter`"
)


class QuantizedLinear(nn.Module):
    """Gives a quantised layer the `weight` that model code expects of any linear layer."""

    dtype: torch.dtype  # of the model, which the weights never take

    def __init__(self) -> None:
        nn.Module.__init__(self)  # and not `nn.Linear`'s. Some are of that class only so that PEFT takes them for one

    @property
    def weight(self) -> LazyWeight:
        return LazyWeight(self)

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def matrix(self) -> Fp4Tensor | Fp8Matrix:
        raise NotImplementedError

    def _follow_cast(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype


class LazyWeight:
    """Most model code asks a weight only for its dtype or device. Any other use dequantises it, for that use."""

    def __init__(self, layer: Any):
        self._layer = layer
        self.dtype, self.device = layer.dtype, layer.device
        self.shape = torch.Size((layer.out_features, layer.in_features))

    def _values(self) -> torch.Tensor:
        return self._layer.matrix().dequantize().to(self.dtype)

    @property
    def data(self) -> torch.Tensor:
        """Through which PEFT merges."""
        return self._values().as_subclass(_ReadOnly)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        raise RuntimeError(NO_MERGE)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._values(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._values()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._values() @ other

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return function(*args, **kwargs)


class _ReadOnly(torch.Tensor):
    """A dequantised copy, on which a write would be lost."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls) and re.fullmatch(r"[a-z]\w*_|__setitem__", function.__name__):
            raise RuntimeError(NO_MERGE)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Fp4ModelLinear(Fp4Linear, QuantizedLinear, nn.Linear):  # type: ignore[misc, override]
    def __init__(self, weight: Fp4Tensor, bias: torch.Tensor | None, dtype: torch.dtype, **options: Any):
        super().__init__(weight, bias, **options)
        self.dtype = dtype

    def matrix(self) -> Fp4Tensor:
        return stored_form.from_tensors(self._tensors())[""].weight

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._follow_cast(fn)
        return super()._apply(fn, recurse)


class Fp8Layer(QuantizedLinear):
    """Keeps its weights in FP8.

    `input_scale` is kept only to be saved again.
    """

    codes: torch.Tensor  # as bytes, which plain pickle can restore
    scales: torch.Tensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None

    def __init__(
        self, weight: Fp8Matrix, bias: torch.Tensor | None, dtype: torch.dtype, input_scale: torch.Tensor | None
    ):
        super().__init__()
        (self.out_features, self.in_features), self.block, self.dtype = weight.codes.shape, weight.block, dtype
        self.register_buffer("codes", weight.codes.view(torch.uint8))
        self.register_buffer("scales", weight.scales)
        self.register_buffer("bias", bias)
        self.register_buffer("input_scale", input_scale)

    def matrix(self) -> Fp8Matrix:
        return Fp8Matrix(self.codes.view(torch.float8_e4m3fn), self.scales, self.block)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Follow `fn` to its device. Nothing is cast: scales are used as stored."""
        self._follow_cast(fn)
        device = fn(self.codes.new_empty(0)).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)


class Fp8Linear(Fp8Layer, nn.Linear):  # type: ignore[misc]
    """Activations are not rounded."""

    def for_gemv(self) -> Dense | None:
        """None if its sizes do not suit the GPU's kernels."""
        fits = self.in_features % 16 == 0 and (self.block[1] % 32 == 0 or self.block[1] >= self.in_features)
        plain = self.codes.is_contiguous() and self.scales.is_contiguous()
        return Dense(self.codes, self.scales, self.bias, self.block) if fits and plain else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for_kernel = x.is_cuda and x.dtype != torch.float32 and not (x.requires_grad and torch.is_grad_enabled())
        if for_kernel and (dense := self.for_gemv()):
            return fp8_linear(x, dense)
        return expanded_fp8_linear(x, Dense(self.codes, self.scales, self.bias, self.block))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, block={self.block}"


class Fp8Embedding(Fp8Layer):
    """A table that is kept, moved and saved as an FP8 layer is. Only the rows that are looked up are expanded."""

    def __init__(self, weight: Fp8Matrix, dtype: torch.dtype):
        super().__init__(weight, None, dtype, None)
        self.num_embeddings, self.embedding_dim = weight.codes.shape

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows, (height, width) = ids.flatten(), self.block
        codes, scales = self.codes.index_select(0, rows), self.scales.index_select(0, rows // height)
        values = Fp8Matrix(codes.view(torch.float8_e4m3fn), scales, (1, width)).dequantize()
        return values.to(self.dtype).view(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, block={self.block}"


def dense_precision(precision: str, device: torch.device) -> str:
    """w4a8 is for the experts' large GEMMs, and w4i8 for those of a model's layers that are on the CPU."""
    return precision if precision in LINEAR_PRECISIONS and (precision != "w4i8" or device.type != "cuda") else "w4a16"


def quantized_module(
    stored: StoredMatrix, tensors: Tensors, bias: torch.Tensor | None, dtype: torch.dtype, precision: str, table: bool
) -> QuantizedLinear:
    """The module that runs `stored` as it is, on the device of `tensors`, which have been read from it."""
    weight, input_scale = stored.scheme.decode(tensors), stored.scheme.input_factor(tensors)
    if isinstance(weight, Fp8Matrix):
        return Fp8Embedding(weight, dtype) if table else Fp8Linear(weight, bias, dtype, input_scale)
    with blaming(str(stored.weight), ValueError):
        return Fp4ModelLinear(
            weight, bias, dtype, precision=dense_precision(precision, weight.device), input_scale=input_scale
        )

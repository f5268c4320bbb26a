"""A layer as calls of the compiled kernel: sort the pairs, then run each product on all threads.

The compiled code takes bare addresses. So every tensor is checked or made here, and stays referenced while it is used.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from nibblemoe.formats.activation import Activation
from nibblemoe.kernels.cpu import jobs
from nibblemoe.kernels.cpu.layout import block_bytes, stored_shape
from nibblemoe.kernels.cpu.threads import on_threads
from nibblemoe.kernels.spec import Geometry, LayerSpec, LinearSpec, Packed

if TYPE_CHECKING:
    from nibblemoe.kernels.cpu.compiled import Kernel
    from nibblemoe.kernels.cpu.native import Compiled

_SCRATCH_BYTES = 128 << 20
_WORK_A_THREAD = 1 << 17  # fewer multiplications than this do not repay waking a thread
_TASKS_A_THREAD = 4  # so that a thread that is held up leaves its share to the others
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)


def run_experts(
    kernel: Kernel,
    layer: LayerSpec,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: Packed,
    down: Packed,
) -> torch.Tensor:
    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = _Batch(kernel, layer.experts, ids, weights)
        inner = batch.first_product(layer.up, up, x, layer.activation, layer.weight_on_input)
        return batch.second_product(layer.down, down, inner, not layer.weight_on_input)

    return _in_parts(run, _token_floats(layer, ids.shape[1]), x.dtype, x, ids, weights)


def activations(
    kernel: Kernel, layer: LayerSpec, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, up: Packed
) -> torch.Tensor:
    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        batch = _Batch(kernel, layer.experts, ids, weights)
        inner = batch.first_product(layer.up, up, x, layer.activation, layer.weight_on_input).unflatten(0, ids.shape)
        inner = inner.bfloat16() if layer.precision == "w4a8" else inner
        return inner.where(((ids >= 0) & (ids < layer.experts))[..., None], 0)

    return _in_parts(run, _token_floats(layer, ids.shape[1]), torch.float32, x, ids, weights)


def run_linear(kernel: Kernel, layer: LinearSpec, x: torch.Tensor, packed: Packed) -> torch.Tensor:
    """Each group of each token is a pair, whose expert is the group."""

    def run(x: torch.Tensor) -> torch.Tensor:
        ids = torch.arange(layer.groups, device="cpu").expand(len(x), -1).reshape(-1, 1)
        out = _Batch(kernel, layer.groups, ids).first_product(layer.geometry, packed, x.flatten(0, 1))
        return out.view(len(x), layer.groups, layer.rows)

    return _in_parts(run, layer.groups * (2 * layer.columns + layer.rows), x.dtype, x)


def run_row(kernel: Compiled, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    x, weight = _dense(x, torch.bfloat16), _dense(weight, torch.bfloat16)
    bias = None if bias is None else _dense(bias, torch.bfloat16)
    rows, columns = weight.shape
    out, threads = _allocate(torch.bfloat16, *x.shape[:-1], rows), _threads_for(rows * columns)
    job = jobs.Dense(
        0, _TASKS_A_THREAD * threads, weight.data_ptr(), rows, columns, x.data_ptr(), _address(bias), bias is not None,
        out.data_ptr(),
    )  # fmt: skip
    on_threads(kernel.address, jobs.pack(job), threads)
    return out


def _threads_for(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_A_THREAD))


def _token_floats(layer: LayerSpec, top_k: int) -> int:
    return 2 * layer.hidden + top_k * (layer.inner + (layer.precision != "w4a16") * layer.hidden)


def _in_parts(
    run: Callable[..., torch.Tensor], token_floats: int, dtype: torch.dtype, *given: torch.Tensor
) -> torch.Tensor:
    """`run` on as many tokens at a time as the scratch memory allows."""
    tokens, most = len(given[0]), max(1, _SCRATCH_BYTES // (4 * token_floats))
    if tokens <= most:
        return run(*given).to(dtype)
    step, out = math.ceil(tokens / math.ceil(tokens / most)), None
    for start in range(0, tokens, step):
        part = run(*(tensor[start : start + step] for tensor in given))
        out = part.new_empty((tokens, *part.shape[1:]), dtype=dtype) if out is None else out
        out[start : start + step] = part
        del part
    assert out is not None
    return out


def _allocate(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _dense(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    return _allocate(dtype, *tensor.shape).copy_(tensor)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _Batch:
    """Tokens whose pairs are sorted into runs."""

    def __init__(self, kernel: Kernel, experts: int, ids: torch.Tensor, weights: torch.Tensor | None = None):
        self._kernel, self._tokens, self._pairs = kernel, ids.shape[0], ids.numel()
        self._weights = None if weights is None else _dense(weights, torch.float32)
        most_runs = min(experts, self._pairs) + self._pairs // jobs.LONGEST_RUN
        self._tables = _allocate(torch.int64, experts + 2 * self._pairs + 3 * most_runs)
        cursors = self._tables.data_ptr()
        self._slot_pairs, self._slot_tokens, self._runs = (cursors + 8 * (experts + n * self._pairs) for n in range(3))
        wide = _dense(ids, torch.int64)
        results = self._slot_pairs, self._slot_tokens, self._runs
        job = jobs.Routing(wide.data_ptr(), self._pairs, ids.shape[1], experts, cursors, *results)
        self._run_count = kernel.route.call(jobs.pack(job))

    def first_product(
        self, geometry: Geometry, packed: Packed, x: torch.Tensor, activation: Activation | None = None,
        weigh: bool = False,
    ) -> torch.Tensor:  # fmt: skip
        """[T, K] to float32 [pairs, N]. The rows of pairs that have no expert are not written."""
        _check_packed(geometry, packed)
        rows, slot_inputs, halves = _dense(x, torch.float32), self._slot_tokens, None
        bfloat16 = x.dtype == torch.bfloat16 and self._kernel.precision == "w4a16"
        if self._kernel.precision != "w4a16":
            rounded, fp8 = _allocate(torch.float32, self._pairs, geometry.columns), self._kernel.variant.fp8
            self._round(geometry, packed, rows, slot_inputs, rounded, jobs.FP8 if fp8 else jobs.FP4, weigh and not fp8)
            rows, slot_inputs, weigh = rounded, self._slot_pairs, weigh and fp8  # w4a4 weighs before it rounds
        elif bfloat16 and self._kernel.variant.bfloat16 and self._pairs > self._run_count:
            halves = _dense(x, torch.bfloat16)
            if self._kernel.has_tiny_value.call(jobs.pack(jobs.Scan(halves.data_ptr(), halves.numel()))):
                halves = None
        out = _allocate(torch.float32, self._pairs, geometry.rows)
        self._multiply(
            geometry, packed, self._run_count, inputs=rows.data_ptr(), slot_inputs=slot_inputs, outputs=out.data_ptr(),
            bfloat16_inputs=_address(halves), bfloat16=halves is not None, factor_last=bfloat16, weigh_inputs=weigh,
            **_activation_fields(activation),
        )  # fmt: skip
        return out

    def second_product(self, geometry: Geometry, packed: Packed, inner: torch.Tensor, weigh: bool) -> torch.Tensor:
        """[pairs, K], which may be overwritten, to float32 [T, N]."""
        _check_packed(geometry, packed)
        if self._kernel.precision != "w4a16":
            to = jobs.FP8_FROM_BFLOAT16 if self._kernel.variant.fp8 else jobs.FP4
            self._round(geometry, packed, inner, self._slot_pairs, inner, to, False)
        out = _allocate(torch.float32, self._tokens, geometry.rows).zero_()
        self._multiply(
            geometry, packed, 1, inputs=inner.data_ptr(), slot_inputs=self._slot_pairs, outputs=out.data_ptr(),
            combine=True, weigh_outputs=weigh,
        )  # fmt: skip
        return out

    def _multiply(self, geometry: Geometry, packed: Packed, tasks_a_part: int, **fields: Any) -> None:
        if not self._run_count:
            return
        panel_rows = self._kernel.variant.instructions.panel_rows
        threads = self._threads(geometry)
        wanted = 1 if threads == 1 else math.ceil(_TASKS_A_THREAD * threads / tasks_a_part)
        parts = min(wanted, math.ceil(geometry.rows / panel_rows))
        scratch = _allocate(torch.float32, threads, jobs.TILE_FLOATS + 2 * jobs.LONGEST_RUN * panel_rows)
        units = self._fp8_units(geometry, packed) if self._kernel.variant.fp8 else None
        job = jobs.Product(
            0, parts, self._kernel.panel.address, panel_rows, scratch.data_ptr(),
            packed.weights.data_ptr(), packed.factors.data_ptr(), _address(packed.bias), packed.bias is not None,
            geometry.matrices, geometry.rows, packed.weights.shape[3], block_bytes(geometry.format),
            _address(units), units is not None,
            self._runs, self._run_count, self._slot_pairs, self._slot_tokens, _address(self._weights), **fields,
        )  # fmt: skip
        on_threads(self._kernel.product.address, jobs.pack(job), threads)

    def _round(
        self, geometry: Geometry, packed: Packed, rows: torch.Tensor, slot_inputs: int, out: torch.Tensor, to: int,
        weigh: bool,
    ) -> None:  # fmt: skip
        assert packed.input_scales is not None
        job = jobs.Rounding(
            0, self._runs, self._run_count, self._slot_pairs, slot_inputs, rows.data_ptr(), out.data_ptr(),
            geometry.columns, to, geometry.format.block, _address(self._weights), weigh,
            _address(packed.input_scales), geometry.matrices,
        )  # fmt: skip
        on_threads(self._kernel.round_rows.address, jobs.pack(job), self._threads(geometry))

    def _fp8_units(self, geometry: Geometry, packed: Packed) -> torch.Tensor:
        units = _allocate(torch.float64, self._run_count, geometry.matrices)
        _, matrices, strips, blocks, size = packed.weights.shape
        job = jobs.Survey(
            0, self._runs, self._run_count, packed.weights.data_ptr(), matrices, strips * blocks, geometry.format.block,
            size, _byte_units(geometry.format.scale_dtype).data_ptr(), units.data_ptr(),
        )  # fmt: skip
        on_threads(self._kernel.survey.address, jobs.pack(job), self._threads(geometry))
        return units

    def _threads(self, geometry: Geometry) -> int:
        return _threads_for(self._pairs * geometry.matrices * geometry.rows * geometry.columns)


def _check_packed(geometry: Geometry, packed: Packed) -> None:
    shape = stored_shape(geometry)
    wanted = (torch.uint8, shape), (torch.float32, shape[:2]), (torch.float32, (*shape[:2], geometry.rows))
    for name, tensor, (dtype, size) in zip(packed._fields, packed, (*wanted, wanted[1]), strict=True):
        if tensor is not None and not (
            tensor.dtype == dtype and tensor.shape == size and tensor.is_cpu and tensor.is_contiguous()
        ):
            raise ValueError(
                f"the layer's buffer {name!r} must be contiguous {dtype} {size} on the CPU, got {tensor.dtype} "
                f"{tuple(tensor.shape)} on {tensor.device}; change a layer only with .to() and load_state_dict"
            )


@cache
def _activation_fields(activation: Activation | None) -> dict[str, float]:
    if activation is None:
        return {}
    fields: dict[str, dict[str, Any]] = {
        "silu": {"activation": jobs.SIGMOID},
        "swiglu_oai": {"activation": jobs.SIGMOID, "slope": activation.alpha, "up_offset": 1.0},
        "gelu_tanh": {"activation": jobs.SIGMOID, "slope": _GELU_SLOPE, "cubic": 0.044715 * _GELU_SLOPE},
        "gelu": {"activation": jobs.ERF},
        "relu2": {"activation": jobs.RELU2},
    }
    return {**fields[activation.name], "limit": activation.limit or math.inf}


@cache
def _byte_units(scale_dtype: torch.dtype) -> torch.Tensor:
    """For each scale byte, the power of two that puts it in [32, 64)."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(scale_dtype).double()
    return torch.tensor(
        [2.0 ** (math.frexp(value)[1] - 6) for value in values.tolist()], dtype=torch.float64, device="cpu"
    )

"""FlashInfer's CUTLASS layer for Hopper, in MXFP4, with the fastest of the tiles that `build_flashinfer` made."""

import functools
from collections.abc import Callable

import torch

from benchmarks.peers import FLASHINFER_LIBRARY, require
from benchmarks.peers.stacks import Stack, round_up, stacks
from nibblemoe.formats.activation import Activation
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape
from nibblemoe.measure.timing import graph_microseconds

SWIGLU, SWIGLU_BIAS = 3, 5  # of its ActivationType
_tactics: dict[tuple, list[int]] = {}  # which the copies of a layer share


@functools.cache
def _module():
    library = require(FLASHINFER_LIBRARY)
    import tvm_ffi

    return tvm_ffi.load_module(str(library))


def _up_first(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.roll(tensor.shape[1] // 2, 1)


def _folded(scales: torch.Tensor) -> torch.Tensor:
    """Bytes [E, N, K / 32] to a 16 by 4 block of words for each 64 rows by 128 columns."""
    blocks = scales.view(len(scales), -1, 4, 16, scales.shape[2] // 4, 4).permute(0, 1, 4, 3, 2, 5)
    return blocks.flatten(-2).contiguous().view(torch.int32)


class FlashInfer:
    fp8 = False

    def __init__(self, shape: Shape, weights: Weights):
        if shape.format != "mxfp4":
            raise ValueError("on Hopper, FlashInfer takes only MXFP4")
        self.shape, self.hidden = shape, round_up(shape.hidden, 128)
        first, second = stacks(shape, weights, padded=(self.hidden, round_up(shape.inner, 128)))
        first = Stack(_up_first(first.codes), _up_first(first.scales), first.global_scale, _up_first(first.bias))
        (up, up_scales), (down, down_scales) = map(self._pack, (first, second))
        self.weights = up, first.bias, down, second.bias
        self.scales = [*up_scales, *[second.global_scale] * self.fp8, *down_scales]
        self.activation, self.function = SWIGLU, [None] * 3
        if shape.activation == "swiglu_oai":
            curve = Activation.checked(shape.activation, None, None, gated=True).curve
            numbers = curve.slope, curve.up_offset, curve.limit
            self.activation, self.function = SWIGLU_BIAS, [torch.full_like(first.global_scale, n) for n in numbers]
        dtypes = torch.bfloat16, torch.uint8, torch.bfloat16
        self.runner = _module().init(*dtypes, False, True, False, False, True, self.fp8)

    def _pack(self, stack: Stack) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """For FP8 a scale is its distance from the expert's least. The benchmark's span few binades, so none is cut."""
        codes = torch.empty_like(stack.codes)
        _module().interleave_moe_weights_for_sm90_mixed_gemm(stack.codes, codes, 1 + self.fp8)
        if not self.fp8:
            return codes, [_folded(stack.scales)]
        least = stack.scales.where(stack.scales > 0, 255).amin((1, 2), keepdim=True)
        return codes, [_folded(stack.scales.maximum(least) - least + 1), (least.flatten() - 122.0).exp2()]

    def _run(self, x: torch.Tensor, call: Call, tactics: list[int]) -> torch.Tensor:
        out, one_rank = torch.empty_like(x), (1, 0) * 3
        self.runner.run_moe(
            out, x, call.ids, call.weights, *self.weights, self.scales, None, *self.function, None, None, None, True,
            *one_rank, False, False, tactics, True, self.activation, None, -1,
        )  # fmt: skip
        return out[:, : self.shape.hidden]

    def _fastest(self, x: torch.Tensor, call: Call) -> list[int]:
        """For each GEMM in turn, by the time of the whole layer."""
        sizes = (self.weights[0].shape[1], self.hidden), (self.hidden, 2 * self.weights[2].shape[2])
        valid = [list(self.runner.get_valid_tactics_for_shape(1 + gemm, *sizes[gemm])) for gemm in range(2)]

        def microseconds(tactics: list[int]) -> float:
            try:
                self._run(x, call, tactics)
            except RuntimeError as error:
                if "not built" not in str(error):
                    raise
                return torch.inf
            return graph_microseconds([functools.partial(self._run, x, call, tactics)], 3)

        offset = self.runner.get_gemm1_tactic_count()
        first = min(
            (each for each in valid[0] if each + offset in valid[1]), key=lambda t: microseconds([t, t + offset])
        )
        second = min(valid[1], key=lambda tactic: microseconds([first, tactic]))
        return [min(valid[0], key=lambda tactic: microseconds([tactic, second])), second]

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        x = torch.nn.functional.pad(call.x, (0, self.hidden - self.shape.hidden))
        if (kind := (type(self), self.shape, len(x))) not in _tactics:
            _tactics[kind] = self._fastest(x, call)
        return functools.partial(self._run, x, call, _tactics[kind])


class FlashInferFp8(FlashInfer):
    fp8 = True

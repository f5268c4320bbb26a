"""The `triton_kernels` that vLLM bundles for gpt-oss: MXFP4, with the activation fused into the first GEMM."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn import functional

from benchmarks.peers import require
from benchmarks.peers.stacks import Stack, stacks
from nibblemoe.formats.activation import OAI_ALPHA, OAI_LIMIT
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

TOKEN_BLOCK = 128


@triton.jit
def _expert_bits_kernel(ids_ptr, bits_ptr, counts_ptr, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """bits [E/32, T] has a bit for each of a token's experts; counts [E] is cleared for the sort that follows."""
    token, word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    bits = tl.zeros([BLOCK], tl.int32)
    for slot in tl.static_range(TOP_K):
        expert = tl.load(ids_ptr + token * TOP_K + slot, token < tokens, other=-1)
        bits |= tl.where(expert >> 5 == word, 1 << (expert & 31), 0)
    tl.store(bits_ptr + word * tokens + token, bits, token < tokens)
    tl.store(counts_ptr + word * 32 + tl.arange(0, 32), 0, tl.program_id(0) == 0)


def _swizzled(stack: Stack) -> dict[str, Any]:
    """The weight arguments of `matmul_ogs`."""
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    code_layout, code_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scales = functional.pad(stack.scales, (0, -stack.scales.shape[-1] % 4))  # the kernel reads four at a time
    return {
        "w": convert_layout(wrap_torch_tensor(stack.codes.mT, dtype=FP4), code_layout, **code_options),
        "bias": None if stack.bias is None else stack.bias.float(),
        "precision_config": PrecisionConfig(
            weight_scale=convert_layout(wrap_torch_tensor(scales.mT), scale_layout, **scale_options)
        ),
    }


class TritonKernels:
    def __init__(self, shape: Shape, weights: Weights):
        if (shape.format, shape.activation) != ("mxfp4", "swiglu_oai"):
            raise ValueError(f"triton_kernels fuses only mxfp4 with swiglu_oai, got {shape}")
        require("triton_kernels")
        from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints

        if torch.cuda.get_device_capability() == (9, 0):  # vLLM's settings for each architecture
            update_opt_flags_constraints({"split_k": 1})
        elif torch.cuda.get_device_capability() >= (10, 0):
            update_opt_flags_constraints({"is_persistent": True, "epilogue_subtile": 1})
        self.shape = shape
        self.up, self.down = map(_swizzled, stacks(shape, weights, interleaved=True))

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
        from triton_kernels.routing import routing_from_bitmatrix
        from triton_kernels.swiglu import swiglu_fn
        from triton_kernels.tensor import Bitmatrix

        (tokens, top_k), words = call.ids.shape, triton.cdiv(self.shape.experts, 32)
        swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (OAI_ALPHA, OAI_LIMIT), 2)

        def run() -> torch.Tensor:
            bits, counts = call.ids.new_empty(words, tokens), call.ids.new_empty(32 * words)
            grid = triton.cdiv(tokens, TOKEN_BLOCK), words
            _expert_bits_kernel[grid](call.ids, bits, counts, tokens, top_k, TOKEN_BLOCK)
            chosen = Bitmatrix(bits.view(torch.uint32).T, [tokens, 32 * words], [tokens, None], counts)
            routes, gather, scatter = routing_from_bitmatrix(chosen, call.weights, call.ids, self.shape.experts, top_k)
            inner = matmul_ogs(call.x, **self.up, routing_data=routes, gather_indx=gather, fused_activation=swiglu)
            return matmul_ogs(inner, **self.down, routing_data=routes, scatter_indx=scatter, gammas=routes.gate_scal)

        return run

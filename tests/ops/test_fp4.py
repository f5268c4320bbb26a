"""The FP4 ops and layers as custom ops: opcheck, torch.compile, CUDA graphs, and their errors."""

import re

import pytest
import torch

import nibblemoe as nm
from nibblemoe import ops
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, same_bits
from tests.ops.views import randn


def empty(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


X, IDS = randn(3, 80, dtype=torch.bfloat16), empty(3, 2, dtype=torch.int32)
CODES, SCALES = empty(4, 80, 40), empty(4, 1024)
WEIGHT = nm.quantize(randn(2, 80, 80))


@pytest.mark.parametrize("name", ["quantize_fp4", "swizzle_scales", "unswizzle_scales", "assemble_scales", "fp4_gemv"])
def test_opcheck(device, name):
    given = {
        "quantize_fp4": (X, "nvfp4", None, None, True, empty(3, 40), empty(1024), torch.zeros(())),
        "swizzle_scales": (empty(3, 5),),
        "unswizzle_scales": (SCALES, 80, 5),
        "assemble_scales": (empty(3, 5), torch.tensor([0, 1, 3])),
        "fp4_gemv": (X, None, CODES, SCALES, None, 2.0, IDS, empty(3, 2, 80, dtype=torch.bfloat16)),
    }[name]
    given = [each.to(device) if torch.is_tensor(each) else each for each in given]
    assert set(torch.library.opcheck(getattr(torch.ops.nibblemoe, name).default, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize("tokens", [0, 3])
def test_opcheck_of_the_linear_op(device, tokens):
    layer = nm.Fp4GroupedLinear(WEIGHT.to(device))
    given = (
        randn(2, tokens, 80, dtype=torch.bfloat16).to(device).transpose(0, 1),
        *layer._store.packed,
        layer._spec_text,
    )
    assert set(torch.library.opcheck(torch.ops.nibblemoe.fp4_linear.default, given).values()) == {"SUCCESS"}


def chain_of_all(device):
    """Every FP4 op and layer in turn, with no arithmetic that a compiler could round differently."""
    linear, grouped = nm.Fp4Linear(WEIGHT[0].to(device)), nm.Fp4GroupedLinear(WEIGHT.to(device), precision="w4a4")
    experts = nm.Fp4Experts(**arguments(Shape(80, 48, 2, 2)), precision="w4a4").to(device)
    w = ops.quantize_fp4(WEIGHT.dequantize().bfloat16().to(device), swizzled=True)

    def chain(x, ids, offsets, buffer):
        plain = ops.quantize_fp4(linear(x), global_scale="none", codes=buffer[1])
        swizzled = ops.swizzle_scales(plain.scales)
        pairs = ops.grouped_fp4_gemv(plain.codes, w.codes, w.scales, w.global_scale, ids, x_scales=swizzled)
        rows = torch.stack([x, x, x])
        out = experts(ops.fp4_gemv(x, w.codes[1], w.scales[1], 2e-3, out=rows[1]), ids, x[:, :2])
        assembled = ops.assemble_scales(ops.unswizzle_scales(swizzled, x.shape[0], 5), offsets)
        return grouped(pairs), out, *assembled, ops.quantize_fp4(out, swizzled=True).scales, buffer.clone(), rows

    return chain


def inputs(tokens, device, seed=0):
    ids = (torch.arange(2 * tokens, dtype=torch.int32).view(tokens, 2) + seed) % 3
    given = (
        randn(tokens, 80, dtype=torch.bfloat16, seed=seed),
        ids,
        torch.tensor([0, seed, tokens]),
        empty(3, tokens, 40),
    )
    return [each.to(device) for each in given]


def test_one_compiled_graph_serves_every_batch(device):
    torch.compiler.reset()
    chain = chain_of_all(device)
    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    for tokens in 5, 7, 33:
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert all(map(same_bits, compiled(*inputs(tokens, device)), chain(*inputs(tokens, device))))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 2000])
def test_graph_replay_follows_new_inputs(tokens):
    chain, static = chain_of_all("cuda"), inputs(tokens, "cuda")
    chain(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(*static)
    for seed in 1, 2, 3:
        given = inputs(tokens, "cuda", seed)
        for target, source in zip(static, given, strict=True):
            target.copy_(source)
        graph.replay()
        assert all(map(same_bits, results, chain(*given)))


def grouped(x=X, codes=CODES, scales=SCALES, alpha=1.0, ids=IDS, **keywords):
    return ops.grouped_fp4_gemv(x, codes, scales, alpha, ids, **keywords)


MISTAKES = {
    "x must be [..., R, K] with K a multiple of 32 for mxfp4, got (3, 80)": lambda: ops.quantize_fp4(X, "mxfp4"),
    "x must be float32, bfloat16 or float16, got torch.uint8": lambda: ops.quantize_fp4(empty(3, 16)),
    "x must be a tensor, got list": lambda: ops.quantize_fp4([[0.0]]),
    "a tensor or a positive, finite number, got 0.0": lambda: ops.quantize_fp4(X, global_scale=0.0),
    "a tensor or a positive, finite number, got None": lambda: ops.quantize_fp4(X, global_scale=None),
    "for mxfp4, which has none, got 2.0": lambda: ops.quantize_fp4(X[:, :32], "mxfp4", global_scale=2.0),
    "global_scale must be [2], got (3,)": lambda: ops.quantize_fp4(X.expand(2, 3, 80), global_scale=torch.ones(3)),
    "codes must be [3, 40], got (4, 80, 40)": lambda: ops.quantize_fp4(X, codes=CODES),
    "codes must be contiguous, got strides (1, 3)": lambda: ops.quantize_fp4(X, codes=empty(40, 3).T),
    "scales must be [1024], got (3, 5)": lambda: ops.quantize_fp4(X, swizzled=True, scales=empty(3, 5)),
    "scales must be on cpu like x, got meta": lambda: ops.quantize_fp4(X, scales=empty(3, 5).to("meta")),
    "scales must be uint8, float8_e4m3fn or float8_e8m0fnu, got torch.bfloat16": lambda: ops.swizzle_scales(X),
    "scales must be [..., R, C], got (1024,)": lambda: ops.swizzle_scales(SCALES[0]),
    "swizzled must be [..., 512] for 3 x 4 scales, got (4, 1024)": lambda: ops.unswizzle_scales(SCALES, 3, 4),
    "offsets must be [E + 1] with E from 1 to 4096, got (3, 2)": lambda: ops.assemble_scales(SCALES, IDS),
    "offsets must be int32 or int64, got torch.bfloat16": lambda: ops.assemble_scales(SCALES, X[0]),
    "codes must be [N, K/2], got (4, 80, 40)": lambda: ops.fp4_gemv(X, CODES, SCALES),
    "K a multiple of 16, got (4, 80, 36)": lambda: grouped(codes=CODES[..., :36]),
    "x must be [M, 80], got (3, 64)": lambda: grouped(X[:, :64]),
    "x must be uint8 or float4_e2m1fn_x2, got torch.bfloat16": lambda: grouped(x_scales=SCALES[0]),
    "x must be bfloat16 or float16, or float32 on the CPU, got torch.float64": lambda: grouped(X.double()),
    "x_scales must be [1024], got (3, 5)": lambda: grouped(empty(3, 40), x_scales=empty(3, 5)),
    "scales must be [4, 1024], got (4, 80, 5)": lambda: grouped(scales=empty(4, 80, 5)),
    "scales must be uint8 or float8_e4m3fn, got": lambda: grouped(scales=SCALES.view(torch.float8_e8m0fnu)),
    "alpha must be [4], got (3,)": lambda: grouped(alpha=torch.ones(3)),
    "ids must be [3, k], got (2, 2)": lambda: grouped(ids=IDS[:2]),
    "ids must be on cpu like x, got meta": lambda: grouped(ids=IDS.to("meta")),
    "out must be [3, 2, 80], got (3, 80)": lambda: grouped(out=X),
    "weight must be [N, K] with no size 0, got (2, 80, 80)": lambda: nm.Fp4Linear(WEIGHT),
    "weight must be [G, N, K] with no size 0, got (80, 80)": lambda: nm.Fp4GroupedLinear(WEIGHT[0]),
    "weight must be an Fp4Tensor, got Tensor": lambda: nm.Fp4Linear(X),
    "bias must be (2, 80), got (80,)": lambda: nm.Fp4GroupedLinear(WEIGHT, X[0]),
    "input_scale must be (2,), got (80,)": lambda: nm.Fp4GroupedLinear(WEIGHT, input_scale=X[0]),
    "input_scale is a global scale, which mxfp4": lambda: nm.Fp4Linear(
        nm.quantize(X[:, :32], "mxfp4"), input_scale=1.0
    ),
    "precision must be one of w4a16, w4a4, w4i8, got 'w4a8'": lambda: nm.Fp4Linear(WEIGHT[0], precision="w4a8"),
    "x must be [..., 2, 80], got (3, 80)": lambda: nm.Fp4GroupedLinear(WEIGHT)(X),
    "x must be [..., 80], got ()": lambda: nm.Fp4Linear(WEIGHT[0])(X[0, 0]),
    "x is on meta and the layer's weights are on cpu": lambda: nm.Fp4Linear(WEIGHT[0])(X.to("meta")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_errors_give_the_argument_what_was_expected_and_what_came(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message]()

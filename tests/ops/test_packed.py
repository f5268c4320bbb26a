"""The single stages on packed weights, against float64 and against the fused layer."""

import pickle
import random

import pytest
import torch

import nibblemoe as nm
from nibblemoe import ops, reference
from nibblemoe.kernels.cpu import choice
from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from tests.builders import TOLERANCES, arguments, batch, fp4, on, poisoned, same_bits
from tests.conftest import FORCED, force_cpu_kernel
from tests.ops.views import assert_rounded_once, placed, randn, repeated

SHAPES = [
    Shape(128, 64, 5, 2),
    Shape(1104, 336, 5, 2, biases=True),
    Shape(352, 288, 5, 2, "mxfp4", "swiglu_oai", biases=True),
    Shape(80, 272, 5, 2, activation="relu2", gated=False),
]


@pytest.fixture(
    params=[*choice.NAMES, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gemv", "wgmma", "mma"))]
)
def kernel(request, monkeypatch, force):
    if request.param in choice.NAMES:
        return force_cpu_kernel(request.param, monkeypatch)
    force(grouped=FORCED[request.param])
    return "cuda"


def gemms(given, layer):
    """Each packed weight, with the names of the matrices that it holds."""
    return (layer.packed_gate_up, ["up"] if given["gate"] is None else ["gate", "up"]), (layer.packed_down, ["down"])


def exact(rows, given, names, experts):
    """`experts` [M] is -1 for a row that has none."""
    weight = torch.cat([given[name].dequantize() for name in names], 1).double()
    out = torch.zeros(len(rows), weight.shape[1], dtype=torch.float64)
    for expert, matrix in enumerate(weight):
        out[experts == expert] = rows[experts == expert].double() @ matrix.T
        if given.get(f"{names[0]}_bias") is not None:
            out[experts == expert] += torch.cat([given[f"{name}_bias"][expert] for name in names])
    return out


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gemm_rounds_once_and_zeroes_rows_of_no_expert(kernel, shape):
    given, dtype = arguments(shape), torch.float16 if shape.biases else torch.bfloat16
    layer = nm.Fp4Experts(**on(kernel, given))
    for counts in [1, 0, 2, 0, 1], [9, 17, 0, 8, 16], [161, 0, 330, 33, 97]:
        offsets = torch.tensor([2, *counts]).cumsum(0)
        experts = torch.tensor([-1, *range(5), -1]).repeat_interleave(torch.tensor([2, *counts, 3]))
        for weight, names in gemms(given, layer):
            rows = randn(len(experts), given[names[0]].shape[2], dtype=dtype).masked_fill(
                experts[:, None] < 0, torch.nan
            )
            expected = exact(rows, given, names, experts)
            out = repeated(ops.grouped_fp4_matmul, placed(rows, kernel, "sliced"), weight, offsets.to(kernel))
            assert_rounded_once(out, expected, dtype, slack=1e-5 * expected.abs().max().item())
            twins = (reference.grouped_fp4_matmul(rows, given[n], offsets, given.get(f"{n}_bias")) for n in names)
            assert worst_row_error(torch.cat(list(twins), 1), expected) < 1e-5


def test_any_offsets_mean_what_they_do_for_16_bit_weights(device, monkeypatch):
    monkeypatch.setattr(rules, "tokens_at_once", lambda *_: 16)  # several parts, on a GPU
    stack, chance = nm.quantize(randn(6, 70, 48)), random.Random(0)
    weight, rows = nm.Fp4GroupedLinear(stack.to(device)).packed_weight, randn(41, 48, dtype=torch.bfloat16)
    for turn in range(40):
        values = [chance.choice([chance.randint(-3, 45)] * 9 + [-(2**31), 2**31 - 1]) for _ in range(7)]
        offsets = torch.tensor(sorted(values) if turn % 2 else values, dtype=torch.int32 if turn % 3 else torch.int64)
        out = repeated(ops.grouped_fp4_matmul, rows.to(device), weight, offsets.to(device))
        expected = reference.grouped_matmul(rows.float(), stack.dequantize(), offsets)
        assert worst_row_error(out.cpu(), expected) < 4e-3, values
    assert ops.grouped_fp4_matmul(rows[:0].to(device), weight, offsets.to(device)).shape == (0, 70)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "count"), [(1024, 300), (4096, 70_000), (3, 140_000)])
def test_many_experts_and_many_rows(experts, count):
    given = on("cuda", arguments(Shape(64, 64, experts, 1)))
    rows, layer = randn(count, 64, dtype=torch.bfloat16).cuda(), nm.Fp4Experts(**given)
    offsets = torch.randint(count, (experts + 1,), generator=torch.Generator().manual_seed(0)).sort().values.cuda()
    for weight, names in gemms(given, layer):
        expected = torch.cat([reference.grouped_fp4_matmul(rows, given[name], offsets) for name in names], 1).cpu()
        assert worst_row_error(repeated(ops.grouped_fp4_matmul, rows, weight, offsets), expected) < 4e-3


def staged(layer, x, ids, weights):
    order = ops.sort_by_expert(ids, layer.num_experts)
    gate_up = ops.grouped_fp4_matmul(
        ops.expand(x, order.row_to_pair, ids.shape[1]), layer.packed_gate_up, order.offsets
    )
    rows = ops.grouped_fp4_matmul(ops.silu_and_mul(gate_up), layer.packed_down, order.offsets)
    return ops.combine(rows, order.pair_to_row, weights)


@pytest.mark.parametrize("tokens", [1, 19, 700])
def test_the_stages_make_the_layer(device, tokens):
    given = on(device, arguments(SHAPES[1]))
    layer = nm.Fp4Experts(**given)
    for dtype in [torch.bfloat16, torch.float16] + [torch.float32] * (device == "cpu"):
        call = batch(SHAPES[1], tokens, device, dtype)
        call[1][2::5, 0] = -1
        with poisoned():
            out = staged(layer, *call)
        assert worst_row_error(out, reference.fp4_experts(*call, **given)) < TOLERANCES[dtype]
        assert worst_row_error(out, layer(*call)) < TOLERANCES[dtype]


def test_a_batch_invariant_layer_gives_a_row_the_same_bits_in_any_call(target):
    layer = nm.Fp4Experts(**on(target, arguments(SHAPES[1])), batch_invariant=True)
    rows, offsets = randn(300, 1104, dtype=torch.bfloat16).to(target), torch.tensor([0] + [300] * 5, device=target)
    alone, together = (ops.grouped_fp4_matmul(each, layer.packed_gate_up, offsets) for each in (rows[:1], rows))
    assert same_bits(alone, together[:1])


def check_dequantized(given, layer):
    for weight, names in gemms(given, layer):
        for dtype, experts in (torch.float32, None), (torch.bfloat16, slice(1, 4)), (torch.float16, slice(-1, None)):
            expected = torch.cat([reference.dequantize_fp4(given[name], dtype, experts=experts) for name in names], 1)
            with poisoned():
                out = ops.dequantize_fp4(weight, dtype, experts=experts)
            assert out.dtype == dtype
            assert torch.equal(out.cpu(), expected)


def every_scale(format, first, last):
    """Five experts in which every code meets every scale byte of a range."""
    generator, block = torch.Generator().manual_seed(0), 16 if format == "nvfp4" else 32
    given = {}
    for name in "gate", "up", "down":
        scales = torch.randint(first, last + 1, (5, 96, 96 // block), generator=generator)
        scales = scales.where(scales & 0x7F != 0x7F, 1) if format == "nvfp4" else scales
        codes = torch.randint(16, (5, 96, 96), generator=generator)
        given[name] = fp4(codes, scales, 0.1 + 0.9 * torch.rand(5, generator=generator), format)
    return given


EVERY_SCALE = [("nvfp4", 0, 255), ("nvfp4", 0, 9), ("mxfp4", 110, 134), ("mxfp4", 0, 254)]


@pytest.mark.parametrize("case", SHAPES + EVERY_SCALE)
def test_dequantised_weights_are_those_of_the_canonical_form(device, case):
    given = arguments(case) if isinstance(case, Shape) else every_scale(*case)
    layer = nm.Fp4Experts(**on(device, given))
    check_dequantized(given, layer)
    assert ops.dequantize_fp4(layer.packed_down, experts=slice(9, 12)).shape == (0, *given["down"].shape[1:])


def test_codes_and_scales_by_hand(device):
    layer = nm.Fp4Linear(fp4([list(range(16))], 0x40, 0.25).to(device))  # the scale byte means 2
    sizes = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]
    assert ops.dequantize_fp4(layer.packed_weight).tolist() == [[sizes + [-size for size in sizes]]]


def test_full_range_scales_meet_float16_rows(device):
    weight = fp4(torch.full((1, 128, 64), 2), torch.tensor([140, 90]), 2.0**30, format="mxfp4")
    packed = nm.Fp4GroupedLinear(weight.to(device)).packed_weight
    for count in 3, 300:
        rows = torch.nn.functional.pad(torch.ones(count, 32), (32, 0)).half().to(device)
        assert (ops.grouped_fp4_matmul(rows, packed, torch.tensor([0, count], device=device)) == 0.25).all()


def test_compiled_and_as_custom_ops(device):
    layer = nm.Fp4Experts(**on(device, arguments(SHAPES[0])))

    def both(*call):
        return staged(layer, *call), ops.dequantize_fp4(layer.packed_down, experts=slice(1, 3))

    torch.compiler.reset()
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in 3, 40:
        call = batch(SHAPES[0], tokens, device)
        assert all(map(same_bits, compiled(*call), both(*call)))
    packed, spec, offsets = layer._up.packed, layer._up.spec_text, torch.arange(6, device=device)
    torch.library.opcheck(torch.ops.nibblemoe.grouped_fp4_matmul.default, (call[0], offsets, *packed[:3], spec))
    torch.library.opcheck(torch.ops.nibblemoe.dequantize_fp4.default, (*packed[:2], spec, torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_graph_follows_new_routing(tokens):
    layer, static = nm.Fp4Experts(**on("cuda", arguments(SHAPES[0]))), batch(SHAPES[0], tokens, "cuda")
    staged(layer, *static), ops.dequantize_fp4(layer.packed_down)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, weights = staged(layer, *static), ops.dequantize_fp4(layer.packed_down)
    for target, source in zip(static, batch(SHAPES[0], tokens, "cuda", seed=1), strict=True):
        target.copy_(source)
    graph.replay()
    assert same_bits(out, staged(layer, *static))
    assert same_bits(weights, ops.dequantize_fp4(layer.packed_down))


def test_mistakes_are_named():
    given = arguments(SHAPES[0])
    weight, rows, offsets = nm.Fp4Experts(**given).packed_down, randn(3, 64), torch.arange(6)
    for call, kind, message in [
        (lambda: ops.grouped_fp4_matmul(rows, given["down"], offsets), TypeError, "got Fp4Tensor; Fp4GroupedLinear"),
        (lambda: ops.grouped_fp4_matmul(randn(3, 128), weight, offsets), ValueError, r"rows must be \[M, 64\]"),
        (lambda: ops.grouped_fp4_matmul(rows, weight, offsets[:5]), ValueError, r"offsets must be \[6\]"),
        (lambda: ops.grouped_fp4_matmul(rows, weight, offsets.float()), TypeError, "offsets must be int32 or int64"),
        (lambda: ops.grouped_fp4_matmul(rows.double(), weight, offsets), TypeError, "rows must be bfloat16"),
        (lambda: ops.dequantize_fp4(weight, torch.int8), TypeError, "dtype must be float32"),
        (lambda: ops.dequantize_fp4(weight, experts=slice(0, 4, 2)), TypeError, "experts must be a slice with no"),
        (lambda: nm.Fp4Experts(**on("meta", given)).packed_down, RuntimeError, "has no weights yet"),
        (lambda: pickle.dumps(weight), TypeError, "save its layer instead"),
    ]:
        with pytest.raises(kind, match=message):
            call()

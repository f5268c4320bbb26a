import pytest
import torch

from nibblemoe.compat import grouped_moe_gemv as gemv
from nibblemoe.measure.error import worst_row_error
from tests.builders import poisoned, same_bits
from tests.oracle import decode, error, randn, swizzled, swizzled_size

ROUNDED_ONCE = 3e-3  # a row's relative error after one rounding to bfloat16
NAN = 0x7F


def matrices(count, rows, columns, device):
    """Codes, and scales that span 14 binades, with NaN in their padding; and the values."""
    codes = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)
    plain = torch.randint(0x08, 0x78, (count, rows, columns // 16), dtype=torch.uint8)
    scales = torch.stack([swizzled(each, NAN) for each in plain])
    return codes.to(device), scales.to(device), torch.stack(list(map(decode, codes, plain)))


def routing(experts, *shape, device):
    return 0.5 + torch.rand(experts).to(device), torch.randint(experts, shape, dtype=torch.int32).to(device)


@pytest.mark.parametrize(("rows", "columns"), [(64, 128), (136, 80), (1024, 2048)])
def test_one_matrix(device, rows, columns):
    (codes,), (scales,), (values,) = matrices(1, rows, columns, device)
    x, out = randn(columns, device=device), randn(rows, device=device)
    result = gemv.w4a16_decode_gemv_bf16(x, codes, scales, alpha=0.3)
    assert result.dtype == torch.bfloat16
    assert error(result, 0.3 * values @ x.cpu().double()) < ROUNDED_ONCE
    assert gemv.w4a16_decode_gemv_bf16(x[None], codes, scales, alpha=0.3, out=out) is out
    assert same_bits(out, result)


def test_each_row_by_its_expert_at_any_strides(device):
    codes, scales, values = matrices(3, 200, 208, device)
    x, (alpha, ids) = randn(5, 208, device=device), routing(3, 5, device=device)
    size = scales.shape[1]
    result = gemv.grouped_w4a16_gemv_bf16(x, codes, scales, alpha, ids, n=200, sfb_stride=size)
    expected = torch.einsum("snk,sk,s->sn", values[ids.cpu()], x.cpu().double(), alpha[ids].cpu().double())
    assert worst_row_error(result.cpu(), expected) < ROUNDED_ONCE

    tall, wide = torch.cat([codes, codes[:, :8]], 1), torch.cat([scales, scales[:, :512]], 1)
    for stacks in (tall, wide), (tall[:, :200], wide[:, :size]), (tall.flatten()[:-832], wide.flatten()):
        out, strides = torch.zeros_like(result), {"w_stride": 208 * 104, "sfb_stride": size + 512}
        assert gemv.grouped_w4a16_gemv_bf16(x, *stacks, alpha, ids, n=200, **strides, out=out) is out
        assert same_bits(out, result)


@pytest.mark.parametrize(("tokens", "top_k", "rows", "columns"), [(1, 8, 128, 4096), (7, 8, 136, 512), (56, 2, 64, 80)])
def test_w4a4_whose_bits_do_not_depend_on_top_k(device, tokens, top_k, rows, columns):
    codes, scales, values = matrices(4, rows, columns, device)
    (packed,), (sfa,), (x,) = matrices(1, tokens, columns, device)
    alpha, ids = routing(4, tokens, top_k, device=device)
    with poisoned():
        result = gemv.grouped_w4a4_gemv_bf16(packed, codes, sfa, scales, alpha, ids)
    expected = torch.einsum("mjnk,mk,mj->mjn", values[ids.cpu()], x, alpha[ids].cpu().double())
    assert worst_row_error(result.cpu(), expected) < 4e-3  # a few large values make up a row
    by_column = [gemv.grouped_w4a4_gemv_bf16(packed, codes, sfa, scales, alpha, column) for column in ids.split(1, 1)]
    assert same_bits(torch.cat(by_column, 1), result)


def test_alpha_multiplies_the_sum_before_its_one_rounding(device):
    codes = torch.full((9, 16, 520), 0x33, dtype=torch.uint8, device=device)  # 1.5 under a scale of 1
    scales = torch.full((9, swizzled_size(16, 65)), 0x38, dtype=torch.uint8, device=device)
    alpha, ids = torch.linspace(0.3, 1.7, 9, device=device), torch.arange(9, dtype=torch.int32, device=device)
    result = gemv.grouped_w4a4_gemv_bf16(codes[0, :1], codes, scales[0], scales, alpha, ids[None])
    assert same_bits(result[0], (2340 * alpha).bfloat16()[:, None].expand(9, 16))


@pytest.mark.parametrize(
    ("quantize", "keyword"), [(gemv.quantize_activations_nvfp4_bf16, "sfa"), (gemv.quantize_weights_nvfp4_bf16, "sfb")]
)
def test_the_quantisers_take_no_global_scale_and_fill_slices(device, quantize, keyword):
    x = randn(130, 80, device=device, std=0.25)
    codes, scales = quantize(x)
    assert (codes.dtype, scales.dtype) == (torch.uint8, torch.uint8)
    wanted = (x.float().cpu().view(130, 5, 16).abs().amax(2) / 6).to(torch.float8_e4m3fn)
    assert torch.equal(scales.cpu(), swizzled(wanted.view(torch.uint8)))
    assert error(decode(codes, scales), x) < 0.1

    stacks = codes.new_full((3, *codes.shape), 0xFF), scales.new_full((3, *scales.shape), 0xFF)
    buffers = [stack[1] for stack in stacks]
    returned = quantize(x, packed=buffers[0], **{keyword: buffers[1]})
    for stack, buffer, given_back, expected in zip(stacks, buffers, returned, (codes, scales), strict=True):
        assert given_back is buffer
        assert torch.equal(stack[1], expected)
        assert (stack[::2] == 0xFF).all()


@pytest.fixture
def step(device):
    """Quantisation and the product on the caller's buffers, the arguments, and the unquantised weights."""
    weights = randn(4, 64, 256, device=device, std=0.08)
    codes, scales = map(torch.stack, zip(*map(gemv.quantize_weights_nvfp4_bf16, weights), strict=True))
    x, (alpha, ids) = randn(7, 256, device=device), routing(4, 7, 3, device=device)

    def run(x, ids, packed=None, sfa=None, out=None):
        return gemv.grouped_w4a4_gemv_from_bf16(x, codes, scales, alpha, ids, packed=packed, sfa=sfa, out=out)

    buffers = codes.new_zeros(7, 128), codes.new_zeros(swizzled_size(7, 16)), x.new_zeros(7, 3, 64)
    return run, (x, ids, *buffers), weights.float() * alpha[:, None, None]


def test_from_bf16_is_near_the_unquantised_product(step):
    run, (x, ids, packed, sfa, out), weights = step
    assert run(x, ids, packed, sfa, out) is out
    assert error(out, torch.einsum("mjnk,mk->mjn", weights[ids], x.float())) < 0.145  # two operands at 0.095
    assert all(map(torch.equal, (packed, sfa), gemv.quantize_activations_nvfp4_bf16(x)))


def test_compiled_calls_write_the_callers_buffers(step, compile_whole):
    run, (x, ids, packed, sfa, out), _ = step
    assert same_bits(compile_whole(run)(x, ids, packed, sfa, out), run(x, ids))
    assert same_bits(out, run(x, ids))
    assert all(map(torch.equal, (packed, sfa), gemv.quantize_activations_nvfp4_bf16(x)))


def test_w4a16_compiles(device, compile_whole):
    codes, scales, _ = matrices(3, 64, 128, device)
    x, (alpha, ids) = randn(5, 128, device=device), routing(3, 5, device=device)

    def both(x, out):
        gemv.grouped_w4a16_gemv_bf16(x, codes, scales, alpha, ids, n=64, sfb_stride=1024, out=out)
        return out, gemv.w4a16_decode_gemv_bf16(x[0], codes[1], scales[1], alpha=2.0)

    assert all(map(same_bits, compile_whole(both)(x, x.new_zeros(5, 64)), both(x, x.new_zeros(5, 64))))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_reads_new_ids_and_inputs(step):
    run, (x, ids, *buffers), _ = step
    run(x, ids, *buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(x, ids, *buffers)
    x.normal_()
    ids.copy_((ids + 1) % 4)
    graph.replay()
    assert same_bits(out, run(x, ids))


def test_errors_use_the_adapters_names(device):
    codes, scales, _ = matrices(3, 64, 128, device)
    x, (alpha, ids) = randn(5, 128, device=device), routing(3, 5, device=device)
    for change, kind, message in [
        ({"sfb_stride": None}, RuntimeError, "sfb_stride must be .* got None"),
        ({"sfb_stride": 512}, ValueError, "sfb_stride must be at least one expert's 1024 bytes, got 512"),
        ({"w_stride": 8192}, ValueError, "w_stride must be 4096, the first stride of weight_stack, got 8192"),
        ({"weight_stack": codes[:2]}, ValueError, r"weight_stack must hold 3 experts of 4096 bytes, got \(2, 64, 64\)"),
        ({"expert_idx": ids[:4]}, ValueError, r"expert_idx must be \[5\], got \(4,\)"),
        ({"expert_idx": ids.float()}, TypeError, "expert_idx must be int32 or int64, got torch.float32"),
        ({"activations": x.double()}, TypeError, "activations must be .*got torch.float64"),
    ]:
        good = {"activations": x, "weight_stack": codes, "sfb_stack": scales, "alpha_stack": alpha, "expert_idx": ids}
        with pytest.raises(kind, match=message):
            gemv.grouped_w4a16_gemv_bf16(**good | {"n": 64, "sfb_stride": 1024} | change)
    with pytest.raises(ValueError, match=r"sfb must be \[1024\].*got \(512,\)"):
        gemv.w4a16_decode_gemv_bf16(x[0], codes[0], scales[0, :512])

from itertools import accumulate

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import nibblemoe as nm
from nibblemoe.compat.cutedsl import bridge
from nibblemoe.compat.cutedsl.custom_ops import nvfp4_moe_gemm, register_runner
from nibblemoe.compat.cutedsl.kernel.moe.torch_scaled_grouped_mm import ceil_div, pad_and_swizzle_single
from nibblemoe.compat.cutedsl.runner import CuTeDSLMoERunner
from tests.builders import same_bits
from tests.oracle import decode, error, randn, swizzled

E, H, I = 3, 448, 192
FP4, E4M3 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


@pytest.fixture
def lists(device):
    """The six arguments of `prepare_weights_direct`. Every matrix has a magnitude of its own."""
    stages = [
        [bridge.quantize_weight_to_nvfp4(randn(*shape, device=device, std=0.03 * (1 + e))) for e in range(E)]
        for shape in [(H, 2 * I), (I, H)]
    ]
    return [list(part) for stage in stages for part in zip(*stage, strict=True)]


@pytest.fixture
def call(device):
    """The last expert gets no token."""
    ids = torch.tensor([[0, 1], [1, 0]] * 8, dtype=torch.int32, device=device)
    return randn(16, H, device=device, std=2), 0.2 + torch.rand(16, 2).to(device), ids


def runner_for(lists, device, **keywords):
    runner = CuTeDSLMoERunner(E, H, I, max_num_tokens=8, top_k=2, device=device, **keywords)
    runner.prepare_weights_direct(*lists)
    return runner


def stacks(lists):
    """Gate, up and down in canonical form."""
    first, down = (
        (*(torch.stack([each.view(torch.uint8).T for each in part]) for part in stage[:2]), torch.stack(stage[2]))
        for stage in (lists[:3], lists[3:])
    )
    parts = (first[0][:, :I], first[1][:, :I], first[2]), (first[0][:, I:], first[1][:, I:], first[2]), down
    return [nm.Fp4Tensor(codes.contiguous(), scales.contiguous().view(E4M3), g) for codes, scales, g in parts]


def unrounded(lists, x, weights, ids):
    """The output and the activations in float64, on the quantised weights and the exact inputs."""
    first, second = (
        torch.stack([decode(c.view(torch.uint8).T, s.T) * float(g) for c, s, g in zip(*stage, strict=True)])[ids.cpu()]
        for stage in (lists[:3], lists[3:])
    )
    gate, up = torch.einsum("tjnh,th->tjn", first, x.cpu().double()).chunk(2, -1)
    inner = functional.silu(gate) * up
    return torch.einsum("tjhi,tji,tj->th", second, inner, weights.cpu().double()), inner


def test_calibration_and_the_w4a4_output(device, lists, call):
    runner, (expected, inner) = runner_for(lists, device), unrounded(lists, *call)
    assert f"{runner._l1_activation_global_scale:.6f} {runner._l2_activation_global_scale:.6f}" == "0.000372 0.000372"
    assert error(runner.run(*call), expected) < 0.2  # before calibration too: nothing saturates

    assert runner.compute_activation_global_scales(*call) is None
    first, second = runner._l1_activation_global_scale, runner._l2_activation_global_scale
    assert first == pytest.approx(call[0].abs().max().item() / 2688)
    assert second == pytest.approx(inner.abs().max().item() / 2688, rel=1e-3)
    runner._ensure_stacked()
    out = nvfp4_moe_gemm(*call, register_runner(runner), H)
    assert out.dtype == torch.bfloat16
    assert 0.08 < error(out, expected) < 0.2  # the roundings of two inputs, at 0.095 each
    scales = {"gate_input_scale": first, "up_input_scale": first, "down_input_scale": second}
    rounded = nm.reference.fp4_experts(call[0], call[2], call[1], *stacks(lists), precision="w4a4", **scales)
    assert error(out, rounded) < (0.05 if device == "cuda" else 0.005)  # 16-bit activations flip a few codes
    assert same_bits(out, nm.Fp4Experts(*stacks(lists), precision="w4a4", **scales)(call[0], call[2], call[1]))


@pytest.mark.parametrize("built", [False, True])
def test_scales_and_the_limit_can_be_set_at_any_time(device, lists, call, built):
    runner = runner_for(lists, device)
    if built:
        runner._ensure_stacked()
    runner._l1_activation_global_scale, runner._l2_activation_global_scale = 2**-8, torch.tensor(2**-9)
    runner.set_swiglu_limit(1.5)
    scales = {"gate_input_scale": 2**-8, "up_input_scale": 2**-8, "down_input_scale": 2**-9}
    layer = nm.Fp4Experts(*stacks(lists), limit=1.5, precision="w4a4", **scales)
    assert same_bits(runner(*call), layer(call[0], call[2], call[1]))
    assert runner._l2_activation_global_scale == 2**-9


def test_ids_of_other_ranks_add_nothing(device, lists, call):
    x, weights, ids = call
    foreign = torch.tensor([4, 8, -1], dtype=torch.int32, device=device).expand(16, 3)
    out = runner_for(lists, device, experts_start_idx=5)(
        x, functional.pad(weights, (0, 3), value=1), torch.cat([ids + 5, foreign], 1)
    )
    assert error(out, runner_for(lists, device)(*call)) < (0.05 if device == "cuda" else 1e-6)


def test_the_op_compiles_and_returns_fresh_memory(device, lists, call, compile_whole):
    number = register_runner(runner_for(lists, device))
    compiled = compile_whole(lambda *call: torch.ops.nvfp4.moe_gemm(*call, number, H))(*call)
    eager = nvfp4_moe_gemm(*call, number, H)
    nvfp4_moe_gemm(-call[0], *call[1:], number, H)
    assert same_bits(compiled, eager)
    assert error(eager, unrounded(lists, *call)[0]) < 0.2
    torch.library.opcheck(nvfp4_moe_gemm, (*call, number, H))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_load_experts_opens_the_checkpoints_that_feed_the_runner(tmp_path, device, lists, call, prefix):
    tensors = {}
    for name, stack in zip(["gate", "up", "down"], stacks(lists), strict=True):
        for expert in range(E):
            key, matrix = f"{prefix}layers.0.mlp.experts.{expert}.{name}_proj.weight", stack[expert].to("cpu")
            parts = {"": matrix.codes, "_scale": matrix.scales, "_scale_2": matrix.global_scale}
            tensors |= {key + suffix: part.clone() for suffix, part in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4", "hidden_act": "silu"}')
    layer = nm.load_experts(tmp_path, 0, device, precision="w4a4")
    runner = runner_for(lists, device)
    runner.set_swiglu_limit(layer.limit)
    assert same_bits(layer(call[0], call[2], call[1]), runner(*call))


def test_the_runners_errors(device, lists, call):
    runner = CuTeDSLMoERunner(E, H, I, device=device)
    with pytest.raises(RuntimeError, match="prepare_weights_direct"):
        runner._ensure_stacked()
    with pytest.raises(ValueError, match="the length of l1_gs must be 3, the number of experts, got 2"):
        runner.prepare_weights_direct(*lists[:2], lists[2][:2], *lists[3:])
    runner.prepare_weights_direct(*lists[:4], [scales[:6] for scales in lists[4]], lists[5])
    runner._ensure_stacked()
    with pytest.raises(ValueError, match=r"l2_sf\[0\] must be \[12, 448\], got \(6, 448\)"):
        runner.run(*call)
    runner.prepare_weights_direct(*lists)
    with pytest.raises(ValueError, match=r"hidden_states must be \[T, 448\], got \(16, 64\)"):
        runner.run(call[0][:, :64], *call[1:])
    with pytest.raises(ValueError, match="hidden_size must be 448, that of the runner, got 64"):
        nvfp4_moe_gemm(*call, register_runner(runner), 64)
    with pytest.raises(ValueError, match=r"runner_id must be a number from register_runner.*got -1"):
        nvfp4_moe_gemm(*call, -1, H)


def test_the_quantisers(device):
    x = randn(6, 4, 160, device=device, std=30)
    codes, scales, g = bridge.quantize_to_nvfp4(x)
    assert (codes.shape, codes.dtype, scales.shape, scales.dtype) == ((6, 4, 80), FP4, (6, 4, 10), E4M3)
    assert (g.shape, g.item()) == ((), pytest.approx(x.abs().max().item() / 2688))
    assert error(decode(codes.view(24, 80), scales.view(24, 10)) * g.item(), x.view(24, 160)) < 0.1
    for given in g, g.item(), g[None]:
        assert all(map(same_bits, as_bytes(bridge.quantize_activation_nvfp4(x, given)), as_bytes((codes, scales))))
    assert bridge.quantize_activation_nvfp4(x, g / 100)[1].float().max() == 448

    *by_column, same = bridge.quantize_weight_to_nvfp4(x.view(24, 160).T.contiguous())
    assert same == g
    for transposed, expected in zip(as_bytes(by_column), as_bytes((codes, scales)), strict=True):
        assert transposed.is_contiguous()
        assert torch.equal(transposed.T, expected.flatten(0, 1))
    with pytest.raises(ValueError, match="block_size must be 16, that of NVFP4, got 32"):
        bridge.quantize_to_nvfp4(x, 32)
    with pytest.raises(ValueError, match=r"x_bf16 must be .* a multiple of 16, got \(6, 4, 40\)"):
        bridge.quantize_to_nvfp4(x[..., :40])


def as_bytes(tensors):
    return [tensor.view(torch.uint8) for tensor in tensors]


@pytest.mark.parametrize("counts", [[2, 2, 0], [0, 129, 128], [0, 0, 0], [1, 1, 300]])
@pytest.mark.parametrize("columns", [448, 5])
def test_both_assemblies_of_scales(device, lists, counts, columns):
    scales = torch.randint(1, 127, (sum(counts), columns), dtype=torch.uint8).to(device).view(E4M3)
    offsets = torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
    runner = runner_for(lists, device)
    runner._ensure_stacked()
    buffers = runner._padded_x_sf_buf_l1, runner._per_expert_scale_bufs_l1
    parts = [swizzled(part) for part in as_bytes(scales.split(counts))]
    expected = torch.cat(parts).view(-1, 4 * ceil_div(columns, 4))
    for assembled in (
        bridge.assemble_scales_2d_side(scales.split(counts)),
        runner._assemble_scales_cudagraph_safe(scales, offsets, *buffers),
    ):
        assert assembled.dtype == E4M3
        assert torch.equal(assembled.view(torch.uint8).cpu(), expected)
    for part, flat in zip(scales.split(counts), parts, strict=True):
        assert torch.equal(pad_and_swizzle_single(part).view(torch.uint8).cpu(), flat)


@pytest.mark.gpu
def test_a_graph_assembles_scales_for_new_offsets():
    runner = CuTeDSLMoERunner(E, H, I)
    scales = torch.randint(1, 127, (200, 28), dtype=torch.uint8, device="cuda").view(E4M3)
    offsets = torch.tensor([0, 200, 200, 200], dtype=torch.int32, device="cuda")
    runner._assemble_scales_cudagraph_safe(scales, offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = runner._assemble_scales_cudagraph_safe(scales, offsets).view(torch.uint8)
    offsets.copy_(torch.tensor([0, 3, 70, 200]))
    graph.replay()
    assert torch.equal(out[:512], bridge.assemble_scales_2d_side(scales.split([3, 67, 130])).view(torch.uint8))
    assert not out[512:].any()

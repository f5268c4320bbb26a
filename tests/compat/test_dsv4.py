import pytest
import torch

import nibblemoe as nm
from nibblemoe.compat.dsv4.layers.grouped_linear import Nvfp4GroupedLinear
from nibblemoe.compat.dsv4.ops.rope import inverse_rope_bf16
from tests.builders import same_bits
from tests.oracle import decode, encode, error, randn

G, HEADS, D, R = 4, 2, 256, 96
K = HEADS * D


def test_inverse_rope_turns_the_last_pairs_back(device, compile_whole):
    o, angles, positions = randn(5, 6, 512, device=device), 6 * torch.rand(50, 32), torch.randint(50, (5,))
    arguments = o.clone(), positions.to(device), torch.cat([angles.cos(), angles.sin()], 1).to(device)
    out = inverse_rope_bf16(*arguments)
    pairs = torch.view_as_complex(o[..., 448:].cpu().float().unflatten(2, (32, 2)))
    turned = pairs * torch.polar(torch.ones(()), -angles[positions, None])
    assert error(out[..., 448:], torch.view_as_real(turned).flatten(2)) < 2e-3
    assert same_bits(out[..., :448], o[..., :448])
    assert same_bits(arguments[0], o)
    assert same_bits(compile_whole(inverse_rope_bf16)(*arguments), out)
    with pytest.raises(ValueError, match=r"cos_sin_cache must be \[positions, 32\], got \(50, 64\)"):
        inverse_rope_bf16(*arguments, 480, 32)


@pytest.fixture
def weight(device):
    """[G, K, R], with groups of unlike magnitude."""
    return (
        randn(G, K, R, device=device, std=0.1) * torch.tensor([1, 2, 0.25, 1]).to(device, torch.bfloat16)[:, None, None]
    )


def test_the_projection(device, weight, compile_whole):
    layer, o = Nvfp4GroupedLinear(G, HEADS, D, R, device=device), randn(9, G * HEADS, D, device=device, std=2)
    layer.set_bf16_weight(weight)
    layer.finalize_weights()
    layer._ensure_initialized()
    exact = torch.einsum("tgk,gkr->tgr", o.view(9, G, K).double(), weight.double())
    assert error(layer(o), exact) < 0.145  # before calibration too: nothing saturates

    assert layer.compute_activation_global_scale(o) is None
    scale = layer._activation_global_scale
    assert scale == pytest.approx(o.abs().max().item() / 2688)
    out = layer.run(o)
    assert out.dtype == torch.bfloat16
    for group in range(G):
        rows = decode(*encode(o.view(9, G, K)[:, group], global_scale=scale)) * scale
        expected = rows @ nm.quantize(weight[group].T).dequantize().cpu().double().T
        assert error(out[:, group], expected) < 4e-3
        assert 0.11 < error(out[:, group], exact[:, group]) < 0.15  # two operands at 0.095
    assert same_bits(compile_whole(layer.run)(o), out)


def test_the_three_ways_to_give_weights_agree(device, weight):
    o, stored = randn(3, G * HEADS, D, device=device), nm.quantize(weight.mT)
    layers = [Nvfp4GroupedLinear(G, HEADS, D, R, device=device) for _ in range(3)]
    layers[0].set_bf16_weight(weight)
    layers[1].set_bf16_weight(weight.mT.flatten(0, 1))
    layers[0]._activation_global_scale = layers[1]._activation_global_scale = 2**-9
    layers[2].load_nvfp4_weight(
        stored.codes.flatten(0, 1), stored.scales.flatten(0, 1), stored.global_scale, torch.tensor(2**-9)
    )
    assert layers[2]._activation_global_scale == 2**-9
    assert all(same_bits(layer(o), layers[0](o)) for layer in layers[1:])


def test_errors(device, weight):
    layer = Nvfp4GroupedLinear(G, HEADS, D, R, device=device)
    with pytest.raises(RuntimeError, match="no weights yet"):
        layer.finalize_weights()
    with pytest.raises(ValueError, match=r"w must be \[4, 512, 96\] or \[384, 512\], got \(4, 96, 512\)"):
        layer.set_bf16_weight(weight.mT)
    layer.set_bf16_weight(weight)
    with pytest.raises(ValueError, match=r"o must be \[T, 8, 256\], got \(3, 4, 512\)"):
        layer.run(randn(3, G, K, device=device))
    with pytest.raises(TypeError, match=r"o must be .*got torch.float64"):
        layer.run(randn(3, G * HEADS, D, device=device, dtype=torch.float64))

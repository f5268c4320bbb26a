"""`rope` against complex multiplication in float64, and against transformers."""

import pytest
import torch

from nibblemoe.ops.rotary import rope
from tests.ops.views import LAYOUTS, assert_rounded_once, filler_is_intact, placed, randn, repeated

ENTRIES = 50


def table(width, dtype=torch.float32):
    angles = torch.arange(ENTRIES)[:, None] * 100 ** -(torch.arange(0, width, 2) / width)
    return torch.cat((angles.cos(), angles.sin()), 1).to(dtype)


def some_positions(*shape):
    return torch.randint(ENTRIES, shape, generator=torch.Generator().manual_seed(0))


def assert_turned(out, x, positions, cos_sin, interleaved=False, at_end=False, inverse=False):
    half = cos_sin.shape[1] // 2
    first = torch.arange(half) * (2 if interleaved else 1) + (x.shape[-1] - 2 * half if at_end else 0)
    second = first + (1 if interleaved else half)
    turn = torch.complex(*cos_sin.double()[positions].unsqueeze(-2).chunk(2, -1))
    exact = x.to(torch.float64, copy=True)
    turned = torch.complex(exact[..., first], exact[..., second]) * (turn.conj() if inverse else turn)
    exact[..., first], exact[..., second] = turned.real, turned.imag
    assert_rounded_once(out, exact, x.dtype, slack=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("q_heads", "k_heads", "width", "at_end", "dtype", "table_dtype"),
    [
        ((32, 128), (4, 128), 128, False, torch.bfloat16, torch.bfloat16),
        ((6, 256), (6, 256), 64, False, torch.float16, torch.float32),
        ((19, 512), (1, 64), 64, True, torch.bfloat16, torch.float32),
        ((3, 81), (2, 700), 30, True, torch.float32, torch.float32),
    ],
)
def test_every_style(device, q_heads, k_heads, width, at_end, dtype, table_dtype, interleaved):
    q, k = randn(2, 3, *q_heads, dtype=dtype), randn(2, 3, *k_heads, dtype=dtype, seed=1)
    positions, cos_sin = some_positions(2, 3), table(width, table_dtype)
    for inverse in False, True:
        style = {"interleaved": interleaved, "at_end": at_end, "inverse": inverse}
        given = [placed(value, device) for value in (q, k, positions, cos_sin)]
        for results in repeated(rope, *given, **style), rope(*given, **style, inplace=True):
            assert_turned(results[0], q, positions, cos_sin, **style)
            assert_turned(results[1], k, positions, cos_sin, **style)


def test_agrees_with_transformers(device):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q, k, positions, cos_sin = randn(2, 4, 5, 32), randn(2, 2, 5, 32), some_positions(2, 5), table(32)
    cos, sin = (half.repeat(1, 1, 2) for half in cos_sin[positions].chunk(2, -1))
    given = q.transpose(1, 2), k.transpose(1, 2), positions, cos_sin
    results = repeated(rope, *(value.to(device) for value in given))
    torch.testing.assert_close([out.transpose(1, 2) for out in results], llama.apply_rotary_pos_emb(q, k, cos, sin))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_turns_slices_of_a_fused_projection_in_place(device, layout):
    qkv, positions, cos_sin = randn(7, 9 * 64, dtype=torch.bfloat16), some_positions(7), table(32)
    given = placed(qkv, device, layout)
    before, after = (each.unflatten(1, (9, 64)).split([5, 2, 2], 1) for each in (qkv, given))
    rope(*after[:2], placed(positions.int(), device, layout), placed(cos_sin, device, layout), inplace=True)
    assert_turned(after[0], before[0], positions, cos_sin)
    assert_turned(after[1], before[1], positions, cos_sin)
    assert torch.equal(after[2].cpu(), before[2])
    assert filler_is_intact(given)


def test_a_position_outside_the_table_gives_nan_for_its_token_alone(device):
    positions = torch.tensor([ENTRIES - 1, 0, ENTRIES, -1, 2**32 + 1, -(2**63)])
    q, cos_sin = randn(6, 3, 48, dtype=torch.float16), table(32)
    surrounded = cos_sin.repeat(3, 1).to(device)[ENTRIES:-ENTRIES]  # so that a read outside would find numbers
    out, k = rope(q.to(device), None, positions.to(device), surrounded)
    assert k is None
    assert_turned(out[:2], q[:2], positions[:2], cos_sin)
    assert out[2:, :, :32].isnan().all()
    assert torch.equal(out[..., 32:].cpu(), q[..., 32:])


def test_no_tokens(device):
    q = torch.empty(0, 4, 32, device=device)
    results = repeated(rope, q, q[:, :1], some_positions(0).to(device), table(32).to(device))
    assert [out.shape for out in results] == [(0, 4, 32), (0, 1, 32)]

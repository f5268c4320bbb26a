"""Linear layers that take the CPU kernel for single tokens."""

import copy

import torch
from torch import nn

from nibblemoe.integrations.transformers import cpu_linear


def test_only_a_single_bfloat16_token_that_needs_no_gradient_takes_the_kernel(monkeypatch):
    calls, row_linear = [], cpu_linear.row_linear
    monkeypatch.setattr(cpu_linear, "row_linear", lambda *given: calls.append(1) or row_linear(*given))
    plain = nn.Sequential(nn.Linear(48, 20).bfloat16()).requires_grad_(False)
    ours, x = copy.deepcopy(plain), torch.randn(2, 1, 48).bfloat16()
    cpu_linear.use_cpu_kernel(ours)
    assert isinstance(ours[0], nn.Linear)
    assert list(ours.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(ours(x[:1]), plain(x[:1]))
    assert calls == [1]

    assert torch.equal(ours(x), plain(x))
    with torch.autocast("cpu", torch.float16):
        assert ours(x[:1]).dtype == torch.float16
    wanted = x[:1].clone().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(model(wanted).sum(), wanted)[0] for model in (ours, plain)))
    assert torch.equal(ours.float()(x[:1].float()), plain.float()(x[:1].float()))
    assert calls == [1]

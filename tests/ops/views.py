"""Inputs in awkward memory, and the comparisons that the tests of the single ops share."""

import torch

from tests.builders import poisoned, same_bits

LAYOUTS = ("contiguous", "sliced", "shifted", "transposed")


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def placed(values, device, layout="contiguous"):
    """A copy on `device`. "sliced" and "shifted" lie amid a filler: the first aligned, the second not."""
    if layout == "contiguous":
        return values.to(device, copy=True)
    if layout == "transposed":
        return values.to(device, copy=True).transpose(0, -1).contiguous().transpose(0, -1)
    start, width = 8 if layout == "sliced" else 1, values.shape[-1]
    filler = torch.nan if values.is_floating_point() else 1
    buffer = torch.full((*values.shape[:-1], width + 2 * start), filler, dtype=values.dtype, device=device)
    return buffer[..., start:-start].copy_(values)


def filler_is_intact(view):
    return view._base is None or view._base.isnan().sum() == view._base.numel() - view.numel()


def repeated(op, *arguments, **keywords):
    """The op's results from poisoned buffers, on the CPU. A second call must give the same bits."""
    with poisoned():
        first = op(*arguments, **keywords)
    second = op(*arguments, **keywords)
    pairs = list(zip(first, second, strict=True)) if isinstance(first, tuple) else [(first, second)]
    for one, other in pairs:
        assert one.is_contiguous()
        assert one.device == arguments[0].device
        assert one.numel() == 0 or same_bits(one.flatten(), other.flatten())
    return tuple(one.cpu() for one, _ in pairs) if isinstance(first, tuple) else first.cpu()


def assert_rounded_once(out, exact, dtype, slack=0.0):
    """Within half a unit of `dtype`'s last place of a float64 result, beyond the error of float32 arithmetic."""
    assert out.dtype == dtype
    info = torch.finfo(dtype)
    torch.testing.assert_close(out.cpu().double(), exact, rtol=info.eps / 2 + 4e-6, atol=info.eps * info.tiny + slack)

"""Rotary position embedding: each pair (a, b) of a head becomes (a cos - b sin, b cos + a sin)."""

import torch


def rope(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    *,
    interleaved: bool = False,
    at_end: bool = False,
    inverse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What `ops.rope` computes."""
    known = (positions >= 0) & (positions < cos_sin.shape[0])
    entries = cos_sin[positions.where(known, 0).long()].float().where(known[..., None], torch.nan)
    cos, sin = entries[..., None, :].chunk(2, dim=-1)
    sin = -sin if inverse else sin
    width = cos_sin.shape[1]

    def rotate(x: torch.Tensor) -> torch.Tensor:
        start = x.shape[-1] - width if at_end else 0
        part = x[..., start : start + width].float()
        a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, dim=-1)
        turned = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1 if interleaved else -2).flatten(-2)
        return torch.cat((x[..., :start], turned.to(x.dtype), x[..., start + width :]), dim=-1)

    return rotate(q), None if k is None else rotate(k)

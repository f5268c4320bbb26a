"""Picks each block's scale for the least squared error, among the scales around that of plain rounding.

Plain rounding puts a block's largest value on code 6. A slightly smaller scale clips that value and serves the rest
better; one about 1.5 times larger puts it on code 4, and avoids the wide gap between codes 4 and 6.

Every step is a correctly rounded float32 operation on single elements, in a fixed order, so all devices choose alike.
"""

import torch

from nibblemoe.formats.rounding import CODE_MAX, E8M0_MAX_BYTE, one_if_zero

# Steps from the plain scale's byte, and the bytes allowed. An E4M3 step is 6 to 12%, and an E8M0 step doubles.
_CANDIDATES = {
    torch.float8_e4m3fn: ((-1, 1, 4, 5, 3, 6, -2, 2), 0x01, 0x7E),
    torch.float8_e8m0fnu: ((1, -1), 0, E8M0_MAX_BYTE),
}
_EXPONENT_BITS = 0x7F800000
_CARRIER = 2.0**22  # a float32 this many times a power of two keeps only halves of that power


def best_scales(values: torch.Tensor, plain: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """The scales [...] for float32 blocks [..., block]. A block keeps its `plain` scale unless another is better."""
    steps, lowest, highest = _CANDIDATES[plain.dtype]
    sizes = values.movedim(-1, 0).contiguous().abs()  # [block, ...]: a block's sum is then one of whole rows
    best = start = plain.view(torch.uint8)
    least = _error(sizes, one_if_zero(plain.float() * global_scale))
    for step in steps:
        candidate = (start.short() + step).clamp_(lowest, highest).to(torch.uint8)
        error = _error(sizes, one_if_zero(candidate.view(plain.dtype).float() * global_scale))
        best, least = torch.where(error < least, candidate, best), least.fmin(error)
    return best.view(plain.dtype)


def _error(sizes: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    """The squared error [...] of sizes [block, ...] rounded to codes of `unit`, in float64, which cannot overflow."""
    scaled = sizes / unit
    binade = (scaled.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
    rounded = scaled.add(binade, alpha=_CARRIER).sub_(binade, alpha=_CARRIER).clamp_(max=CODE_MAX)
    squares = rounded.sub_(scaled).square_()
    while len(squares) > 1:
        first, second = squares.chunk(2)
        squares = first.add_(second)
    return unit.double().square_().mul_(squares[0])

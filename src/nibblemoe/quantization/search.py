"""Picks each block's scale for the least squared error, among the scales around that of plain rounding.

Plain rounding puts a block's largest value on code 6. A slightly smaller scale clips that value and serves the rest
better; one about 1.5 times larger puts it on code 4, and avoids the wide gap between codes 4 and 6.

In a trained model, the few columns that hold an outlying weight tend to meet its few huge activations, so an error
anywhere in such a column counts for more. Even so, no block takes a scale under which its unweighted error would grow.

Blocks lie along the last axis here, so that every step is one rounded operation on whole rows, in a fixed order, and
all devices choose alike. `search_cpu` is `least_error` as a compiled loop.
"""

import functools

import torch

from nibblemoe.formats.rounding import E8M0_MAX_BYTE, nearest_values, one_if_zero

# Steps from the plain scale's byte, and the bytes allowed. An E4M3 step is 6 to 12%, and an E8M0 step doubles.
_CANDIDATES = {
    torch.float8_e4m3fn: ((0, -2, -1, 1, 2, 3, 4, 5, 6, 7), 0x01, 0x7E),
    torch.float8_e8m0fnu: ((0, -1, 1), 0, E8M0_MAX_BYTE),
}
_OUTLIER = 8.0  # times its row's root mean square, which a normal distribution does not reach
_OUTLIER_RARITY = 64  # at most one column in this many counts for more
_OUTLIER_IMPORTANCE = 16.0


def column_peaks(rows: torch.Tensor) -> torch.Tensor:
    """The largest weight [..., K] in each column of [..., N, K], in units of its row's root mean square."""
    rows = rows.to(torch.float64, copy=True).abs_()
    typical = torch.linalg.vector_norm(rows, dim=-1, keepdim=True) * rows.shape[-1] ** -0.5
    return rows.div_(one_if_zero(typical)).amax(-2).float()


def column_importance(peaks: torch.Tensor) -> torch.Tensor:
    """How much an error counts in each column [..., K], given the whole matrix's `column_peaks`."""
    if peaks.shape[-1] < _OUTLIER_RARITY:
        return torch.ones_like(peaks)
    common = peaks.topk(peaks.shape[-1] // _OUTLIER_RARITY + 1).values[..., -1:]
    return torch.where(peaks > common.clamp(min=_OUTLIER), _OUTLIER_IMPORTANCE, torch.ones_like(peaks))


def candidate_scales(plain: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes [C, ...] of the scales to try, the `plain` one first, and the value of code 1.0 under each."""
    steps, table = _steps_and_values(plain.dtype, plain.device)
    candidates = plain.view(torch.uint8).int() + steps.view(-1, *[1] * plain.ndim)
    candidates.clamp_(*_CANDIDATES[plain.dtype][1:])
    return candidates, table.index_select(0, candidates.flatten()).view(candidates.shape).mul_(global_scale)


@functools.cache
def _steps_and_values(dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    steps, _, highest = _CANDIDATES[dtype]
    values = torch.arange(highest + 1, dtype=torch.uint8, device=device).view(dtype).float()
    return torch.tensor(steps, dtype=torch.int32, device=device), values


def best_scales(
    values: torch.Tensor, importance: torch.Tensor, plain: torch.Tensor, global_scale: torch.Tensor
) -> torch.Tensor:
    """The scales [...] for float32 blocks [..., block]. A block keeps its `plain` scale unless another is better."""
    candidates, units = (each.flatten(1) for each in candidate_scales(plain, global_scale))
    sizes, importance = (each.expand_as(values).movedim(-1, 0).contiguous().flatten(1) for each in (values, importance))
    choose = least_error
    if values.is_cpu:
        from nibblemoe.quantization import search_cpu  # Numba is slow to import

        choose = search_cpu.least_error
    best = choose(sizes.abs(), importance, units)
    return candidates.gather(0, best[None]).to(torch.uint8).view(plain.dtype).view(plain.shape)


def least_error(sizes: torch.Tensor, importance: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    """Which of `units` [C, blocks] is the best value of code 1.0 for each block of `sizes` [block, blocks]."""
    factors = torch.stack([torch.ones_like(importance), importance], 1)
    limit, least = _errors(sizes, factors, units[0])
    best = torch.zeros_like(least, dtype=torch.int64)
    for index in range(1, len(units)):
        error, weighted = _errors(sizes, factors, units[index])
        better = (weighted < least) & (error <= limit)
        best, least = best.masked_fill_(better, index), weighted.where(better, least)
    return best


def _errors(sizes: torch.Tensor, factors: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    """Each block's squared error [2, blocks] under two sets of `factors`, in float64, which cannot overflow."""
    scaled = sizes / unit
    terms = nearest_values(scaled).sub_(scaled).square_()[:, None] * factors
    return unit.double().square_() * functools.reduce(torch.add, terms)

"""GPTQ for block-scaled formats: rounds a row w to the q with a small (w - q)' H (w - q), for its inputs' Hessian H.

With H = R R' and R upper triangular, that loss is the sum over columns k of (sum of R[j, k] (w - q)[j] for j <= k)^2.
So columns are rounded in turn, each towards the value that cancels the errors before it. Unlike the usual statement of
GPTQ, this needs no inverse of H.

Blocks go by falling weight in H, as do the columns within each, and are stored in their own places. A block's scale is
chosen when its turn comes: the block is rounded under every candidate, and the one with the least loss stays.

Matrices are held transposed, [E, K, N], so that a step is one operation on a column of all the experts.
"""

import torch

from nibblemoe.formats.rounding import nearest_codes, nearest_values
from nibblemoe.formats.spec import Format, join_nibbles
from nibblemoe.formats.tensor import Fp4Tensor
from nibblemoe.quantization.search import candidate_scales
from nibblemoe.quantization.weights import global_scale_for, plain_scales

_PANEL = 128  # columns that take the errors of all earlier ones in one product


@torch.no_grad()
def gptq(w: torch.Tensor, hessian: torch.Tensor, largest: torch.Tensor, spec: Format) -> Fp4Tensor:
    """Round float32 `w` [E, N, K] for a positive definite `hessian` [E, K, K], under the `largest` [E] weights."""
    global_scale, order = global_scale_for(largest, spec), _order(hessian.diagonal(dim1=1, dim2=2), spec.block)
    across, within, pivots = _feedback(hessian, order, spec.block)
    each = torch.arange(len(w), device=w.device)[:, None]
    errors = (w.mT / global_scale[:, None, None]).contiguous()[each, order]  # weights, until their turn has come
    values, scales, one = torch.empty_like(errors), [], torch.ones_like(largest[0])
    choose = least_loss
    if w.is_cpu:
        from nibblemoe.quantization import search_cpu  # Numba is slow to import

        choose = search_cpu.least_loss
    for start in range(0, w.shape[2], _PANEL):
        panel = slice(start, start + _PANEL)
        targets = torch.baddbmm(errors[:, panel], across[:, panel, :start], errors[:, :start])
        for number, target in enumerate(targets.split(spec.block, 1), start // spec.block):
            block = slice(number * spec.block, (number + 1) * spec.block)
            done = slice(start, block.start)
            target = torch.baddbmm(target, across[:, block, done], errors[:, done])
            candidates, units = candidate_scales(plain_scales(target.abs().amax(1), one, spec), one)
            best, values[:, block] = choose(
                target, within[:, number].contiguous(), pivots[:, block].contiguous(), units
            )
            errors[:, block].addcmul_(values[:, block], units.gather(0, best[None])[0, :, None], value=-1)
            scales.append(candidates.gather(0, best[None])[0].to(torch.uint8))
    codes = torch.stack([nearest_codes(matrix) for matrix in values])[each, order.argsort()]
    stored = torch.stack(scales, 1)[each, order[:, :: spec.block].argsort()]
    return Fp4Tensor(join_nibbles(codes.mT).contiguous(), stored.mT.contiguous().view(spec.scale_dtype), global_scale)


def _order(weights: torch.Tensor, block: int) -> torch.Tensor:
    """The columns [E, K] in the order of their turns, in which each block stays together."""
    blocks = weights.unflatten(1, (-1, block))
    first = blocks.sum(2).argsort(descending=True, stable=True)[..., None]
    return (first * block + blocks.take_along_dim(first, 1).argsort(descending=True, stable=True)).flatten(1)


def _feedback(hessian: torch.Tensor, order: torch.Tensor, block: int) -> tuple[torch.Tensor, ...]:
    """How much of column j's error column k takes, at [k, j]: for j in an earlier block [E, K, K], and for j in its
    own [E, K/block, block, block]. Also what an error that is left costs in each column [E, K]."""
    backwards = order.flip(1)
    each = torch.arange(len(order), device=order.device)[:, None]
    ordered = hessian[each, backwards].gather(2, backwards[:, None].expand_as(hessian))
    factor = torch.linalg.cholesky(ordered).mT.flip(1, 2)  # R'
    rows = factor.unflatten(1, (-1, block))
    own = rows.unflatten(3, (-1, block)).diagonal(dim1=1, dim2=3).movedim(3, 1)
    identity = torch.eye(block, dtype=own.dtype, device=own.device).expand_as(own)
    across = torch.linalg.solve_triangular(own, identity, upper=False) @ rows
    roots = own.diagonal(dim1=2, dim2=3)
    return across.flatten(1, 2), own / roots[..., None], roots.square().flatten(1)


def least_loss(
    target: torch.Tensor, feedback: torch.Tensor, pivots: torch.Tensor, units: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of `units` [C, E, N] suits each block of `target` [E, block, N], and its codes' values under that one."""
    scaled = target.movedim(1, 0).contiguous()[:, None] / units  # [block, C, E, N]
    moved, shares, values = scaled.clone(), feedback.permute(2, 1, 0)[:, :, None, :, None], []
    for column in range(len(scaled)):
        values.append(nearest_values(moved[column]))
        moved[column + 1 :].addcmul_(shares[column, column + 1 :], scaled[column] - values[-1])
    rounded = torch.stack(values)
    loss = moved.sub_(rounded).square_().mul_(pivots.T[:, None, :, None]).sum(0)
    best = loss.mul_((units / units[0]).square_()).argmin(0)
    return best, rounded.take_along_dim(best[None, None], 1)[:, 0].movedim(0, 1)

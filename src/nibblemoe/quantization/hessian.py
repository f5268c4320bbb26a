"""The second moments of a matrix's inputs, and from them a Hessian that holds for text unlike the sample.

A few thousand tokens give a poor estimate in a thousand dimensions, and GPTQ pushes its errors into the directions
that the sample happens to lack. So the estimate is drawn towards a prior, its correlations are weakened, and it is
damped far more than is usual. That also keeps it positive definite in float32, whatever the sample.

The few columns that carry an attention sink's huge activations are another matter. They always rise together, every
later token depends on them, and they can cancel each other's errors, so their correlations are kept. Their weight is
bounded, or the rest of the matrix would be spent on them.
"""

from dataclasses import dataclass

import torch

PRIOR_TOKENS = 256  # what the prior is worth
_STRIP = 256  # rows of the upper triangle in one product
_ORDINARY = 0.95  # the share of columns that is free of huge activations
_HUGE, _LARGEST = 30.0, 1e5  # in ordinary second moments: where a column starts to count as huge, and the bound
_JITTER = 1e-3  # of each column's own second moment, which is well above float32's error in the factorisation


@dataclass(frozen=True)
class Shrinkage:
    correlations: float  # the share of them that is removed
    damping: float  # as a share of an ordinary column's second moment


# Chosen on two layers of Granite, by their error on a text of another kind than the sample.
INPUTS = Shrinkage(0.2, 0.1)
ACTIVATIONS = Shrinkage(0.5, 0.35)  # of one expert, whose tails are heavy and whose true correlations are weak


class Moments:
    """For a stack of matrices with K columns. Each token has a weight, by which its error is multiplied."""

    def __init__(self, matrices: int, columns: int, device: torch.device):
        self._upper = torch.zeros(matrices, columns, columns, dtype=torch.float32, device=device)
        self._powers = torch.zeros(matrices, 2, dtype=torch.float64, device=device)  # sums of weights^2 and ^4

    def add(self, matrix: int, rows: torch.Tensor, weights: torch.Tensor) -> None:
        """`rows` are [T, K] and `weights` [T, 1]. A weight of 0 leaves its token out."""
        rows, squares = rows * weights, weights.double().square()
        self._powers[matrix] += torch.cat([squares, squares.square()], 1).sum(0)
        for at in range(0, rows.shape[1], _STRIP):
            self._upper[matrix, at : at + _STRIP, at:].addmm_(rows[:, at : at + _STRIP].T, rows[:, at:])

    def mean(self, prior: torch.Tensor | None = None) -> torch.Tensor:
        """[E, K, K], drawn towards `prior` [1, K, K], or else towards uncorrelated columns of an ordinary size."""
        mass, fourth = self._powers.unbind(1)
        tokens = (mass.square() / fourth).nan_to_num(0)  # as many of equal weight would say as much
        share = (PRIOR_TOKENS / (tokens + PRIOR_TOKENS)).float()[:, None]
        mean = self._upper.triu().add_(self._upper.triu(1).mT).div_(mass.float().clamp(min=1e-30)[:, None, None])
        ordinary = _ordinary(mean)
        mean.mul_(1 - share[..., None])
        if prior is not None:
            return mean.addcmul_(share[..., None], prior)
        mean.diagonal(dim1=1, dim2=2).add_(share * ordinary)
        return mean

    def hessian(self, shrinkage: Shrinkage, prior: torch.Tensor | None = None) -> torch.Tensor:
        """[E, K, K], in units of an ordinary column's second moment."""
        mean = self.mean(prior)
        mean.div_(_ordinary(mean)[..., None])
        sizes = mean.diagonal(dim1=1, dim2=2).clone()
        shares = (_LARGEST / sizes.amax(1, keepdim=True)).maximum(_HUGE / sizes).clamp(max=1)
        roots = (shares * (1 - shrinkage.correlations)).sqrt()
        added = shares * (shrinkage.correlations * sizes.clamp(max=_HUGE) + _JITTER * sizes) + shrinkage.damping
        mean.mul_(roots[:, None]).mul_(roots[..., None]).diagonal(dim1=1, dim2=2).add_(added)
        return mean


def _ordinary(mean: torch.Tensor) -> torch.Tensor:
    """The mean [E, 1] of the diagonal without its largest entries. It is positive even if most columns are dead."""
    sizes = mean.diagonal(dim1=1, dim2=2).sort().values
    usual = sizes[:, : int(_ORDINARY * sizes.shape[1])].mean(1, keepdim=True)
    return usual.maximum(1e-12 * sizes[:, -1:]).clamp(min=1e-30)

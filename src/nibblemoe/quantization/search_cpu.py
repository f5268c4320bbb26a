"""`search.least_error` as a compiled loop: the same operations in the same order, without the trips through memory."""

import numba
import numpy as np
import torch

from nibblemoe.formats.rounding import CARRIER, CODE_MAX

_CODE_MAX, _CARRIER = np.float32(CODE_MAX), np.float32(CARRIER)
_ONE, _TWO, _FOUR = np.float32(1), np.float32(2), np.float32(4)


def least_error(sizes: torch.Tensor, importance: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(_least_error(sizes.numpy(), importance.numpy(), units.numpy()))


@numba.njit(nogil=True, error_model="numpy")
def _least_error(sizes: np.ndarray, importance: np.ndarray, units: np.ndarray) -> np.ndarray:
    blocks = sizes.shape[1]
    best, least, limit = np.zeros(blocks, np.int64), np.empty(blocks), np.empty(blocks)
    for index in range(len(units)):
        unit, errors, weighted = units[index], np.zeros(blocks, np.float32), np.zeros(blocks, np.float32)
        for row in range(len(sizes)):
            for at in range(blocks):
                scaled = sizes[row, at] / unit[at]
                carrier = _CARRIER * (_ONE if scaled < _TWO else _TWO if scaled < _FOUR else _FOUR)
                error = min(scaled + carrier - carrier, _CODE_MAX) - scaled
                errors[at] += error * error
                weighted[at] += error * error * importance[row, at]
        for at in range(blocks):
            square = np.float64(unit[at]) * np.float64(unit[at])
            if index == 0:
                least[at], limit[at] = square * weighted[at], square * errors[at]
            better = (square * weighted[at] < least[at]) & (square * errors[at] <= limit[at])
            best[at] = index if better else best[at]
            least[at] = square * weighted[at] if better else least[at]
    return best

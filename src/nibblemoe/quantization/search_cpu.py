"""The searches for a block's scale as compiled loops, without the trips through memory.

`least_error` is that of `search`, with the same operations in the same order. `least_loss` is that of `gptq`.
"""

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


def least_loss(
    target: torch.Tensor, feedback: torch.Tensor, pivots: torch.Tensor, units: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    best, values = _least_loss(target.numpy(), feedback.numpy(), pivots.numpy(), units.numpy())
    return torch.from_numpy(best), torch.from_numpy(values)


@numba.njit(nogil=True, error_model="numpy")
def _least_loss(
    target: np.ndarray, feedback: np.ndarray, pivots: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    matrices, block, rows = target.shape
    best, values = np.zeros((matrices, rows), np.int64), np.empty_like(target)
    errors, rounded = np.empty_like(target[0]), np.empty_like(target[0])
    moved, loss, least = np.empty(rows, np.float32), np.empty(rows, np.float32), np.empty(rows, np.float32)
    for matrix in range(matrices):
        for index in range(len(units)):
            unit, plain = units[index, matrix], units[0, matrix]
            loss[:] = 0
            for column in range(block):
                own, error, value, pivot = (
                    target[matrix, column],
                    errors[column],
                    rounded[column],
                    pivots[matrix, column],
                )
                for at in range(rows):
                    moved[at] = error[at] = own[at] / unit[at]
                for earlier in range(column):
                    share, other = feedback[matrix, column, earlier], errors[earlier]
                    for at in range(rows):
                        moved[at] += share * other[at]
                for at in range(rows):
                    size = abs(moved[at])
                    carrier = _CARRIER * (_ONE if size < _TWO else _TWO if size < _FOUR else _FOUR)
                    value[at] = np.copysign(min(size + carrier - carrier, _CODE_MAX), moved[at])
                for at in range(rows):
                    error[at] -= value[at]
                    loss[at] += (moved[at] - value[at]) * (moved[at] - value[at]) * pivot
            for at in range(rows):
                loss[at] *= (unit[at] / plain[at]) * (unit[at] / plain[at])
                if index == 0 or loss[at] < least[at]:
                    least[at], best[matrix, at] = loss[at], index
            for column in range(block):
                chosen, value, indices = values[matrix, column], rounded[column], best[matrix]
                for at in range(rows):
                    kept, new = chosen[at], value[at]
                    chosen[at] = new if indices[at] == index else kept
    return best, values

import math

import pytest
import torch

from nibblemoe.measure.error import worst_row_error


@pytest.mark.parametrize(
    ("out", "expected", "error"),
    [
        ([[300, 400], [3, 4.5]], [[300, 400], [3, 4]], 0.1),
        ([[0, 0], [3, 4.5]], [[0, 0], [3, 4]], 0.1),
        ([[0, 0]], [[0, 0]], 0),
        ([[0, 1e-6], [3, 4]], [[0, 0], [3, 4]], math.inf),
        ([[math.nan, 0], [3, 4]], [[0, 0], [3, 4]], math.inf),
        ([[3, 4]], [[3, math.nan]], math.inf),
        ([[math.inf, 4]], [[3, 4]], math.inf),
    ],
)
def test_worst_row_error(out, expected, error):
    assert worst_row_error(torch.tensor(out), torch.tensor(expected)) == pytest.approx(error)


def test_outputs_of_another_shape_are_not_broadcast():
    with pytest.raises(ValueError, match=r"\(1, 2\), expected \(3, 2\)"):
        worst_row_error(torch.ones(1, 2), torch.ones(3, 2))

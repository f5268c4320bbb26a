"""One row of the benchmark: what it holds, and how it is checked and timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nibblemoe.measure.error import TOLERANCE, worst_row_error
from nibblemoe.measure.timing import graph_microseconds

TOKENS = (1, 16, 256, 4096)  # from decode to prefill
_FEWEST_CALLS, _MOST_CALLS = 3, 24
_ROUNDS = 3


class Row(NamedTuple):
    """`ours`, `baseline` and `reference` each take the values that `inputs` gives."""

    name: str
    inputs: Callable[[], Sequence[Any]]  # new tensors on the GPU at every call
    ours: Callable[..., Any]
    baseline: Callable[..., Any]
    reference: Callable[..., Any]
    baseline_name: str
    target: float | None = 1.0  # the least speed-up
    tolerance: float = TOLERANCE  # of the worst row; integers and bytes must be equal
    check_baseline: bool = False  # against the reference too


@dataclass(frozen=True)
class Result:
    name: str
    error: float
    ours_microseconds: float
    baseline_microseconds: float
    baseline_name: str
    target: float | None

    @property
    def speed_up(self) -> float:
        return self.baseline_microseconds / self.ours_microseconds

    @property
    def met(self) -> bool:
        return self.target is None or self.speed_up >= self.target


class WrongResult(Exception):
    pass


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for exactly the shapes of one row."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit  # rows share functions
    return torch.compile(function, fullgraph=True, dynamic=False)


def against_compiled(
    name: str, inputs: Callable[[], Sequence[Any]], ours: Callable[..., Any], reference: Callable[..., Any]
) -> Row:
    return Row(name, inputs, ours, compiled(reference), reference, "torch.compile")


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def error(out: Any, expected: Any) -> float:
    """The worst row's relative error over a tensor or a tuple of them. Integers and bytes that differ give inf."""
    if expected is None:
        return 0.0 if out is None else float("inf")
    if not isinstance(expected, torch.Tensor):
        return max(error(*pair) for pair in zip(out, expected, strict=True))
    if expected.itemsize == 1:
        out, expected = out.view(torch.uint8), expected.view(torch.uint8)
    if expected.is_floating_point():
        return worst_row_error(out, expected)
    return 0.0 if torch.equal(out, expected) else float("inf")


def check(row: Row, inputs: Sequence[Any]) -> float:
    """Our error. Ours runs last, since it may work in place."""
    expected = row.reference(*inputs)
    contenders = {row.baseline_name: row.baseline} if row.check_baseline else {}
    for name, function in (contenders | {"nibblemoe": row.ours}).items():
        if not (found := error(function(*inputs), expected)) <= row.tolerance:
            raise WrongResult(f"{row.name}: {name} is {found:.2g} from the reference, and may be {row.tolerance:.2g}")
    return found


def measure(row: Row) -> Result:
    """Every call of a graph has inputs of its own, and L2 is emptied before a replay, so all are read from memory."""
    torch.manual_seed(0)
    first = row.inputs()
    found = check(row, first)
    size = sum(value.nbytes for value in first if isinstance(value, torch.Tensor))
    count = min(max(2**30 // size, _FEWEST_CALLS), _MOST_CALLS)
    sets = [first, *(row.inputs() for _ in range(count - 1))]
    calls = [[lambda f=function, i=inputs: f(*i) for inputs in sets] for function in (row.ours, row.baseline)]
    rounds = [[graph_microseconds(each) for each in calls] for _ in range(_ROUNDS)]  # in turn, as the clock drifts
    ours, baseline = (sorted(times)[_ROUNDS // 2] for times in zip(*rounds, strict=True))
    return Result(row.name, found, ours, baseline, row.baseline_name, row.target)

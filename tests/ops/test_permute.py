"""The sort against Python's, and `expand` and `combine` against loops."""

from itertools import accumulate

import pytest
import torch

from nibblemoe.ops.permute import combine, expand, sort_by_expert
from tests.ops.views import LAYOUTS, assert_rounded_once, placed, randn, repeated


def random_ids(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high), dtype=dtype)


@pytest.mark.parametrize(
    ("ids", "experts"),
    [
        pytest.param(random_ids(0, 256, 32), 256, id="flat"),
        pytest.param(random_ids(-2, 9, 50, 6), 7, id="some outside"),
        pytest.param(random_ids(-1, 40, 3, 1500).T, 37, id="transposed"),
        pytest.param(random_ids(-1, 4, 4100, 3, dtype=torch.int64), 3, id="few experts"),
        pytest.param(torch.full((257, 4), 35), 36, id="one busy expert"),
        pytest.param(torch.tensor([[2**32 + 1, 1, -(2**63), 0]]), 2, id="64 bits"),
        pytest.param(torch.full((3, 2), -1), 1, id="all outside"),
        pytest.param(random_ids(0, 1, 0, 8), 5, id="no tokens"),
    ],
)
def test_sort_is_stable_and_has_its_inverse(device, ids, experts):
    pair_to_row, row_to_pair, counts, offsets = order = repeated(sort_by_expert, ids.to(device), experts)
    flat = ids.flatten().tolist()
    pairs = sorted((pair for pair, expert in enumerate(flat) if 0 <= expert < experts), key=flat.__getitem__)
    rows = {pair: row for row, pair in enumerate(pairs)}
    assert {each.dtype for each in order} == {torch.int32}
    assert row_to_pair.tolist() == pairs + [-1] * (len(flat) - len(pairs))
    assert pair_to_row.shape == ids.shape
    assert pair_to_row.flatten().tolist() == [rows.get(pair, -1) for pair in range(len(flat))]
    assert counts.tolist() == [flat.count(expert) for expert in range(experts)]
    assert offsets.tolist() == [0, *accumulate(counts.tolist())]


CASES = [
    *((layout, 9, 3, 200, torch.bfloat16) for layout in LAYOUTS),
    ("contiguous", 5, 8, 2880, torch.float16),
    ("contiguous", 2, 19, 7, torch.float32),
    ("contiguous", 0, 3, 200, torch.bfloat16),
]


@pytest.mark.parametrize(("layout", "tokens", "top_k", "hidden", "dtype"), CASES)
def test_expand_copies_tokens_and_gives_zeros_for_other_pairs(device, layout, tokens, top_k, hidden, dtype):
    x, pairs = randn(tokens, hidden, dtype=dtype), torch.tensor([*range(tokens * top_k + 1, -3, -1), 2**32 * top_k])
    rows = repeated(expand, placed(x, device, layout), placed(pairs, device, layout), top_k)
    wanted = [x[pair // top_k] if 0 <= pair < tokens * top_k else x.new_zeros(hidden) for pair in pairs.tolist()]
    assert torch.equal(rows, torch.stack(wanted))


@pytest.mark.parametrize(("layout", "tokens", "top_k", "hidden", "dtype"), CASES)
def test_combine_rounds_once_and_skips_rows_outside(device, layout, tokens, top_k, hidden, dtype):
    rows, index = randn(11, hidden, dtype=dtype), random_ids(-2, 13, tokens, top_k)
    index[:1] = -1
    known = (index >= 0) & (index < 11)
    weights = randn(tokens, top_k).where(known, torch.nan)
    exact = torch.zeros(tokens, hidden, dtype=torch.float64)
    for token, slot in known.nonzero():
        exact[token] += weights[token, slot] * rows[index[token, slot]].double()
    out = repeated(combine, *(placed(value, device, layout) for value in (rows, index, weights)))
    assert_rounded_once(out, exact, dtype, slack=2e-6)
    assert not out[:1].any()

"""benchmarks/shards.py, on the CPU with a tiny shape."""

import pytest
import torch

from benchmarks import shards
from nibblemoe.measure.shapes import Shape

TINY = Shape(32, 128, 32, 2)


def test_it_measures_each_form_and_prints_a_row_for_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cases = [shards.Case(8, 1, False, 1), shards.Case(16, 8, False, 4), shards.Case(16, 1, True, 64)]
    run = shards.measure(TINY, cases, torch.device("cpu"))
    assert [row["dispatch_us"] > 0 for row in run["rows"]] == [False, False, True]
    forms = [line.split(" | ")[0] for line in shards.estimate(run, shards.Links()).splitlines()[2:]]
    assert forms == ["| replicated", "| replicated, tensor 8", "| own tokens"]


def test_the_timed_rank_is_the_busiest():
    case = shards.Case(8, 1, True, 4)
    bench = shards.Bench(TINY, case.share, torch.device("cpu"))
    call = bench._at_busiest_rank(case, torch.tensor([[0, 8], [0, 31], [0, 9], [0, 5]]), torch.ones(4, 2))
    assert (call.ids - bench.experts.start)[:, 1].tolist() == [0, 1]  # experts 8 and 9, not four pairs of expert 0


def test_the_bytes_and_times_of_the_links():
    links, shape = shards.Links(1, 0.1, 10, 30), Shape(1000 * 16, 16, 16, 1)  # 32 kB a row; one expert a rank
    replicated = {"gpus": 16, "tokens": 1, "own_tokens": False}
    assert shards.exchange(shape, replicated, links) == pytest.approx((56_000 + 4_000, 30 + 56 + 40))
    assert shards.exchange(shape, replicated | {"gpus": 8}, links) == pytest.approx((56_000, 10 + 56))
    size = 32_016 + 3 * 32_000  # its one token goes out, and three results
    own = {"gpus": 16, "tokens": 16, "own_tokens": True, "rows": 3}
    assert shards.exchange(shape, own, links) == pytest.approx((size * 15 / 16, 90 + size / 2 / 100))

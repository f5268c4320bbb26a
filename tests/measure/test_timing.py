from types import SimpleNamespace

import pytest
import torch

from nibblemoe.measure import timing
from nibblemoe.measure.inputs import Call
from nibblemoe.measure.shapes import SHAPES, Shape


def test_work_counts_each_routed_expert_once_and_no_remote_one():
    routings = [[0, 1], [1, -1]], [[-1, -1], [-1, 3]]
    calls = [Call(torch.empty(2, 32), torch.tensor(ids), torch.ones(2, 2)) for ids in routings]
    weights = 3 * 32 * 16
    assert timing.mean_work(Shape(32, 16, 4, 2), calls) == timing.Work(1.5 * weights * 9 / 16, 2 * 2 * weights)


def test_the_floor_is_the_longer_of_reading_and_multiplying():
    ceilings = timing.Ceilings(gigabytes_per_second=3000, teraflops=800)
    assert timing.Work(6e6, 8e8).floor_microseconds(ceilings) == pytest.approx(2)
    assert timing.Work(6e6, 8e9).floor_microseconds(ceilings) == pytest.approx(10)


@pytest.mark.parametrize("faster", [torch.float32, torch.bfloat16])
def test_a_cpus_rate_is_that_of_its_faster_type(monkeypatch, faster):
    monkeypatch.setattr(timing, "cpu_microseconds", lambda calls, _: 100 if calls[0]().dtype == faster else 900)
    assert timing.measure_ceilings(torch.device("cpu")).teraflops == pytest.approx(2 * 512**3 / 100e6)


def test_small_layers_get_more_copies(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=50 << 20))
    shapes = SHAPES["qwen3-30b"], SHAPES["granite-3.1-1b"], Shape(32, 32, 2, 1)
    assert [timing.cold_copies(shape, torch.device("cuda")) for shape in shapes] == [3, 12, 24]


def test_the_cpu_timer_gives_the_median_of_calls_taken_in_turn(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    calls = [lambda seconds=seconds: setattr(clock, "now", clock.now + seconds) for seconds in (9, 1, 2)]
    assert timing.cpu_microseconds(calls, seconds=20) == pytest.approx(5.5e6)
    assert clock.now == 21


@pytest.mark.gpu
def test_the_graph_timer_replays_every_call():
    counts = torch.zeros(2, device="cuda")
    timing.graph_microseconds([lambda: counts[0].add_(1), lambda: counts[1].add_(10)], replays=4)
    assert counts.tolist() == [6, 60]  # once before the capture, and one replay that is not counted

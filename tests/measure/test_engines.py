import sys
from itertools import count
from types import SimpleNamespace

import pytest

from benchmarks import engines


def calls(*seconds):
    return iter(seconds).__next__


def result(different=128, shift=0.0):
    return {"speeds": {"Prefill": 1.0}, "logprobs": [-9.0 + shift, -12.0 + shift], "different": different}


def test_calls_in_which_a_backend_compiles_do_not_count():
    long, short = calls(3.0, 1.5, 1.51, 1.5, 1.52), calls(1.2, 0.25, 1.2, 1.1, 0.25)
    assert engines.steady_seconds(long, short) == 1.25


@pytest.mark.parametrize("seconds", [(0.0796, 0.0819, 0.0825), (0.16, 0.1634, 0.1636)])
def test_one_fast_call_on_a_cool_card_does_not_count(seconds):
    assert engines.steady_seconds(calls(*seconds)) == seconds[1]


def test_an_engine_is_measured_from_its_calls(monkeypatch):
    """It takes 50 ms for the prompts, and 2 for each step."""
    clock = [0.0]

    def generate(prompts, sampling, use_tqdm):
        clock[0] += 0.05 + 0.002 * sampling.max_tokens
        logprobs = [None, {7: SimpleNamespace(logprob=-3.0)}]
        outputs = ([SimpleNamespace(token_ids=[index])] for index in range(len(prompts)))
        return [SimpleNamespace(outputs=each, prompt_logprobs=logprobs) for each in outputs]

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=SimpleNamespace))
    monkeypatch.setattr(engines, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    measured = engines.measure(SimpleNamespace(generate=generate))
    assert list(measured["speeds"].values()) == pytest.approx([500, 8000, 64000, 8192 / 0.052])
    assert (measured["logprobs"], measured["different"]) == ([-3.0], 128)


def test_times_that_never_repeat_are_an_error():
    with pytest.raises(RuntimeError, match="did not settle in 16 rounds"):
        engines.steady_seconds(count(1).__next__)


@pytest.mark.parametrize(("ours", "passes"), [(result(), True), (result(different=3), False), (result(shift=1), False)])
def test_an_engine_that_disagrees_or_collapses_fails_the_run(ours, passes):
    assert engines.report({"plug-in": ours, "auto": result()}) == passes

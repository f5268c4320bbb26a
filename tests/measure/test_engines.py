from itertools import count

import pytest

from benchmarks import engines


def calls(*seconds):
    return iter(seconds).__next__


def result(different=128, shift=0.0):
    return {"speeds": {"Prefill": 1.0}, "logprobs": [-9.0 + shift, -12.0 + shift], "different": different}


def test_calls_in_which_a_backend_compiles_do_not_count():
    long, short = calls(3.0, 1.5, 1.51, 1.5, 1.52), calls(2.0, 1.2, 1.1, 0.25, 0.25)
    assert engines.steady_seconds(long, short) == 1.25


def test_times_that_never_repeat_are_an_error():
    with pytest.raises(RuntimeError, match="did not settle in 16 rounds"):
        engines.steady_seconds(count(1).__next__)


@pytest.mark.parametrize(("ours", "passes"), [(result(), True), (result(different=3), False), (result(shift=1), False)])
def test_an_engine_that_disagrees_or_collapses_fails_the_run(ours, passes):
    assert engines.report({"plug-in": ours, "auto": result()}) == passes

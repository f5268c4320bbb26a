import threading
from functools import partial

import pytest

from nibblemoe.calibration.lockstep import Finished, Lockstep


def test_calls_take_turns_in_order_and_meetings_run_on_the_callers_thread():
    lockstep, events = Lockstep(), []

    def meeting(brought):
        events.append(threading.current_thread())
        return [sum(brought) + each for each in brought]

    def call(value):
        for _ in range(2):
            events.append(value := lockstep.meet(meeting, value))

    lockstep.run(partial(call, value) for value in (1, 2))
    assert events == [threading.current_thread(), 4, 5, threading.current_thread(), 13, 14]


@pytest.mark.parametrize("fault", ["call", "meeting", "paths", "finished"])
def test_every_ending_unwinds_all_the_calls(fault):
    lockstep, unwound, threads = Lockstep(), [], threading.active_count()

    def meeting(brought):
        raise Finished if fault == "finished" else KeyboardInterrupt

    def call(number):
        try:
            if number == 2 and fault == "call":
                raise MemoryError
            lockstep.meet(list if number == 2 and fault == "paths" else meeting)
        finally:
            unwound.append(number)

    calls = [partial(call, number) for number in range(3)]
    if fault == "finished":
        lockstep.run(calls)
    else:
        with pytest.raises({"call": MemoryError, "meeting": KeyboardInterrupt, "paths": RuntimeError}[fault]):
            lockstep.run(calls)
    assert (sorted(unwound), threading.active_count()) == ([0, 1, 2], threads)

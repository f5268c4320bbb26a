"""One team of threads through a program's jobs. Compiled by Numba.

No job waits for a certain thread. A thread leaves a job when it finds no task left, so the job is done once all who
entered it have left. One that comes later walks past, and a thread that has lost its core holds up only its own task.
"""

import numpy as np

from nibblemoe.kernels.cpu.jit import at, call, count_up, inner, latest, pause
from nibblemoe.kernels.cpu.jobs import Entry, Longs, Team

_HEAD, _ENTRY = len(Team._fields), len(Entry._fields)
_JOBS, _SLEEP = range(_HEAD)
_VISITS, _FUNCTION, _LONGS, _BESIDE = range(_ENTRY)
_LEFT = 1 << 32  # `visits` counts those who have left above those who have entered
_SPINS = 4000  # 50 to 200 microseconds, which is longer than a task


def run(thread: int, end: int, program: Longs) -> None:
    place = done = _HEAD  # the jobs before `done` are known to be done
    for _ in range(program[_JOBS]):
        entry = at(program, place)
        while done < place and not entry[_BESIDE]:
            _wait(at(program, done + _VISITS), program[_SLEEP])
            done += _ENTRY + program[done + _LONGS]
        visits = at(entry, _VISITS)
        if latest(visits) < _LEFT:
            if count_up(visits, 1) < _LEFT:
                call(entry[_FUNCTION], (thread, end, at(entry, _ENTRY)))
            count_up(visits, _LEFT)
        place += _ENTRY + entry[_LONGS]


@inner
def _wait(visits: Longs, sleep: int) -> None:
    spins = 0
    while True:
        seen = latest(visits)
        if seen // _LEFT == seen % _LEFT:
            return
        spins += 1
        if spins < _SPINS:
            pause()
        else:
            call(sleep, (np.uint32(0),))

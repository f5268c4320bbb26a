"""The estimate in a line of progress."""

import time
from datetime import timedelta


def time_left(start: float, done: int, total: int) -> str:
    """At the pace since `start`, which is of `time.monotonic`."""
    return f"{timedelta(seconds=round((time.monotonic() - start) * (total - done) / done))} left"

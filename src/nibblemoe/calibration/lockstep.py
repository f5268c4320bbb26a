"""Runs several calls of one function in turns, so that they can meet in the middle of it.

A model's own `forward` is all that knows what its layers are given: masks, rotary tables, or what earlier layers have
left. So each batch goes through it whole, on a thread that serves only to keep its place. One thread runs at a time,
in a fixed order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

Meeting = Callable[[list[Any]], list[Any] | None]  # from what each call brings, to what each takes away, if anything

_STOP = object()


class Finished(BaseException):
    """Raised by a meeting, it ends all the calls early."""


class Lockstep:
    def __init__(self) -> None:
        self._arrivals: SimpleQueue[tuple[Meeting | None, Any] | BaseException] = SimpleQueue()
        self._own = threading.local()

    def meet(self, meeting: Meeting, brought: Any = None) -> Any:
        """Within a call: wait for the others to come here too. `meeting` then runs once, on the thread of `run`."""
        self._arrivals.put((meeting, brought))
        return self._wait()

    def run(self, calls: Iterable[Callable[[], object]]) -> None:
        """An error in a call or a meeting ends them all, and is raised here."""
        members: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        try:
            for call in calls:
                inbox: SimpleQueue[Any] = SimpleQueue()
                (thread := threading.Thread(target=self._follow, args=(call, inbox), daemon=True)).start()
                members.append((thread, inbox))
            answers: list[Any] | None = None
            with suppress(Finished):
                while True:
                    meeting, brought = self._advance([inbox for _, inbox in members], answers)
                    if meeting is None:
                        break
                    answers = meeting(brought)
                    del brought
        finally:
            for thread, inbox in members:
                inbox.put(_STOP)
                thread.join()

    def _advance(self, inboxes: list[SimpleQueue[Any]], answers: list[Any] | None) -> tuple[Meeting | None, list[Any]]:
        """Give each call its answer and its turn. They must all come to the same meeting, or all end."""
        arrivals = []
        for inbox in inboxes:
            inbox.put(answers.pop(0) if answers else None)
            if isinstance(arrival := self._arrivals.get(), BaseException):
                raise arrival
            arrivals.append(arrival)
        if any(meeting != arrivals[0][0] for meeting, _ in arrivals):
            raise RuntimeError("the batches take different paths through the model")
        return arrivals[0][0], [brought for _, brought in arrivals]

    def _follow(self, call: Callable[[], object], inbox: SimpleQueue[Any]) -> None:
        self._own.inbox = inbox
        try:
            self._wait()
            call()
            self._arrivals.put((None, None))
        except BaseException as error:
            self._arrivals.put(error)

    def _wait(self) -> Any:
        if (answer := self._own.inbox.get()) is _STOP:
            raise Finished
        return answer

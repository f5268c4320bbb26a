"""A planner is a pure function from a problem and a `Gpu` to a plan. `override` puts another in its place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_planners: set[str] = set()
_overrides: ContextVar[Mapping[str, Any] | None] = ContextVar("overrides", default=None)


@contextmanager
def override(**plans: Any) -> Iterator[None]:
    """Within the block and in this thread, GPU calls take these plans and not those that the rules give.

    A keyword names a planner, such as `experts`, `linear` or `attention`. Its value is a plan, or a function that
    takes the planner's arguments and returns one. A call that cannot run that plan raises ValueError.
    """
    if unknown := plans.keys() - _planners:
        raise TypeError(f"there is no planner named {min(unknown)!r}; there are {', '.join(sorted(_planners))}")
    token = _overrides.set({**(_overrides.get() or {}), **plans})
    try:
        yield
    finally:
        _overrides.reset(token)


def is_overridden() -> bool:
    return bool(_overrides.get())


def planner(name: str, kinds: Any, faults: Callable[..., Mapping[str, bool]]) -> Callable[[_Rule], _Rule]:
    """For a rule whose plans are instances of `kinds`. `faults(plan, *arguments)` says why one cannot serve a call."""
    _planners.add(name)

    def decorate(rule: _Rule) -> _Rule:
        @wraps(rule)
        def choose(*arguments: Any) -> Any:
            if (forced := (_overrides.get() or {}).get(name)) is None:
                return rule(*arguments)
            with override(**{name: None}):  # so that the function can ask the rule
                plan = forced(*arguments) if callable(forced) else forced
            if not isinstance(plan, kinds):
                raise TypeError(f"{plan!r} is not a plan of the {name} planner")
            if found := [cause for cause, applies in faults(plan, *arguments).items() if applies]:
                raise ValueError(f"the override {plan} cannot run this call: {found[0]}")
            return plan

        return cast(_Rule, choose)

    return decorate

"""Check and time a layer's candidate plans at one token count."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from nibblemoe.kernels.tuning import fp4 as rules
from nibblemoe.kernels.tuning import override
from nibblemoe.kernels.tuning.device import gpu_of
from nibblemoe.kernels.tuning.plans import Plan
from nibblemoe.measure.layer import LayerBench
from nibblemoe.ops.library import gpu_kernels

LEAST_GAIN = 1.02  # under which a difference may be noise
_ROUNDS = 3
_Result = TypeVar("_Result")


class Trial(NamedTuple):
    tokens: int
    microseconds: dict[Plan, float]  # the rule's plan is the first

    @property
    def best(self) -> Plan | None:
        """None unless it clearly beats the rule's."""
        return min(self.microseconds, key=self.microseconds.__getitem__) if self.gain >= LEAST_GAIN else None

    @property
    def gain(self) -> float:
        return next(iter(self.microseconds.values())) / min(self.microseconds.values())


class Tuner:
    def __init__(self, bench: LayerBench):
        self._bench, self._layer, self._gpu = bench, bench.layers[0], gpu_of(bench.layers[0].device)

    def compile(self, counts: Iterable[int]) -> None:
        """All side by side."""
        launch, found = gpu_kernels("runtime.launch"), dict[object, object]()
        with launch.collecting(found):
            for tokens in counts:
                call = self._bench.calls(tokens)[0]
                for plan in self._candidates(tokens):
                    _under(plan, partial(self._layer, *call))
        launch.launcher(self._layer.device.index).prepare(found.values())

    def trial(self, tokens: int) -> Trial:
        """Raises RuntimeError if a plan is wrong or does not repeat its bits, which no plan may be on any card."""
        bench, plans = self._bench, self._candidates(tokens)
        calls = bench.calls(tokens)
        for plan in plans:
            if not (error := _under(plan, partial(bench.error, calls))) <= bench.tolerance:
                raise RuntimeError(f"{plan} is {error:.1e} from the reference at {tokens} tokens; please report this")
            if not torch.equal(*(_under(plan, partial(self._layer, *calls[0])) for _ in range(2))):
                raise RuntimeError(f"{plan} does not repeat its bits at {tokens} tokens; please report this")
        # In turns, since the clock drifts as the card warms.
        rounds = [[_under(plan, partial(bench.microseconds, calls)) for plan in plans] for _ in range(_ROUNDS)]
        return Trial(tokens, dict(zip(plans, map(statistics.median, zip(*rounds, strict=True)), strict=True)))

    def _candidates(self, tokens: int) -> list[Plan]:
        bench = self._bench
        return rules.candidates(self._layer._spec, tokens, bench.shape.top_k, self._gpu, bench.dtype == torch.float16)


def _under(plan: Plan, run: Callable[[], _Result]) -> _Result:
    with override(experts=plan):
        return run()

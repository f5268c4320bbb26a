"""Check and time one layer at one token count."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.measure import timing
from nibblemoe.measure.error import layer_error, tolerance
from nibblemoe.measure.inputs import Call, random_calls
from nibblemoe.measure.shapes import Shape

_CPU_ROUTINGS = 3


@dataclass(frozen=True)
class Measurement:
    tokens: int
    microseconds: float
    floor_microseconds: float
    share_of_floor: float
    gigabytes_per_second: float  # of the routed experts' weights
    teraflops: float
    error: float  # of the worst row


class LayerBench:
    """Times on a GPU are for the device alone, with L2 cold; on the CPU they are wall times."""

    def __init__(
        self, layer: Fp4Experts, shape: Shape, arguments: dict[str, Any] | None, routing: str, dtype: torch.dtype
    ):
        self.shape, self._arguments, self._routing, self.dtype = shape, arguments, routing, dtype
        self._device, self._on_gpu = layer.device, layer.device.type == "cuda"
        copies = timing.cold_copies(shape, layer.device) if self._on_gpu else 1
        self.layers = [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]
        self.ceilings = timing.measure_ceilings(layer.device)
        self.tolerance = tolerance(layer, dtype)

    def calls(self, tokens: int, seed: int = 0) -> list[Call]:
        count = timing.routing_count(tokens, len(self.layers)) if self._on_gpu else _CPU_ROUTINGS
        return random_calls(self.shape, tokens, count, self._routing, self.dtype, self._device, seed)

    @torch.no_grad()
    def error(self, calls: list[Call]) -> float:
        checked = max(calls, key=lambda call: int((call.ids >= 0).sum()))  # a remote routing may have no local id
        return layer_error(self.layers[0], checked, self.layers[0](*checked), self._arguments)

    @torch.no_grad()
    def microseconds(self, calls: list[Call]) -> float:
        runs = [functools.partial(self.layers[index % len(self.layers)], *call) for index, call in enumerate(calls)]
        if not self._on_gpu:
            return timing.cpu_microseconds(runs)
        with torch.cuda.device(self._device):
            return timing.graph_microseconds(runs)

    def measure(self, tokens: int, seed: int = 0) -> Measurement:
        calls = self.calls(tokens, seed)
        error, time = self.error(calls), self.microseconds(calls)
        work = timing.mean_work(self.shape, calls)
        floor = work.floor_microseconds(self.ceilings)
        return Measurement(
            tokens, time, floor, floor / time, work.weight_bytes / time / 1e3, work.flop / time / 1e6, error
        )

"""Check and time one layer at one token count."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.measure import timing
from nibblemoe.measure.error import layer_error, tolerance
from nibblemoe.measure.inputs import random_calls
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
        self._shape, self._arguments, self._routing, self._dtype = shape, arguments, routing, dtype
        self._device, self._on_gpu = layer.device, layer.device.type == "cuda"
        copies = timing.cold_copies(shape, layer.device) if self._on_gpu else 1
        self._layers = [layer, *(copy.deepcopy(layer) for _ in range(copies - 1))]
        self.ceilings = timing.measure_ceilings(layer.device)
        self.tolerance = tolerance(layer, dtype)

    @torch.no_grad()
    def measure(self, tokens: int, seed: int = 0) -> Measurement:
        layers = self._layers
        count = timing.routing_count(tokens, len(layers)) if self._on_gpu else _CPU_ROUTINGS
        calls = random_calls(self._shape, tokens, count, self._routing, self._dtype, self._device, seed)
        checked = max(calls, key=lambda call: int((call.ids >= 0).sum()))  # a remote routing may have no local id
        error = layer_error(layers[0], checked, layers[0](*checked), self._arguments)
        runs = [functools.partial(layers[index % len(layers)], *call) for index, call in enumerate(calls)]
        if self._on_gpu:
            with torch.cuda.device(self._device):
                time = timing.graph_microseconds(runs)
        else:
            time = timing.cpu_microseconds(runs)
        work = timing.mean_work(self._shape, calls)
        floor = work.floor_microseconds(self.ceilings)
        return Measurement(
            tokens, time, floor, floor / time, work.weight_bytes / time / 1e3, work.flop / time / 1e6, error
        )

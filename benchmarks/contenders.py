"""Everything that can be timed, by name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

import torch

import nibblemoe
from nibblemoe.measure.error import TOLERANCE
from nibblemoe.measure.inputs import Call, Weights
from nibblemoe.measure.shapes import Shape

OURS: dict[str, dict[str, Any]] = {
    "nibblemoe": {},
    "w4a8": {"precision": "w4a8"},
    "invariant": {"batch_invariant": True},
    "portable": {"portable": True},
}
PEERS = {  # module and class, imported on use so that one broken peer costs only its own cells
    "marlin": ("marlin", "Marlin"),
    "humming": ("humming", "HummingIndexed"),
    "humming-grouped": ("humming", "HummingGrouped"),
    "triton_kernels": ("triton_kernels", "TritonKernels"),
    "flashinfer": ("flashinfer", "FlashInfer"),
    "flashinfer-fp8": ("flashinfer", "FlashInferFp8"),
    "bf16": ("grouped_mm", "GroupedMm"),
}
PEER_TOLERANCE = 1.5e-2  # they round gate, up and each expert's output to bfloat16
FP8_PEER_TOLERANCE = 0.1  # from the w4a16 result, where ours is 7 to 8% off


class Contender(Protocol):
    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]: ...


class Ours:
    def __init__(self, weights: Weights, **options: Any):
        self.layer = nibblemoe.Fp4Experts(**weights.arguments(), **options)

    def bind(self, call: Call, ranks: int) -> Callable[[], torch.Tensor]:
        return functools.partial(self.layer, *call)


def build(name: str, shape: Shape, weights: Weights) -> Contender:
    if name in OURS:
        return Ours(weights, **OURS[name])
    module, kind = PEERS[name]
    return getattr(importlib.import_module(f"benchmarks.peers.{module}"), kind)(shape, weights)


def precision(name: str) -> str:
    return OURS.get(name, {}).get("precision", "w4a16")


def tolerance(name: str) -> float:
    return TOLERANCE if name in OURS else FP8_PEER_TOLERANCE if name.endswith("fp8") else PEER_TOLERANCE

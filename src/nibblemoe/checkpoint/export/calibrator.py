"""What a conversion asks of a calibration, which runs the model and so lives above this package."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from nibblemoe.checkpoint.export.plan import Plan
from nibblemoe.checkpoint.export.rounder import Rounder
from nibblemoe.checkpoint.io import TensorTable
from nibblemoe.checkpoint.models.config import ModelConfig


@dataclass(frozen=True)
class PartReport:
    """A layer's routed experts, or one dense matrix. An error is the norm of the change in its output over that of
    the output, on tokens that the rounding did not see."""

    module: str
    error: float
    nearest_error: float
    rare_experts: list[tuple[int, int]] = field(default_factory=list)  # each with the tokens that it saw


@dataclass(frozen=True)
class CalibrationReport:
    text: str
    tokens: int
    activation_scales: bool
    unreached: list[str]  # weights that no text runs through, which `search` rounds
    parts: list[PartReport] = field(default_factory=list)
    resumed_layers: int = 0


class Job(Protocol):
    @property
    def rounder(self) -> Rounder:
        """Gives the results, once `run` has returned."""

    def prepare(self, files: TensorTable, plan: Plan) -> CalibrationReport:
        """What would be done, from the headers alone."""

    def run(self) -> CalibrationReport: ...

    def clear(self) -> None:
        """Remove the results, which are now in the checkpoint."""


class Calibrator(Protocol):
    def start(self, config: ModelConfig, format: str, destination: Path, device: torch.device) -> Job:
        """Refuse a text or a model that will not do, before any shard is fetched."""

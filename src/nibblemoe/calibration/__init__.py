"""Calibrated rounding: a text runs through the 16-bit model, one layer at a time, and GPTQ rounds each for its inputs.

This file alone can be imported without transformers.

job       one run, from its checks to its results
text      a file as windows of tokens; `own_text` has the model write them, from `openings`
streamed  a model that holds the weights of one layer
lockstep  its batches, which wait for each other at each layer and at its experts
experts   runs and rounds a layer's routed experts, a few at a time; `linears` does so for dense matrices
results   what both give; `store` keeps that on the disk, for the export and for a run that is resumed
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from nibblemoe.checkpoint.export.calibrator import Job
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.integrations.transformers import require_transformers

__all__ = ["Calibration"]

SELF = "self"
MIN_TOKENS, FILE_TOKENS, OWN_TOKENS = 512, 32768, 16384


@dataclass(frozen=True)
class Calibration:
    """The `calibration` of `quantize_checkpoint`.

    Attributes:
        text: A UTF-8 file of plain text or of JSON lines of chat messages, or "self" to have the model write its own.
        tokens: The most to use: by default 32,768 of a file, and 16,384 of the model's own.
        seed: Chooses the parts of a longer file, or draws the model's text.
        activation_scales: Also write the scales of NVFP4 inputs, which engines need for W4A4.
        tokenizer: One of transformers', in place of the checkpoint's own.
        progress: Hears a line for each layer, with the time that is left. By default it is logged at level INFO.
    """

    text: str | os.PathLike[str]
    _: KW_ONLY
    tokens: int | None = None
    seed: int = 0
    activation_scales: bool = False
    tokenizer: Any = None
    progress: Callable[[str], object] = logging.getLogger("nibblemoe").info

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | os.PathLike):
            raise TypeError(f'text must be the path of a file, or "{SELF}", got a {type(self.text).__name__}')
        if self.tokens is not None and (type(self.tokens) is not int or self.tokens < MIN_TOKENS):
            raise ValueError(f"tokens must be a whole number of at least {MIN_TOKENS}, got {self.tokens!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2^32 - 1, got {self.seed!r}")

    def start(self, config: ModelConfig, format: str, destination: Path, device: torch.device) -> Job:
        """For `quantize_checkpoint`."""
        if self.activation_scales and format != "nvfp4":
            raise ValueError(f"activation scales are for nvfp4; {format} has no global scale to calibrate")
        require_transformers("Calibration")
        from nibblemoe.calibration.job import CalibrationJob
        from nibblemoe.calibration.own_text import OwnText
        from nibblemoe.calibration.store import Store
        from nibblemoe.calibration.streamed import StreamedModel
        from nibblemoe.calibration.text import FileText
        from nibblemoe.integrations.transformers.tokenizer import load_tokenizer

        model = StreamedModel(config, device)
        tokenizer = load_tokenizer(config.source) if self.tokenizer is None else self.tokenizer
        text: OwnText | FileText
        if self.text == SELF:
            text = OwnText(model, tokenizer, self.tokens or OWN_TOKENS, self.seed, self.progress)
        else:
            text = FileText(Path(self.text), model, tokenizer, MIN_TOKENS, self.tokens or FILE_TOKENS, self.seed)
        return CalibrationJob(model, text, Store(destination), self.activation_scales, self.progress)

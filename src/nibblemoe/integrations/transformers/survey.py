"""What `load_model` does before it reads a weight, done for `inspect`."""

from __future__ import annotations

import torch

from nibblemoe.checkpoint.io import Entry, TensorTable
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.report import Memory
from nibblemoe.formats import Format
from nibblemoe.integrations.transformers.footprint import measure
from nibblemoe.integrations.transformers.inventory import Stored, take_inventory
from nibblemoe.integrations.transformers.skeleton import build_skeleton


def survey_model(config: ModelConfig, files: TensorTable, quantize: Format | None) -> tuple[list[Stored], Memory]:
    """The `ModelSurvey` of `inspect_checkpoint`."""
    model = build_skeleton(config, torch.bfloat16, None)
    inventory = take_inventory(model, files, config)
    for name, conversion in inventory.conversions.items():
        conversion.run(model, name, _without_values)
    converted = (source for conversion in inventory.conversions.values() for *_, source in conversion.sources)
    return [*inventory.linears.values(), *inventory.tensors.values(), *converted], measure(model, inventory, quantize)


def _without_values(source: Stored) -> torch.Tensor:
    dtype = DTYPES[source.dtype] if isinstance(source, Entry) else torch.float32
    return torch.empty(source.shape, dtype=dtype, device="meta")

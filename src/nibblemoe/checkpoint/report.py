"""A survey of a checkpoint: what its layers of experts are, and everything that would stop them loading."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nibblemoe.checkpoint.errors import CheckpointError, ranges
from nibblemoe.checkpoint.io import CONFIG, TensorTable, open_source, open_tensors
from nibblemoe.checkpoint.layout import check_layer, find_layer
from nibblemoe.checkpoint.models.config import ExpertsConfig, ModelConfig
from nibblemoe.checkpoint.models.names import layers_named, names_by_layer
from nibblemoe.checkpoint.read import expert_matrices
from nibblemoe.checkpoint.schemes import Fp4Scheme, Fp8Scheme, Quantization


@dataclass
class LayerReport:
    """None stands for what could not be established."""

    layer: int
    dialect: str | None = None
    format: str | None = None  # "nvfp4", "mxfp4", "fp8", or an unquantised dtype such as "bf16"
    experts: int | None = None
    hidden_size: int | None = None
    inner_size: int | None = None
    bytes: int | None = None
    scales_checked: bool = False
    ok: bool = False


@dataclass
class Report:
    checkpoint: str
    model_type: str | None = None
    quant_method: str | None = None
    activation: str | None = None
    limit: float | None = None
    alpha: float | None = None
    gated: bool | None = None
    weight_on_input: bool | None = None
    layers: list[LayerReport] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def inspect_checkpoint(
    checkpoint: str | os.PathLike[str], *, revision: str | None = None, download: bool = False
) -> Report:
    """Check every file's header, and every layer's names, shapes, scales and biases. Weights are not read.

    Of a hub file that is not in the cache only the header is fetched, unless `download` is set. A layer reports its
    first problem. Only a checkpoint that cannot be found at all raises.
    """
    source = open_source(checkpoint, revision)
    report, config, count = Report(source.name), None, None
    with report.noting_problems():
        model = ModelConfig(source)
        config, count = model.describe(), model.text.get("num_hidden_layers")
        report.model_type, report.quant_method = config.name, config.quantization.method
        vars(report).update(config.family.function, gated=config.family.gated)
    with report.noting_problems():
        files = open_tensors(source, download=download)
        unsound = _check_files(report, files)
        for index, names in names_by_layer(files.file_of).items():
            report.layers.append(LayerReport(index))
            if unsound.isdisjoint(files.file_of[name] for name in names):
                with report.noting_problems():
                    _survey_layer(report.layers[-1], files, names, config)
        if not report.layers:
            raise files.error("no layer has routed experts")
        report.problems += _absences(report, files, count if type(count) is int else 0)
    return report


def _absences(report: Report, files: TensorTable, count: int) -> Iterator[str]:
    """Layers that leave no expert tensor to find fault with."""
    where, routed = files.source.where(files.listing), layers_named(files.file_of)
    if (missing := count - sum(index < count for index in routed)) > 0:
        first = next(index for index in range(count) if index not in routed)
        others = f", nor have {missing - 1} more" if missing > 1 else ""
        yield f"{where}: layer {first} has no tensors{others}; {CONFIG} has num_hidden_layers={count}"
    with_experts = {layer.layer for layer in report.layers}
    if bare := sorted(index for index, has_router in routed.items() if has_router and index not in with_experts):
        yield f"{where}: layer {ranges(bare)} has a router, and all of its experts are missing"


def _check_files(report: Report, files: TensorTable) -> set[str]:
    """Note the first problem of each file, and return the files that cannot be opened."""
    names_in: dict[str, list[str]] = {}
    for name, file in files.file_of.items():
        names_in.setdefault(file, []).append(name)
    unsound = set(names_in)
    for file, names in sorted(names_in.items()):
        with report.noting_problems():
            files.header(file, names[0])
            unsound.remove(file)
            for name in names:
                files.entry(name)
    return unsound


def _survey_layer(report: LayerReport, files: TensorTable, names: list[str], config: ExpertsConfig | None) -> None:
    layer = find_layer(files, report.layer, names, config.quantization if config else Quantization())
    scheme, entries = layer.scheme, layer.names.values()
    report.dialect, report.bytes = scheme.dialect, sum(entry.nbytes for entry in entries)
    if isinstance(scheme, Fp4Scheme):
        report.format = scheme.format.name
    else:
        report.format = "fp8" if isinstance(scheme, Fp8Scheme) else layer.sample.dtype.lower()
    if config is None:
        return
    layout = check_layer(layer, config)
    report.experts, report.hidden_size, report.inner_size = layout.experts, layout.hidden, layout.inner
    if all(entry.local for entry in entries):
        for expert in range(layout.experts):
            for matrix in expert_matrices(layout, expert).values():
                matrix.read(without=scheme.weight)
        report.scales_checked = True
    report.ok = True

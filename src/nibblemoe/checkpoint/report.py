"""A survey of a checkpoint: what its layers of experts are, and everything that would stop it loading."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from nibblemoe.checkpoint.errors import CheckpointError, UnknownModelError, ranges
from nibblemoe.checkpoint.export.plan import Recipe, make_plan
from nibblemoe.checkpoint.export.rounder import Rounder
from nibblemoe.checkpoint.io import CONFIG, Entry, TensorTable, open_source, open_tensors
from nibblemoe.checkpoint.layout import check_layer, find_layer
from nibblemoe.checkpoint.load import holds_fp4
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import experts_alone, layers_named, names_by_layer
from nibblemoe.checkpoint.models.quantization import declares_fp4
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices, scan
from nibblemoe.checkpoint.schemes import MODELOPT, Fp4Scheme, Fp8Scheme, Quantization
from nibblemoe.formats.spec import FORMATS, NVFP4, Format

_FUNCTION = ("activation", "limit", "alpha")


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
    top_k: int | None = None
    activation: str | None = None
    limit: float | None = None
    alpha: float | None = None

    @property
    def function(self) -> tuple[str | None, float | None, float | None]:
        return self.activation, self.limit, self.alpha


@dataclass
class CacheSize:
    """In bytes, for one sequence."""

    per_1000_tokens: int
    fixed: int  # however long it is: recurrent states
    windowed_per_1000_tokens: int  # the part that is in sliding windows
    window: int | None  # the longest of them, in tokens


@dataclass
class Memory:
    """In bytes, for the model in bfloat16 and w4a16. A checkpoint without FP4 has its experts rounded to NVFP4."""

    on_gpu: int  # the weights, padded for its kernels
    on_cpu: int
    offloaded_on_gpu: int  # with the routed experts on the host
    offloaded_on_host: int
    cache: CacheSize | None = None
    cache_unknown: str | None = None  # why, if it is


# Raises what `load_model` would with this `quantize` before it reads a weight. Returns what it would read beside the
# experts, and the memory that it would fill.
ModelSurvey = Callable[[ModelConfig, TensorTable, Format | None], tuple[list[Entry | StoredMatrix], Memory]]


@dataclass
class Report:
    """Where the layers differ in their function, each has its own, and this has what they share."""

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
    notes: list[str] = field(default_factory=list)  # why the rest of the model was not checked
    model_checked: bool = False  # as by `load_model`
    values_checked: bool = False
    memory: Memory | None = None
    quantized_bytes: int | None = None  # that `quantize` writes by default, for a checkpoint without FP4

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def inspect_checkpoint(
    checkpoint: str | os.PathLike[str],
    *,
    revision: str | None = None,
    download: bool = False,
    values: bool = True,
    survey_model: ModelSurvey | None = None,
) -> Report:
    """Check what the loaders check: headers, names and shapes, and with `values`, that all numbers are finite.

    Of a hub file that is not in the cache only the header is fetched, unless `download` is set. A layer reports its
    first problem. The rest of the model is checked by `survey_model`, once nothing else is wrong. Only a checkpoint
    that cannot be found at all raises.
    """
    source = open_source(checkpoint, revision)
    report, model = Report(source.name), None
    with report.noting_problems():
        config = (read := ModelConfig(source)).describe()
        model, report.model_type, report.quant_method = read, config.name, config.quantization.method
        vars(report).update({key: config.family.function[key] for key in _FUNCTION}, gated=config.family.gated)
        report.weight_on_input = config.family.weight_on_input
    with report.noting_problems():
        files = open_tensors(source, download=download)
        unsound = _check_files(report, files)
        for index, names in names_by_layer(files.file_of).items():
            report.layers.append(LayerReport(index))
            if unsound.isdisjoint(files.file_of[name] for name in names):
                with report.noting_problems():
                    _survey_layer(report.layers[-1], files, names, model, values)
        if not report.layers:
            raise files.error("no layer has routed experts")
        _survey_rest(report, files, model, values, survey_model)
        report.values_checked = (
            values and not report.problems and all(files.entry(name).local for name in files.file_of)
        )
    if len(functions := {layer.function for layer in report.layers if layer.activation}) == 1:
        report.activation, report.limit, report.alpha = functions.pop()
    return report


def _survey_rest(
    report: Report, files: TensorTable, model: ModelConfig | None, values: bool, survey_model: ModelSurvey | None
) -> None:
    alone = experts_alone(files.file_of)
    count = None if model is None or alone else model.text.get("num_hidden_layers")
    report.problems += _absences(report, files, count if type(count) is int else 0)
    if report.problems or model is None:
        return
    quantize = None
    if all(layer.format not in FORMATS for layer in report.layers) and not holds_fp4(model.source, model.quantization):
        _check_quantizable(report, model)
        quantize = NVFP4
        with suppress(CheckpointError):  # what `quantize` refuses may still load
            report.quantized_bytes = make_plan(files, model, Recipe(quantize, MODELOPT, Rounder("search"), ())).nbytes
    if alone:
        report.notes.append("The files hold routed experts alone: load_experts reads them, and load_model does not.")
    elif survey_model:
        try:
            sources, report.memory = survey_model(model, files, quantize)
        except (ImportError, UnknownModelError) as error:
            report.notes.append(f"Only the experts were checked, as for load_experts. load_model cannot run: {error}")
            return
        report.model_checked = True
        scan(source for source in sources if values and _is_local(source))


def _check_quantizable(report: Report, model: ModelConfig) -> None:
    """A checkpoint with no FP4 loads only with `quantize`."""
    if declares_fp4(model.source, model.top, model.text):
        raise CheckpointError(
            f"{model.where}: declares FP4, but no weights are: the experts are {report.layers[0].format}"
        )
    for layer in report.layers:
        if any(size and size % NVFP4.block for size in (layer.hidden_size, layer.inner_size)):
            raise CheckpointError(
                f"{model.where}: layer {layer.layer} is not FP4, and cannot be quantised: H={layer.hidden_size} and "
                f"I={layer.inner_size} must be multiples of {NVFP4.block}"
            )


def _is_local(source: Entry | StoredMatrix) -> bool:
    return source.local if isinstance(source, Entry) else all(entry.local for entry in source.fields.values())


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


def _survey_layer(
    report: LayerReport, files: TensorTable, names: list[str], model: ModelConfig | None, values: bool
) -> None:
    config = model.describe(layer=report.layer) if model else None
    names, settings = (config.for_text(names), config.quantization) if config else (names, Quantization())
    layer = find_layer(files, report.layer, names, settings)
    scheme, entries = layer.scheme, layer.names.values()
    report.dialect, report.bytes = scheme.dialect, sum(entry.nbytes for entry in entries)
    if isinstance(scheme, Fp4Scheme):
        report.format = scheme.format.name
    else:
        report.format = "fp8" if isinstance(scheme, Fp8Scheme) else layer.sample.dtype.lower()
    if config is None:
        return
    vars(report).update({key: config.family.function[key] for key in _FUNCTION})
    report.top_k = config.top_k.value if config.top_k else None
    layout = check_layer(layer, config)
    report.experts, report.hidden_size, report.inner_size = layout.experts, layout.hidden, layout.inner
    if values and all(entry.local for entry in entries):
        scan(matrix for expert in range(layout.experts) for matrix in expert_matrices(layout, expert).values())
        report.scales_checked = True
    report.ok = True

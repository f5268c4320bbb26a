"""From a 16-bit or FP8 checkpoint to an FP4 one, with one matrix in memory at a time."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nibblemoe.checkpoint.adapter import Adapter
from nibblemoe.checkpoint.declare import QUANT_CONFIG, Json
from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.export.calibrator import CalibrationReport, Calibrator
from nibblemoe.checkpoint.export.engines import declaration, vllm_refusal
from nibblemoe.checkpoint.export.merge import MergedTable
from nibblemoe.checkpoint.export.plan import (
    ATTENTION,
    SHARED_EXPERTS,
    Recipe,
    already_quantized,
    expert_layouts,
    make_plan,
)
from nibblemoe.checkpoint.export.rounder import Rounder
from nibblemoe.checkpoint.export.steps import Pieces, Step
from nibblemoe.checkpoint.io import Folder, is_gguf, open_source, open_tensors
from nibblemoe.checkpoint.io.folder import check_absent, new_folder
from nibblemoe.checkpoint.io.shard import write_shard
from nibblemoe.checkpoint.io.source import PARAMS, OpenedFile
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.schemes import DIALECTS, MLX, MODELOPT
from nibblemoe.formats.spec import format_named
from nibblemoe.quantization.weights import check_method

# Tokenizer, templates, settings, the model's own code and its licence; never weights in another form.
_COMPANION = re.compile(
    r"(?!\.)(?:[^/]*\.(?:json|jinja|txt|model|tiktoken|spm|py)(?<!\.index\.json)|tokenizer\.model\.[^/]*"
    r"|(?:LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[^/]*|additional_chat_templates/[^/]*\.jinja)"
)
_SETTINGS = ("quantization_config", "compression_config", "quantization")
_log = logging.getLogger("nibblemoe")


@dataclass(frozen=True)
class Summary:
    destination: str
    dialect: str
    format: str
    method: str
    expert_layers: int
    dense_modules: dict[str, int]  # how many of each kind asked for were quantised
    kept_modules: list[str]  # asked for, but not in whole blocks
    spared_modules: list[str]  # that `keep` left as they were
    fp8_modules: int  # that stay FP8
    shards: int
    source_bytes: int
    bytes: int
    dry_run: bool
    vllm_refusal: str | None
    calibration: CalibrationReport | None = None


def quantize_checkpoint(
    checkpoint: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str = "nvfp4",
    *,
    dialect: str = MODELOPT,
    method: str | None = None,
    calibration: Calibrator | None = None,
    adapter: str | os.PathLike[str] | None = None,
    attention: bool = False,
    shared_experts: bool = False,
    keep: Collection[str] = (),
    dry_run: bool = False,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
    warn: Callable[[str], object] = _log.warning,
) -> Summary:
    """Write `checkpoint` to the new folder `destination`, with its routed experts, and more if asked, in FP4.

    `method` is "nearest", the default, or "search". A `Calibration` takes its place, and loses about half as much.

    `adapter` is a folder with a LoRA adapter, to merge before rounding. That loses much of a small update.

    `keep` has shell-style patterns for modules to leave as they are. A `dry_run` reads headers alone, writes nothing,
    and gives the same summary.

    `progress` hears how many bytes are written, and of how many. `warn` hears, before any is, what other
    engines would refuse or misread.

    Raises:
        CheckpointError: The source is damaged, changes meanwhile, is already FP4, or has no routed experts.
        OSError: The destination exists or cannot be written. Nothing is left behind but a calibration's finished
            layers, from which the same call goes on.
    """
    check_method(method := method or ("search" if calibration else "nearest"))
    if calibration and method != "search":
        raise ValueError(f"a calibration searches for its scales, so it cannot be combined with method {method!r}")
    if isinstance(calibration, str | os.PathLike):
        raise TypeError(f"calibration must be a Calibration, such as Calibration({calibration!r})")
    if calibration and adapter is not None:
        raise ValueError(
            "an adapter cannot be combined with a calibration: merge it with PEFT, and calibrate that model"
        )
    if dialect not in DIALECTS:
        raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}, got {dialect!r}")
    if isinstance(keep, str):
        raise TypeError(f"keep must be a list of patterns, got {keep!r}")
    dense = [ATTENTION] * attention + [SHARED_EXPERTS] * shared_experts
    spec, path = format_named(format), Path(destination).expanduser()
    check_absent(path)
    if is_gguf(checkpoint):
        raise CheckpointError(f"{checkpoint}: is a GGUF file; give the safetensors checkpoint")
    lora, source = None if adapter is None else Adapter(adapter), open_source(checkpoint, revision)
    config = ModelConfig(source)
    declared = config.quantization
    if declared.refusal or declared.method == MLX:
        raise CheckpointError(f"{source.name}: {already_quantized(declared.method)}")
    if path.resolve().is_relative_to(source.root.resolve()):
        raise ValueError(f"{path}: lies inside the source, which is never changed; give a folder outside it")
    config.describe()  # an unknown family is refused before any shard is fetched
    job = calibration.start(config, spec.name, path, torch.device(device)) if calibration else None
    companions = {} if dry_run else _companions(source, bool(declared.method))
    files = open_tensors(source, download=not dry_run)
    if lora:
        files = MergedTable(files, expert_layouts(files, config), lora, config.model_type)
    plan = make_plan(files, config, Recipe(spec, dialect, job.rounder if job else Rounder(method), dense, keep))
    settings, own_files = declaration(plan.scheme, config.model_type, plan.entries, plan.kept)
    if refusal := vllm_refusal(settings, str(config.top.get("model_type")), plan.fused):
        warn(refusal)
    if plan.undeclared:
        warn(f"{listed(plan.undeclared)}: copied in FP8 but not declared so; other engines should not run these parts")

    stem = "consolidated" if source.config_file == PARAMS else "model"
    shards = _shards(plan.steps, stem)
    slots = {file: dict(item for step in steps for item in step.slots.items()) for file, steps in shards.items()}
    total, done = plan.nbytes, 0
    summary = Summary(
        destination=str(path),
        dialect=plan.scheme.dialect,
        format=spec.name,
        method="gptq" if job else method,
        expert_layers=len(plan.experts),
        dense_modules={kind: len(modules) for kind, modules in plan.dense.items()},
        kept_modules=plan.ragged,
        spared_modules=plan.spared,
        fp8_modules=len(plan.fp8),
        shards=len(shards),
        source_bytes=sum(files.entry(name).nbytes for name in files.file_of),
        bytes=total,
        dry_run=dry_run,
        vllm_refusal=refusal,
        calibration=job.prepare(files, plan) if job else None,
    )
    if dry_run:
        return summary
    if job:
        summary = replace(summary, calibration=job.run())

    def pieces(steps: list[Step]) -> Pieces:
        nonlocal done
        for step in steps:
            for name, piece in step.run(torch.device(device)):
                yield name, piece
                progress(done := done + piece.nbytes, total)

    with new_folder(path, total) as folder:
        for name, companion in companions.items():
            with companion.reading() as original, folder.open(name) as copy:
                shutil.copyfileobj(original, copy)
        for name, steps in shards.items():
            with folder.open(name) as file:
                write_shard(file, slots[name], pieces(steps))
        if len(shards) > 1:
            file_of = dict(sorted((name, file) for file, shard in slots.items() for name in shard))
            folder.write_json(
                f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": file_of}
            )
        for name, content in own_files.items():
            folder.write_json(name, content)
        source.check_unchanged()
        if lora:
            lora.source.check_unchanged()
        # Last, since it makes the folder a checkpoint.
        folder.write_json(source.config_file, _undeclared(config.top) | {"quantization_config": settings})
    if job:
        job.clear()
    return summary


def _companions(source: Folder, quantized: bool) -> dict[str, OpenedFile]:
    templates = [path.relative_to(source.root).as_posix() for path in source.root.glob("additional_chat_templates/*")]
    outdated = {source.config_file, QUANT_CONFIG, *[PARAMS] * quantized}
    names = sorted(name for name in {*source.files(), *templates} - outdated if _COMPANION.fullmatch(name))
    return {name: file for name in names if (file := source.open(name))}


def _undeclared(config: Json) -> Json:
    """Without the source's own quantisation settings, which its language model's part may hold too."""
    parts = {
        key: _undeclared(part) for key in ("thinker_config", "text_config") if isinstance(part := config.get(key), dict)
    }
    return {key: value for key, value in (config | parts).items() if key not in _SETTINGS}


def _shards(steps: list[Step], stem: str) -> dict[str, list[Step]]:
    """A file for each of the source's. A step's output goes where its first tensor was, and is read in that order."""
    groups: dict[str, list[Step]] = {}
    for step in sorted(steps, key=lambda step: (step.entry.file, step.entry.position)):
        groups.setdefault(step.entry.file, []).append(step)
    names = [f"{stem}-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    return dict(zip(names if names[1:] else [f"{stem}.safetensors"], groups.values(), strict=True))

"""From a 16-bit checkpoint to an FP4 one, with one matrix in memory at a time."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.export.plan import ATTENTION, SHARED_EXPERTS, Recipe, make_plan
from nibblemoe.checkpoint.export.steps import Pieces, Step
from nibblemoe.checkpoint.io import CONFIG, Folder, open_source, open_tensors
from nibblemoe.checkpoint.io.folder import check_absent, new_folder
from nibblemoe.checkpoint.io.safetensors import INDEX, SINGLE
from nibblemoe.checkpoint.io.shard import write_shard
from nibblemoe.checkpoint.models.config import ExpertsConfig, ModelConfig
from nibblemoe.checkpoint.schemes import DIALECTS, MODELOPT
from nibblemoe.formats.spec import format_named
from nibblemoe.quantization.weights import check_method

# Tokenizer, templates, settings, the model's own code and its licence; never weights in another form.
_COMPANION = re.compile(
    r"(?!\.)(?:[^/]*\.(?:json|jinja|txt|model|tiktoken|spm|py)(?<!\.index\.json)|tokenizer\.model\.[^/]*"
    r"|(?:LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[^/]*|additional_chat_templates/[^/]*\.jinja)"
)


@dataclass(frozen=True)
class Summary:
    destination: str
    dialect: str
    format: str
    method: str
    expert_layers: int
    dense_modules: dict[str, int]  # how many of each kind asked for were quantised
    kept_modules: list[str]  # asked for, but not in whole blocks
    shards: int
    source_bytes: int
    bytes: int


def quantize_checkpoint(
    checkpoint: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    format: str = "nvfp4",
    *,
    dialect: str = MODELOPT,
    method: str = "nearest",
    attention: bool = False,
    shared_experts: bool = False,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    describe: Callable[[ModelConfig], ExpertsConfig] = ModelConfig.describe,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Summary:
    """Write `checkpoint` to the new folder `destination`, with its routed experts, and more if asked, in FP4.

    `describe` says how the source lays out its experts. `progress` hears how many bytes are written, and of how many.

    Raises:
        CheckpointError: The source is damaged, already quantised, or has no routed experts.
        OSError: The destination exists or cannot be written. Nothing is left behind.
    """
    check_method(method)
    if dialect not in DIALECTS:
        raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}, got {dialect!r}")
    dense = [ATTENTION] * attention + [SHARED_EXPERTS] * shared_experts
    recipe, path = Recipe(format_named(format), dialect, method, dense), Path(destination).expanduser()
    check_absent(path)
    source = open_source(checkpoint, revision)
    if path.resolve().is_relative_to(source.root.resolve()):
        raise ValueError(f"{path}: lies inside the source, which is never changed; give a folder outside it")
    config = ModelConfig(source)
    if declared := config.quantization.method:
        raise CheckpointError(f"{source.name}: is already quantised ({declared}); give the 16-bit checkpoint")
    experts, companions, files = describe(config), _companions(source), open_tensors(source)
    plan = make_plan(files, experts, recipe)
    quantized = dict.fromkeys(itertools.chain(plan.experts, *plan.dense.values()), plan.scheme.config_entry())
    settings, own_files = plan.scheme.declare(quantized, plan.kept)

    shards = _shards(plan.steps)
    slots = {file: dict(item for step in steps for item in step.slots.items()) for file, steps in shards.items()}
    total, done = sum(slot.nbytes for shard in slots.values() for slot in shard.values()), 0

    def pieces(steps: list[Step]) -> Pieces:
        nonlocal done
        for step in steps:
            for name, piece in step.run(torch.device(device)):
                yield name, piece
                progress(done := done + piece.nbytes, total)

    with new_folder(path, total) as folder:
        for name, companion in companions.items():
            with companion.open("rb") as original, folder.open(name) as copy:
                shutil.copyfileobj(original, copy)
        for name, steps in shards.items():
            with folder.open(name) as file:
                write_shard(file, slots[name], pieces(steps))
        if len(shards) > 1:
            file_of = dict(sorted((name, file) for file, shard in slots.items() for name in shard))
            folder.write_json(INDEX, {"metadata": {"total_size": total}, "weight_map": file_of})
        for name, content in own_files.items():
            folder.write_json(name, content)
        folder.write_json(CONFIG, config.top | {"quantization_config": settings})  # last: it makes a checkpoint
    return Summary(
        destination=str(path),
        dialect=plan.scheme.dialect,
        format=recipe.format.name,
        method=method,
        expert_layers=len(plan.experts),
        dense_modules={kind: len(modules) for kind, modules in plan.dense.items()},
        kept_modules=plan.ragged,
        shards=len(shards),
        source_bytes=sum(files.entry(name).nbytes for name in files.file_of),
        bytes=total,
    )


def _companions(source: Folder) -> dict[str, Path]:
    templates = [path.relative_to(source.root).as_posix() for path in source.root.glob("additional_chat_templates/*")]
    names = sorted(name for name in {*source.files(), *templates} - {CONFIG} if _COMPANION.fullmatch(name))
    return {name: path for name in names if (path := source.fetch(name))}


def _shards(steps: list[Step]) -> dict[str, list[Step]]:
    """A file for each of the source's. A step's output goes where its first tensor was, and is read in that order."""
    groups: dict[str, list[Step]] = {}
    for step in sorted(steps, key=lambda step: (step.entry.file, step.entry.position)):
        groups.setdefault(step.entry.file, []).append(step)
    names = [f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    return dict(zip(names if names[1:] else [SINGLE], groups.values(), strict=True))

"""From a 16-bit checkpoint to an FP4 one, with one matrix in memory at a time."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nibblemoe.checkpoint import declare
from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.export.encoding import DIALECTS, MODELOPT
from nibblemoe.checkpoint.export.plan import ATTENTION, SHARED_EXPERTS, Plan, Recipe, make_plan
from nibblemoe.checkpoint.export.steps import Copy, Pieces, Step
from nibblemoe.checkpoint.io.folder import check_absent, new_folder
from nibblemoe.checkpoint.io.safetensors import INDEX, SINGLE, TensorFiles
from nibblemoe.checkpoint.io.shard import write_shard
from nibblemoe.checkpoint.io.source import CONFIG, Folder, open_source
from nibblemoe.checkpoint.models.config import QUANT_CONFIG, ModelConfig, read_config, read_quantization
from nibblemoe.checkpoint.schemes import GPT_OSS
from nibblemoe.formats.spec import format_named
from nibblemoe.quantization.weights import check_method

# Tokenizer, templates, settings, the model's own code and its licence; never weights in another form.
_COMPANION = re.compile(
    r"(?!\.)(?:[^/]*\.(?:json|jinja|txt|model|tiktoken|spm|py)(?<!\.index\.json)|tokenizer\.model\.[^/]*"
    r"|(?:LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[^/]*|additional_chat_templates/[^/]*\.jinja)"
)
_EMBEDDING = re.compile(r"(?:embed(?:dings?|_tokens\w*)?|wte)$")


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
    describe: Callable[[Folder], ModelConfig] = read_config,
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
    if declared := read_quantization(source).method:
        raise CheckpointError(f"{source.name}: is already quantised ({declared}); give the 16-bit checkpoint")
    config, companions, files = describe(source), _companions(source), TensorFiles(source)
    plan = make_plan(files, config, recipe)

    shards = _shards(plan.steps)
    slots = {file: dict(item for step in steps for item in step.slots().items()) for file, steps in shards.items()}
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
        for name, content in _configs(source.read_json(CONFIG) or {}, plan, recipe).items():
            folder.write_json(name, content)
    return Summary(
        destination=str(path),
        dialect=plan.dialect.name,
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
    for step in sorted(steps, key=lambda step: (step.entry.file, step.entry.offset)):
        groups.setdefault(step.entry.file, []).append(step)
    names = [f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups))]
    return dict(zip(names if names[1:] else [SINGLE], groups.values(), strict=True))


def _configs(config: dict[str, Any], plan: Plan, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """The files that declare the dialect. config.json comes last, since it makes a folder a checkpoint."""
    dense, kept = [module for modules in plan.dense.values() for module in modules], _kept_modules(plan)
    files = {}
    if plan.dialect is GPT_OSS:
        settings = declare.gpt_oss_settings()
    elif recipe.dialect == MODELOPT:
        settings, files[QUANT_CONFIG] = declare.modelopt_settings(recipe.format, plan.experts + dense, kept)
    else:
        linear = [module for module in kept if not _EMBEDDING.search(module)]
        settings = declare.compressed_tensors_settings(recipe.format, dense, linear)
    return {**files, CONFIG: {**config, "quantization_config": settings}}


def _kept_modules(plan: Plan) -> set[str]:
    """The modules that hold unrounded matrices. A head that is tied to the embeddings is in no file."""
    entries = [step.entry for step in plan.steps if isinstance(step, Copy) and len(step.entry.shape) > 1]
    owners = {entry.name.rpartition(".") for entry in entries}
    kept = {module for module, _, key in owners if key == "weight" or module.endswith(".experts")} - set(plan.experts)
    return kept if any(module.endswith("lm_head") for module in kept) else kept | {"lm_head"}

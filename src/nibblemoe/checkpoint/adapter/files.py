"""An adapter's folder, with every tensor sorted by the module that it is for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from nibblemoe.checkpoint.adapter.settings import Settings, matches
from nibblemoe.checkpoint.errors import CheckpointError, listed
from nibblemoe.checkpoint.io import Entry, Folder
from nibblemoe.checkpoint.io.safetensors import read_header
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.read import read_values
from nibblemoe.checkpoint.schemes import FLOATS

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.\w+)?\.weight")  # with or without the adapter's name


@dataclass(frozen=True)
class Pair:
    """Two matrices, whose product is `b @ a`."""

    a: Entry
    b: Entry

    def check_shapes(self, rank: int, rows: int, columns: int, subject: str) -> None:
        for entry, shape in (self.a, (rank, columns)), (self.b, (rows, rank)):
            if entry.shape != shape:
                raise entry.error(f"is {list(entry.shape)}, and must be {list(shape)} for {subject}")

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        return read_values(self.a).float(), read_values(self.b).float()


class Adapter:
    """Only the config and the header have been read.

    Attributes:
        experts: For each layer, the pairs of its routed experts, by module.
        dense: The other pairs.
        others: All other tensors, such as those of `modules_to_save`.
    """

    def __init__(self, folder: str | os.PathLike[str]):
        self.source = source = _open(folder)
        self.name = source.name
        self.settings = Settings(source.read_json(SETTINGS) or {}, source.where(SETTINGS))
        pairs, self.others = _sorted(read_header(source.open(WEIGHTS), source.where(WEIGHTS), None))
        if not pairs and not self.others:
            raise CheckpointError(f"{source.where(WEIGHTS)}: holds no tensors")
        modules = {f"{module}.".replace(".text_moe.", "."): module for module in pairs}  # as ERNIE-VL's files have it
        self.experts = {
            index: {modules[name]: pairs.pop(modules[name]) for name in names}
            for index, names in names_by_layer(modules).items()
        }
        self.dense = pairs

    def dense_target(self, module: str) -> str:
        """What the settings call it: a router's matrix is often a parameter of a module that is no linear layer."""
        parameter = f"{module}.weight"
        return parameter if matches(parameter, self.settings.names("target_parameters")) else module


def _open(folder: str | os.PathLike[str]) -> Folder:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"adapter must be a folder, got {type(folder).__name__}")
    path = Path(folder).expanduser()
    if not path.is_dir():
        cause = "is a file; give the folder that holds it" if path.exists() else "there is no such folder"
        raise CheckpointError(f"{path}: {cause} (an adapter is a local folder with {SETTINGS})")
    source = Folder(path)
    if not source.is_local(SETTINGS):
        inner = sorted(file.parent.name for file in path.glob(f"*/{SETTINGS}"))
        hint = f"; give one of the folders {listed(inner)}" if inner else ""
        raise CheckpointError(f"{source.where(SETTINGS)}: is missing{hint}")
    if not source.is_local(WEIGHTS) and source.is_local("adapter_model.bin"):
        raise CheckpointError(f"{source.where(WEIGHTS)}: is missing, and pickled weights (.bin) are never read")
    return source


def _sorted(entries: dict[str, Entry]) -> tuple[dict[str, Pair], dict[str, Entry]]:
    factors: dict[str, dict[str, Entry]] = {}
    others: dict[str, Entry] = {}
    for name, entry in entries.items():
        match = _FACTOR.fullmatch(name := _WRAPPERS.sub("", name))
        place, key = (factors.setdefault(match["module"], {}), match["factor"]) if match else (others, name)
        if key in place:
            raise entry.error(f"is for the same weights as {place[key].name}")
        if match and (entry.dtype not in FLOATS or len(entry.shape) != 2):
            raise entry.error(f"must be a floating-point matrix, got {entry.dtype} {list(entry.shape)}")
        place[key] = entry
    for found in factors.values():
        if len(found) == 1:
            ((factor, entry),) = found.items()
            raise entry.error(f"has no lora_{'B' if factor == 'A' else 'A'} to go with it")
    return {module: Pair(found["A"], found["B"]) for module, found in factors.items()}, others

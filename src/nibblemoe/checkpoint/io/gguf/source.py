"""A GGUF file, or the parts of a split one, as a source whose only files are the configs that its metadata gives."""

from __future__ import annotations

import copy
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.gguf.architectures import Architecture
from nibblemoe.checkpoint.io.gguf.config import Keys, model_config, read_architecture, token_ids
from nibblemoe.checkpoint.io.hub import HubFile
from nibblemoe.checkpoint.io.source import CONFIG, Folder

if TYPE_CHECKING:
    from nibblemoe.checkpoint.io.gguf.header import GgufTensor, Header

_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def is_gguf(checkpoint: str | os.PathLike[str]) -> bool:
    """By its name, or for a local file that has another, by its first bytes."""
    path = Path(os.path.expanduser(checkpoint))
    if path.suffix.lower() == ".gguf":
        return not os.path.isdir(path)
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return False


def parts_of(file: str) -> list[str]:
    """All the files of a model, given any one."""
    if not (part := _PART.fullmatch(file)):
        return [file]
    return [f"{part['stem']}-{no + 1:05}-of-{part['count']}{part['suffix']}" for no in range(int(part["count"]))]


class GgufSource(Folder):
    def __init__(self, folder: Folder, file: str):
        super().__init__(folder.root)
        self._folder, self.parts = folder, parts_of(file)
        self.name = folder.where(self.parts[0])
        self._headers: dict[tuple[str, bool], Header] = {}

    @property
    def metadata(self) -> dict[str, Any]:
        return self._header(self.parts[0], download=False).metadata

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.metadata, self.name)[0]

    @cached_property
    def config(self) -> dict[str, Any]:
        architecture, keys = read_architecture(self.metadata, self.name)
        tensors = self.tensors(download=False)
        config = model_config(architecture, keys, {name: tensor.shape for name, tensor in tensors.items()})
        if any(not each.type.name.startswith(("F", "BF")) for name, each in tensors.items() if "_exps." in name):
            config["quantization_config"] = {"quant_method": "gguf"}
        return config | token_ids(self.metadata, self.name) | {"pad_token_id": None}

    def tensors(self, download: bool) -> dict[str, GgufTensor]:
        """Of all the parts. Without `download`, those of a hub's file that is not in the cache cannot be read."""
        found: dict[str, GgufTensor] = {}
        for number, part in enumerate(self.parts):
            header = self._header(part, download)
            keys = Keys(header.metadata, "split.", self._folder.where(part))
            if (place := (keys.take("no", 0), keys.take("count", 1) or 1)) != (number, len(self.parts)):
                raise CheckpointError(
                    f"{keys.where}: is part {place[0] + 1} of {place[1]}, which its name does not say; the parts of a "
                    "split file must be named as in model-00001-of-00002.gguf"
                )
            for tensor in header.tensors:
                if (other := found.setdefault(tensor.name, tensor)) is not tensor:
                    raise tensor.error(f"is also in {other.file}")
        keys = Keys(self.metadata, "split.", self.name)
        if (count := keys.take("tensors.count", len(found))) != len(found):
            raise keys.error("tensors.count", f"is {count}, but the parts hold {len(found)} tensors")
        return found

    def _header(self, part: str, download: bool) -> Header:
        from nibblemoe.checkpoint.io.gguf.header import read_header

        folder = self._folder
        whole = download or folder.is_local(part)
        if (part, whole) not in self._headers:
            if isinstance(folder, HubFile) and not whole:
                with folder.beginning(part) as (beginning, size):
                    self._headers[part, whole] = read_header(beginning, size)
            elif file := folder.open(part):
                self._headers[part, whole] = read_header(file)
            else:
                raise CheckpointError(f"{folder.where(part)}: this part of the model is missing")
        return self._headers[part, whole]

    @property
    def config_file(self) -> str:
        return CONFIG

    def where(self, file: str) -> str:
        return self.name

    def files(self) -> list[str]:
        return []

    def is_local(self, file: str) -> bool:
        return False

    def check_unchanged(self) -> None:
        self._folder.check_unchanged()

    def read_json(self, file: str) -> dict[str, Any] | None:
        if file == "generation_config.json":
            return token_ids(self.metadata, self.name)
        return copy.deepcopy(self.config) if file == CONFIG else None

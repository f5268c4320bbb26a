"""A checkpoint's files in a local folder, and what every other source of files offers too."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.opened import OpenedFile

CONFIG = "config.json"
PARAMS = "params.json"  # Mistral's


class Folder:
    def __init__(self, root: Path):
        self.root = root
        self.name = str(root)
        self._opened: dict[str, OpenedFile] = {}

    @cached_property
    def config_file(self) -> str:
        return PARAMS if self.fetch(CONFIG) is None and self.fetch(PARAMS) else CONFIG

    def where(self, file: str) -> str:
        """How messages name a file."""
        return os.path.join(self.name, file)

    def files(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.root) if os.path.exists(self.root / name))
        except OSError as error:
            raise CheckpointError(f"{self.name}: cannot list its files: {error.strerror}") from error

    def is_local(self, file: str) -> bool:
        return os.path.isfile(self.root / file)

    def shows(self, file: str) -> bool:
        """Whether the file is seen to be there, without a download."""
        return self.is_local(file)

    def fetch(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        return self.root / file if self.is_local(file) else None

    def open(self, file: str) -> OpenedFile | None:
        """As `fetch`, and from now on it is an error for the file to change."""
        if file not in self._opened and (path := self.fetch(file)):
            self._opened[file] = OpenedFile(path, self.where(file))
        return self._opened.get(file)

    def check_unchanged(self) -> None:
        """After the last read: a file that changed once it had been read may be of another save than the rest."""
        for file in self._opened.values():
            file.check_unchanged()

    def remote_header(self, file: str) -> dict[str, Any] | None:
        """The header of a safetensors file that `fetch` would have to download; None for any other."""
        return None

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (opened := self.open(file)) is None:
            return None
        with opened.reading() as stream:
            text = stream.read()
        try:
            content = json.loads(text)  # given bytes, json detects UTF-16 and skips a byte-order mark
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.where(file)}: is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.where(file)}: must hold a JSON object, got {type(content).__name__}")
        return content

"""Where a checkpoint's files come from: a local folder, or a hub repository that is fetched one file at a time."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError, blaming, one_line

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(checkpoint: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """An existing folder wins over a hub id of the same name."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder or a hub id, got {type(checkpoint).__name__}")
    path = Path(os.path.expanduser(checkpoint))
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to a hub id, but {path} is a folder")
        return Folder(path)
    if path.exists():
        raise CheckpointError(f"{path}: is a file; give the folder that holds it and {CONFIG}")
    if isinstance(checkpoint, str) and _HUB_ID.fullmatch(checkpoint):
        return Hub(checkpoint, revision)
    raise CheckpointError(f"{checkpoint}: there is no such folder, and a hub id looks like owner/name")


class Folder:
    def __init__(self, root: Path):
        self.root = root
        self.name = str(root)

    def where(self, file: str) -> str:
        """How messages name a file."""
        return os.path.join(self.name, file)

    def files(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir())

    def fetch(self, file: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        path = self.root / file
        return path if os.path.isfile(path) else None

    def remote_header(self, file: str) -> dict[str, Any] | None:
        """The header of a safetensors file that `fetch` would have to download; None for any other."""
        return None

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.fetch(file)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # given bytes, json detects UTF-16 and skips a byte-order mark
        except OSError as error:
            raise CheckpointError(f"{self.where(file)}: cannot be read: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.where(file)}: is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.where(file)}: must hold a JSON object, got {type(content).__name__}")
        return content


class Hub(Folder):
    """A repository's snapshot in the hub cache, held at one commit so that all its files belong together.

    The hub's client is imported on first use, since it is slow to import. Its transport errors share no base class
    across its versions, hence the broad handlers.
    """

    def __init__(self, repo: str, revision: str | None):
        from huggingface_hub import hf_hub_download

        with blaming(f"{repo}: there is no such folder, and the hub gave no {CONFIG} for it", Exception):
            config = hf_hub_download(repo, CONFIG, revision=revision)
        super().__init__(Path(config).parent)
        self.name, self.commit = repo, self.root.name

    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self.name, revision=self.commit)
        except Exception as error:
            cached = super().files()
            if any(file.endswith(".safetensors") for file in cached):
                return cached
            raise CheckpointError(f"{self.name}: cannot list its files: {one_line(error)}") from error

    def fetch(self, file: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file, revision=self.commit))
        except Exception as error:
            # Offline, a JSON file that was never cached counts as absent: most of them are optional.
            offline = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and (not offline or file.endswith(".json")):
                return None
            raise CheckpointError(f"{self.where(file)}: cannot be downloaded: {one_line(error)}") from error

    def remote_header(self, file: str) -> dict[str, Any] | None:
        from huggingface_hub import parse_safetensors_file_metadata

        if super().fetch(file) is not None:
            return None
        with blaming(f"{self.where(file)}: cannot fetch its header", Exception):
            header = parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return {name: asdict(tensor) for name, tensor in header.tensors.items()}

"""How `save_pretrained` treats its folder: an older save there stays whole until the new one takes its place.

transformers deletes the old shards and rewrites the config before it writes any weights, so it gets an empty folder.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import CommitOperationAdd, HfApi
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import create_and_tag_model_card

from nibblemoe.checkpoint.declare import QUANT_CONFIG
from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import CONFIG, Folder, open_tensors
from nibblemoe.checkpoint.io.folder import replacing_files


def save_whole_or_not_at_all(
    kind: type[PreTrainedModel],
    model: PreTrainedModel,
    directory: str | os.PathLike[str],
    /,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return kind.save_pretrained(model, directory, **options)
    path = Path(directory).absolute()
    outdated = functools.partial(_outdated, path, options.get("variant"))
    with _unwinding_on_sigterm(), replacing_files(path, outdated) as folder:
        try:
            kind.save_pretrained(model, folder, **options)
        except SafetensorError as error:  # as a full disk is
            raise OSError(str(error)) from error
        written = sorted(os.listdir(folder))
    if push_to_hub:
        own = inspect.signature(kind.save_pretrained).parameters.keys() - {"token"}
        _push(model, path, written, **{key: value for key, value in options.items() if key not in own})


def _outdated(path: Path, variant: str | None, new: Path) -> set[str]:
    """The files of an older save. An adapter outdates none, and a variant only its own weights."""
    if not (new / CONFIG).exists():
        return set()
    tag = "" if variant is None else re.escape(f".{variant}")
    weights = re.compile(rf"model{tag}(?:-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json")
    names = set(filter(weights.fullmatch, os.listdir(path)))
    return names if tag else {*names, *_weights_in_use(path), QUANT_CONFIG, GENERATION_CONFIG_NAME}


def _weights_in_use(path: Path) -> set[str]:
    """The files of the checkpoint that is there, whatever they are called."""
    with suppress(CheckpointError):
        if (path / CONFIG).exists():
            return set(open_tensors(Folder(path)).file_of.values()).intersection(os.listdir(path))
    return set()


def _push(
    model: PreTrainedModel,
    path: Path,
    names: list[str],
    repo_id: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
    token: str | bool | None = None,
    **repository: Any,
) -> None:
    """Only once the files are in place, so that a failed upload leaves the save."""
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id or path.name, exist_ok=True, **repository).repo_id
    card = create_and_tag_model_card(repo_id, model.model_tags, token=token)
    files = [CommitOperationAdd(name, path / name) for name in names]
    files.append(CommitOperationAdd("README.md", str(card).encode()))
    hub.create_commit(repo_id, files, commit_message=commit_message or "Upload model", create_pr=create_pr)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process at once, it still does, but after the unfinished files are removed."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def unwind(number: int, frame: object) -> NoReturn:
        nonlocal received
        received = True
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)

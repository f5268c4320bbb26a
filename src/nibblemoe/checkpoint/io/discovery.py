"""Which safetensors files hold a checkpoint's weights, by its index or else by the files' names and headers."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import PureWindowsPath

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.source import PARAMS, Folder

SINGLE, _MISTRAL = "model.safetensors", "consolidated.safetensors"
INDEX = f"{SINGLE}.index.json"

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})\.safetensors")
_CANDIDATE = re.compile(r"(?!\.|adapter|optim|scheduler|rng_state|train)[^/]*\.safetensors")
_TRAINING = re.compile(r"(?:^|[._])(?:lora|adapters?|optimizer|exp_avg|momentum)(?:$|[._])|^(?:base_model|state)\.")
_WEIGHT = re.compile(r"(?:weight(?:_packed)?|_proj|[._]blocks)$")
_log = logging.getLogger("nibblemoe")

Names = Callable[[str], Collection[str]]  # those of a file's tensors


def find_weights(source: Folder, names_in: Names) -> tuple[str, dict[str, str]]:
    """The file to blame for a missing tensor, and each tensor's file.

    A folder may hold the model twice, as transformers and as Mistral save it. The copy that suits the config is read.
    """
    own, other = (_MISTRAL, SINGLE) if source.config_file == PARAMS else (SINGLE, _MISTRAL)
    for single in own, other:
        index = f"{single}.index.json"
        if (file_of := _read_index(source, index)) is not None and not _is_left_over(source, single, index, file_of):
            return index, file_of
        if files := _unindexed_files(source, single, names_in):
            return files[0], _by_headers(source, files, index, names_in)
    raise CheckpointError(
        f"{source.where(own)}: is missing, and there are no shards and no {own}.index.json; "
        "pickled weights (.bin, .pt) are never read"
    )


def is_usual(file: str) -> bool:
    """Whether its name alone shows that it holds weights."""
    return file in (SINGLE, _MISTRAL) or (file.startswith(("model", "consolidated")) and bool(_SHARD.fullmatch(file)))


def _read_index(source: Folder, index: str) -> dict[str, str] | None:
    if (content := source.read_json(index)) is None:
        return None
    where, file_of = source.where(index), content.get("weight_map")
    if not isinstance(file_of, dict):
        raise CheckpointError(f"{where}: has no weight_map from tensors to files")
    sound = set()
    for name, file in file_of.items():
        if not isinstance(file, str):
            raise CheckpointError(f"{where}: {name}: must map to a file name, got {file!r}")
        if file in sound:
            continue
        # Judged by its spelling, since the hub cache's links rightly lead out of the folder. A Windows path
        # knows both separators and drive letters.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{where}: {name}: {file!r} points outside the checkpoint's folder")
        if path.suffix != ".safetensors":
            raise CheckpointError(f"{where}: {name}: {file!r} is not a safetensors file, and no other is read")
        sound.add(file)
    return file_of


def _is_left_over(source: Folder, single: str, index: str, file_of: dict[str, str]) -> bool:
    """Saving one file over a sharded checkpoint, transformers removes the shards and leaves their index."""
    shards = set(file_of.values())
    if single in shards or not source.shows(single):
        return False
    if not any(map(source.is_local, shards)) and shards.isdisjoint(source.files()):
        return True
    _log.warning(
        "%s: holds both %s and the shards that %s lists. The shards are read, though other loaders may take %s; "
        "remove whichever is stale",
        *(source.name, single, index, single),
    )
    return False


def _unindexed_files(source: Folder, single: str, names_in: Names) -> list[str]:
    """Those with the usual names, and any other that holds a part of the same model."""
    is_mistral = single == _MISTRAL
    try:
        listing = source.files()
    except CheckpointError:
        if not source.is_local(single):
            raise
        listing = [single]  # the hub is down, and the cache has the model
    files = [file for file in listing if _CANDIDATE.fullmatch(file) and file.startswith("consolidated") == is_mistral]
    shards = [file for file in files if is_usual(file) and file != single]
    if single in files and shards:
        _log.warning(
            "%s: holds both %s and shards with no index, such as %s. The shards are not read",
            *(source.name, single, shards[0]),
        )
    usual, others = [single] if single in files else shards, [file for file in files if file not in (single, *shards)]
    found = usual + (_additions(usual, others, names_in) if usual else _parts(others, names_in))
    _check_numbering(source, found, listing)
    return found


def _parts(files: list[str], names_in: Names) -> list[str]:
    """The files that hold weights, or other tensors under the same roots."""
    files = [file for file in files if not any(map(_TRAINING.search, names_in(file)))]
    roots = {_root(name) for file in files for name in names_in(file) if _WEIGHT.search(name)}
    return [file for file in files if not roots.isdisjoint(map(_root, names_in(file)))]


def _additions(usual: list[str], others: list[str], names_in: Names) -> list[str]:
    """The usual files are most often the whole model. Another must bring weights that they lack, and nothing twice."""
    known = {name for file in usual for name in names_in(file)} if others else set()
    roots, found = {"lm_head", *map(_root, known)}, []
    for file in others:
        with suppress(CheckpointError):  # should the model need this file, its tensors are reported as missing
            names = names_in(file)
            new = known.isdisjoint(names) and not any(map(_TRAINING.search, names))
            if new and any(_WEIGHT.search(name) and _root(name) in roots for name in names):
                found.append(file)
    return found


def _root(name: str) -> str:
    return name.partition(".")[0]


def _check_numbering(source: Folder, files: list[str], listing: list[str]) -> None:
    shards, present = filter(None, map(_SHARD.fullmatch, files)), set(listing)
    for stem, count, digits in sorted({(shard["stem"], shard["count"], len(shard["number"])) for shard in shards}):
        # Most writers count from 1; gpt-oss has a shard 0 as well, and some writers stop one short instead.
        first = f"{stem}-{0:0{digits}}-of-{count}.safetensors"
        for number in range(1, int(count) + (first not in present)):
            if (file := f"{stem}-{number:0{digits}}-of-{count}.safetensors") not in present:
                raise CheckpointError(f"{source.where(file)}: this shard is missing")


def _by_headers(source: Folder, files: list[str], index: str, names_in: Names) -> dict[str, str]:
    file_of: dict[str, str] = {}
    for file in files:
        for name in names_in(file):
            if file_of.setdefault(name, file) != file:
                raise CheckpointError(
                    f"{source.where(file)}: {name}: is also in {file_of[name]}, and there is no {index} to choose "
                    "between them"
                )
    return file_of

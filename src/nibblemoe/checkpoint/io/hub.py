"""A hub repository, fetched one file at a time.

The hub's client is imported on first use, since it is slow to import. Its transport errors share no base class across
its versions, hence the broad handlers.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from nibblemoe.checkpoint.errors import CheckpointError, blaming, one_line
from nibblemoe.checkpoint.io.opened import OpenedFile
from nibblemoe.checkpoint.io.source import CONFIG, PARAMS, Folder

_COMMIT = re.compile(r"^[0-9a-f]{40}$")
_BEGINNING = 32 << 20  # twice the header of a GGUF file with 262,144 tokens


@dataclass(frozen=True)
class Access:
    """How the hub is reached. The fields are its client's keywords."""

    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    token: str | bool | None = field(default=None, repr=False)

    def download(self, repo: str, file: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repo, file, revision=revision, **vars(self)))

    def online(self) -> dict[str, Any]:
        """The keywords for a request that no cache can answer."""
        if self.local_files_only:
            raise ConnectionError("it is not in the cache, and local_files_only is set")
        return {"token": self.token}


class Hub(Folder):
    """A repository's snapshot in the hub cache, held at one commit so that all its files belong together."""

    def __init__(self, repo: str, snapshot: Path, access: Access, subfolder: str = ""):
        super().__init__(snapshot / subfolder)
        self.name, self.commit, self._access, self._subfolder = repo, snapshot.name, access, PurePosixPath(subfolder)

    @staticmethod
    def with_config(repo: str, revision: str | None, access: Access, subfolder: str) -> Hub:
        folder = PurePosixPath(subfolder)

        def found_by(config: str) -> Hub:
            path = access.download(repo, str(folder / config), revision)
            return Hub(repo, path.parents[len(folder.parts)], access, subfolder)

        try:
            return found_by(CONFIG)
        except Exception as error:
            if _is_absent(error) or _is_unanswered(error):
                try:
                    return found_by(PARAMS)
                except Exception as second:
                    if not _is_absent(second) and not _is_unanswered(second):
                        raise _failure(f"{repo}/{PARAMS}: cannot be downloaded", second) from second
            hint = " (a GGUF file there is named as owner/name/file.gguf)" if _is_absent(error) else ""
            culprit = f"{repo}: there is no such folder, and the hub gave no {folder / CONFIG} for it{hint}"
            raise _failure(culprit, error) from error

    def where(self, file: str) -> str:
        return f"{self.name}/{self._in_repo(file)}"

    def files(self) -> list[str]:
        """Offline, those in the cache."""
        if (listing := self._listing()) is not None:
            return listing
        cached = super().files()
        if not any(file.endswith(".safetensors") for file in cached):
            raise CheckpointError(f"{self.name}: cannot list its files: the hub is out of reach, or offline mode is on")
        return cached

    def shows(self, file: str) -> bool:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if self.is_local(file):
            return True
        with suppress(Exception):
            url = hf_hub_url(self.name, self._in_repo(file), revision=self.commit)
            return bool(get_hf_file_metadata(url, **self._access.online()))
        return False

    def fetch(self, file: str) -> Path | None:
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        name, cache = self._in_repo(file), self._access.cache_dir
        if try_to_load_from_cache(self.name, name, Path(cache) if cache else None, self.commit) is _CACHED_NO_EXIST:
            return None
        try:
            return self._access.download(self.name, name, self.commit)
        except Exception as error:
            # Offline, a JSON file that was never cached counts as absent: most of them are optional.
            optional = file.endswith(".json") and _is_unanswered(error)
            if _is_absent(error) or (optional and file not in (self._listing() or ())):
                return None
            raise _failure(f"{self.where(file)}: cannot be downloaded", error) from error

    def remote_header(self, file: str) -> dict[str, Any] | None:
        from huggingface_hub import parse_safetensors_file_metadata

        if self.is_local(file):
            return None
        with blaming(f"{self.where(file)}: cannot fetch its header", Exception):
            header = parse_safetensors_file_metadata(
                self.name, self._in_repo(file), revision=self.commit, **self._access.online()
            )
        return {name: asdict(tensor) for name, tensor in header.tensors.items()}

    def _in_repo(self, file: str) -> str:
        return str(self._subfolder / file)

    def _listing(self) -> list[str] | None:
        """None where the hub cannot be asked."""
        from huggingface_hub import list_repo_files

        try:
            paths = map(PurePosixPath, list_repo_files(self.name, revision=self.commit, **self._access.online()))
        except Exception as error:
            if _status(error) is None:
                return None
            raise _failure(f"{self.name}: cannot list its files", error) from error
        return [str(path.relative_to(self._subfolder)) for path in paths if path.is_relative_to(self._subfolder)]


class HubFile(Hub):
    """A repository that is opened for one large file, which is not downloaded until it is fetched."""

    def __init__(self, repo: str, file: str, revision: str | None, access: Access):
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.file_download import repo_folder_name

        self._file, self._revision = file, revision
        try:
            commit = get_hf_file_metadata(hf_hub_url(repo, file, revision=revision), **access.online()).commit_hash
            folder = Path(access.cache_dir or constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
            snapshot = folder / "snapshots" / _COMMIT.findall(commit or "")[0]
        except Exception:  # the client knows what is then in the cache, and what is worth a second try
            try:
                snapshot = access.download(repo, file, revision).parents[file.count("/")]
            except Exception as error:
                raise _failure(f"{repo}/{file}: there is no such file, and the hub gave none", error) from error
        super().__init__(repo, snapshot, access)

    def fetch(self, file: str) -> Path | None:
        was_cached, path = self.is_local(file), super().fetch(file)
        if file == self._file and not was_cached:
            with suppress(Exception):  # the cache notes the branch's commit, by which it finds the file offline
                self._access.download(self.name, file, self._revision)
        return path

    @contextmanager
    def beginning(self, file: str) -> Iterator[tuple[OpenedFile, int]]:
        """Enough of a file for its header, and the size of all of it."""
        from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url, where = hf_hub_url(self.name, file, revision=self.commit), self.where(file)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "beginning")
            with blaming(f"{where}: cannot fetch its header", Exception), path.open("wb") as copy:
                size = get_hf_file_metadata(url, **self._access.online()).size or 0
                headers = build_hf_headers(token=self._access.token) | {"Range": f"bytes=0-{_BEGINNING - 1}"}
                with get_session().stream("GET", url, headers=headers, timeout=60) as response:
                    hf_raise_for_status(response)
                    for chunk in response.iter_bytes():
                        if copy.write(chunk) and copy.tell() >= _BEGINNING:  # a mirror may ignore the range
                            break
            yield OpenedFile(path, where), size


def _status(error: BaseException) -> int | None:
    """The client wraps a refusal in the error that it also raises offline."""
    return getattr(getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", None)


def _is_absent(error: Exception) -> bool:
    """A mirror's 404 may lack the header by which the client knows a missing file."""
    from huggingface_hub.errors import EntryNotFoundError

    return isinstance(error, EntryNotFoundError) and _status(error) == 404


def _is_unanswered(error: Exception) -> bool:
    from huggingface_hub.errors import FileMetadataError, LocalEntryNotFoundError

    answered = _status(error) is not None or isinstance(error.__cause__, FileMetadataError)
    return isinstance(error, LocalEntryNotFoundError) and not answered


def _failure(culprit: str, error: Exception) -> CheckpointError:
    refusal = None if hasattr(error, "response") or _status(error) is None else error.__cause__
    return CheckpointError(f"{culprit}: {one_line(refusal if isinstance(refusal, Exception) else error)}")

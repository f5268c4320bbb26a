"""A checkpoint's tensors as every reader sees them, whatever the format of its files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io.opened import OpenedFile
from nibblemoe.checkpoint.io.source import Folder

# Those that are read, in safetensors' spelling.
DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Entry(ABC):
    """A tensor as its file's header describes it. With `dtype` and `shape` replaced, it is a view of the same bytes."""

    name: str
    file: str  # as messages name it
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    position: int  # sorts a file's tensors into the order in which it stores them
    local: bool  # False when only the header was fetched
    # The header's own dtype and shape, for a tensor that is read as another: F4, as the U8 that holds its codes.
    stored_as: tuple[str, tuple[int, ...]] | None = field(default=None, kw_only=True)

    @property
    def stored_dtype(self) -> str:
        return self.stored_as[0] if self.stored_as else self.dtype

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.stored_as[1] if self.stored_as else self.shape

    @property
    def verbatim(self) -> OpenedFile | None:
        """Its file, if that has its bytes at `position` just as they are read."""
        return None

    @abstractmethod
    def read(self, *index: int | slice) -> torch.Tensor:
        """`tensor[index]`, in memory of its own. The rest of the tensor stays in the file."""

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self}: {cause}")

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"


class TensorTable(ABC):
    """All the tensors of a checkpoint. A file is opened only when one of its tensors is wanted."""

    source: Folder
    file_of: dict[str, str]  # by the tensor's name
    listing: str  # the file that lists them

    @abstractmethod
    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        """The tensors in one file. `wanted` is the tensor to name if the file is missing or unsound."""

    def entry(self, name: str) -> Entry:
        file = self.file_of[name]
        if name in (header := self.header(file, name)):
            return header[name]
        raise CheckpointError(f"{self.source.where(file)}: {name}: is missing, though {self.listing} places it here")

    def unlisted(self, file: str) -> list[str]:
        """The tensors in one file that the listing lacks."""
        if file not in self._unlisted:
            self._unlisted[file] = [name for name in self.header(file) if name not in self.file_of]
        return self._unlisted[file]

    @cached_property
    def _unlisted(self) -> dict[str, list[str]]:
        return {}

    def error(self, cause: str) -> CheckpointError:
        """For what is absent, and so has no file of its own to blame."""
        return CheckpointError(f"{self.source.where(self.listing)}: {cause}")

"""The folder DEST.calibration, which holds each finished layer until the export has taken them all.

run/run.json                  what the results depend on
run/windows.safetensors       the tokens
layer-N/weights.safetensors   its rounded matrices
layer-N/layer.json            their input scales and errors
layer-N/outputs.safetensors   each batch's output, for the last finished layer only

Each inner folder appears whole or not at all.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from rich.filesize import decimal
from safetensors import SafetensorError, safe_open

from nibblemoe.calibration.results import Results, key_of
from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.errors import blaming, listed
from nibblemoe.checkpoint.export.calibrator import PartReport
from nibblemoe.checkpoint.export.rounder import Group, Rounded, Rounder, read_largest, read_matrix
from nibblemoe.checkpoint.io.folder import NewFolder, new_folder
from nibblemoe.checkpoint.io.shard import Slot, write_shard
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.read import as_slice
from nibblemoe.formats import Format, Fp4Tensor
from nibblemoe.quantization.weights import quantize_under

_RUN, _WINDOWS = "run.json", "windows.safetensors"
_LAYER, _WEIGHTS, _OUTPUTS = "layer.json", "weights.safetensors", "outputs.safetensors"
_FIELDS = ("codes", "scales", "global_scale")
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Store:
    def __init__(self, destination: Path):
        self.path = destination.with_name(f"{destination.name}.calibration")
        self.layers = 0  # that are finished, counted in the order in which the model runs them
        self.parts: list[PartReport] = []
        self.input_scales: dict[str, float] = {}
        self._layer_of: dict[str, int] = {}

    def reopen(self, run: Json) -> torch.Tensor | None:
        """The tokens of an earlier run of the same, if there was one. Its finished layers then count."""
        if not self.path.exists():
            return None
        if not (self.path / "run" / _RUN).is_file():
            raise FileExistsError(f"{self.path}: is in the way of this calibration's own folder; move or delete it")
        earlier = self._read_json(self.path / "run" / _RUN)
        if changed := [key for key in run if earlier.get(key) != run[key]]:
            raise FileExistsError(
                f"{self.path}: is from an unfinished run that differs in its {listed(changed)}; repeat that run to "
                "finish it, or delete the folder"
            )
        while self._folder(self.layers).is_dir():
            self._count(self._read_json(self._folder(self.layers) / _LAYER))
        return self._read(self.path / "run" / _WINDOWS, ["windows"])[0]

    def check_room(self, size: int) -> None:
        """For `size` bytes in all, with those that it has."""
        size -= sum(file.stat().st_size for file in self.path.glob("*/*"))
        if size > (free := shutil.disk_usage(next(filter(Path.exists, self.path.absolute().parents))).free):
            raise OSError(f"{self.path}: with the checkpoint it needs {decimal(size)}, and {decimal(free)} is free")

    def create(self, run: Json, windows: torch.Tensor) -> None:
        with new_folder(self.path, windows.nbytes) as folder:
            _write(folder, f"run/{_WINDOWS}", {"windows": windows})
            folder.write_json(f"run/{_RUN}", run)

    def add(self, results: Results, outputs: list[torch.Tensor] | None) -> None:
        weights = {f"{key}.{name}": getattr(each, name) for key, each in results.weights.items() for name in _FIELDS}
        parts = [asdict(part) for part in results.parts]
        layer = {"weights": list(results.weights), "input_scales": results.input_scales, "parts": parts}
        size = sum(tensor.nbytes for tensor in (*weights.values(), *(outputs or ())))
        with new_folder(self._folder(self.layers), size) as folder:
            _write(folder, _WEIGHTS, weights)
            if outputs:
                _write(folder, _OUTPUTS, {str(batch): output for batch, output in enumerate(outputs)})
            folder.write_json(_LAYER, layer)
        (self._folder(self.layers - 1) / _OUTPUTS).unlink(missing_ok=True)
        self._count(layer)

    def has_outputs(self) -> bool:
        return (self._folder(self.layers - 1) / _OUTPUTS).exists()

    def outputs(self, batches: int) -> list[torch.Tensor]:
        """Those of the last finished layer."""
        return self._read(self._folder(self.layers - 1) / _OUTPUTS, list(map(str, range(batches))))

    def weight(self, key: str) -> Fp4Tensor | None:
        if key not in self._layer_of:
            return None
        return Fp4Tensor(*self._read(self._folder(self._layer_of[key]) / _WEIGHTS, [f"{key}.{f}" for f in _FIELDS]))

    def clear(self) -> None:
        shutil.rmtree(self.path)

    def _folder(self, layer: int) -> Path:
        return self.path / f"layer-{layer}"

    def _count(self, layer: Json) -> None:
        self._layer_of |= dict.fromkeys(layer["weights"], self.layers)
        self.input_scales |= layer["input_scales"]
        for part in layer["parts"]:
            self.parts.append(PartReport(**part | {"rare_experts": list(map(tuple, part["rare_experts"]))}))
        self.layers += 1

    def _read_json(self, file: Path) -> Json:
        with blaming(self._damaged(file), ValueError, OSError):
            return json.loads(file.read_bytes())

    def _read(self, file: Path, names: list[str]) -> list[torch.Tensor]:
        with blaming(self._damaged(file), SafetensorError, OSError), safe_open(file, "pt") as tensors:
            return [tensors.get_tensor(name).clone() for name in names]

    def _damaged(self, file: Path) -> str:
        return f"{file}: is damaged, so delete {self.path} and start again"


@dataclass(frozen=True)
class StoredRounder(Rounder):
    """Gives a store's matrices, and rounds those that it lacks by `method`."""

    store: Store = field(kw_only=True)

    def rounded(self, group: Group, format: Format, device: torch.device) -> Iterator[Rounded]:
        largest = None
        for matrix in group:
            if (whole := self.store.weight(key := key_of(matrix))) is not None:
                rows = as_slice(matrix.rows)
                weight = Fp4Tensor(whole.codes[rows], whole.scales[rows], whole.global_scale)
            else:
                largest = read_largest(group, device) if largest is None else largest
                weight = quantize_under(read_matrix(matrix, device), largest, format, self.method)
            yield weight, torch.tensor(self.store.input_scales[key], dtype=torch.float32) if self.input_scales else None


def _write(folder: NewFolder, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
    slots = {key: Slot(_NAMES[each.dtype], tuple(each.shape), each.itemsize) for key, each in tensors.items()}
    with folder.open(name) as file:
        write_shard(file, slots, tensors.items())

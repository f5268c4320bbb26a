"""What becomes of every tensor in the files. It is settled from the headers, before any weight is read."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightTransform, dot_natural_key

from nibblemoe.checkpoint.errors import CheckpointError, blaming, likewise, listed
from nibblemoe.checkpoint.io import CONFIG, Entry, TensorTable
from nibblemoe.checkpoint.io.tensors import DTYPES
from nibblemoe.checkpoint.layout import Layout, check_layer, find_layer, refuse_unknown
from nibblemoe.checkpoint.linear import dense_tensors
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.names import names_by_layer
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices
from nibblemoe.checkpoint.schemes import BIAS, UNQUANTIZED, Fp8Scheme
from nibblemoe.integrations.transformers.experts import layer_index, probe, require_experts
from nibblemoe.integrations.transformers.naming import TOWER, Namer

Stored = Entry | StoredMatrix


@dataclass
class Conversion:
    """Tensors that transformers joins, splits or permutes on their way into the model."""

    converter: WeightConverter
    sources: list[tuple[str, str, Stored]] = field(default_factory=list)  # each with its name and its pattern

    def run(self, model: PreTrainedModel, name: str, read: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The results, by their names in the model, each of which they fit. `name` is the first."""
        converter, first = deepcopy(self.converter), self.sources[0][2]
        for key, pattern, source in self.sources:
            converter.add_tensor(name, key, pattern, partial(read, source))
        with blaming(f"{entry_of(first)}: cannot be made into {name}", ValueError, LookupError, RuntimeError):
            converted = converter.convert(name, model=model, config=model.config)
        results = {target: values[0] if isinstance(values, list) else values for target, values in converted.items()}
        for target, values in results.items():
            check_fit(first, tuple(values.shape), model.get_parameter_or_buffer(target))
        return results


@dataclass
class Inventory:
    """Keys are the model's names, except that `skipped` has the files'."""

    experts: dict[str, Layout] = field(default_factory=dict)
    twins: dict[str, str] = field(default_factory=dict)  # experts that are tied to those of another module
    linears: dict[str, StoredMatrix] = field(default_factory=dict)  # the modules that stay quantised
    tables: set[str] = field(default_factory=set)  # those of them that are embeddings
    tensors: dict[str, Stored] = field(default_factory=dict)
    conversions: dict[str, Conversion] = field(default_factory=dict)  # under the first of its results
    skipped: dict[str, str] = field(default_factory=dict)
    transforms: list[WeightTransform] = field(default_factory=list)  # transformers' own, which these files needed


def take_inventory(model: PreTrainedModel, files: TensorTable, config: ModelConfig) -> Inventory:
    if not any("expert" in f"{path} {type(module).__name__}".lower() for path, module in model.named_modules()):
        raise CheckpointError(f"{config.where}: the {type(model).__name__} that it describes has no routed experts")
    inventory, modules = Inventory(), require_experts(model, config.where)
    state = model.state_dict(keep_vars=True)
    namer = Namer(model, {name: tensor for name, tensor in state.items() if name.rpartition(".")[0] not in modules})
    rest = _assign_experts(inventory, modules, files, config)
    for layout in (layout for layout in inventory.experts.values() if layout.scheme is UNQUANTIZED):
        for matrix in expert_matrices(layout, 0).values():
            namer(matrix.weight.name)  # so that 16-bit experts are saved under the names that they came with

    inventory.skipped |= {key: reason for key in rest if (reason := namer.reason_to_skip(key))}
    keys = [key for key in rest if key not in inventory.skipped]
    unknown = _assign(inventory, model, namer, dense_tensors(files, keys, config))
    _check_complete(inventory, model, files, namer.wanted, unknown)
    _check_listed(inventory, namer, files)
    inventory.transforms = namer.used_transforms()
    return inventory


def _assign_experts(
    inventory: Inventory, modules: dict[str, nn.Module], files: TensorTable, config: ModelConfig
) -> list[str]:
    """Returns the names of all the other tensors."""
    by_layer, owners = names_by_layer(files.file_of), dict[int, str]()
    for path, module in modules.items():
        if (index := layer_index(path)) is None or index not in by_layer:
            raise files.error(f"{path}: all of its tensors are missing")
        if owners.setdefault(index, path) != path:
            inventory.twins[path] = owners[index]
            continue
        described = config.describe(probe(module, config.where), index)
        names = described.for_text(by_layer[index])
        inventory.skipped |= dict.fromkeys(sorted(set(by_layer[index]) - set(names)), TOWER)
        layout = inventory.experts[path] = check_layer(find_layer(files, index, names, config.quantization), described)
        biases = [entry for name, entry in layout.names.items() if name.field == BIAS]
        refuse_unknown([] if described.family.biased else biases, f"{described.name} has no biases")
    taken = {name for index in owners for name in by_layer[index]}
    return [name for name in files.file_of if name not in taken]


def _assign(inventory: Inventory, model: PreTrainedModel, namer: Namer, stored: dict[str, Stored]) -> list[Entry]:
    """Returns the tensors that have no place."""
    unknown, keys = [], dict[str, str]()
    for key in sorted(stored, key=dot_natural_key):
        source, (name, pattern) = stored[key], namer(key)
        if name not in namer.wanted:
            unknown.append(entry_of(source))
        elif pattern is not None:
            _check_dtype(source, namer.wanted[name])
            if name not in inventory.conversions:
                inventory.conversions[name] = Conversion(namer.converter(pattern))
            inventory.conversions[name].sources.append((key, pattern, source))
        elif (other := keys.setdefault(name, key)) != key:
            raise entry_of(source).error(f"the files hold {name} under two names; the other is {other}")
        else:
            check_fit(source, source.shape, namer.wanted[name])
            _place(inventory, model, name, source)
    _expand_tied(inventory, namer.wanted)
    return unknown


def _place(inventory: Inventory, model: PreTrainedModel, name: str, source: Stored) -> None:
    """A subclass with a forward of its own, such as a router, needs a real weight."""
    path, _, leaf = name.rpartition(".")
    forward = type(model.get_submodule(path)).forward if leaf == "weight" else None
    table = forward is nn.Embedding.forward and isinstance(getattr(source, "scheme", None), Fp8Scheme)
    if isinstance(source, StoredMatrix) and (table or forward is nn.Linear.forward):
        inventory.linears[path] = source
        inventory.tables |= {path} if table else set()
    else:
        inventory.tensors[name] = source


def _expand_tied(inventory: Inventory, wanted: dict[str, torch.Tensor]) -> None:
    """A quantised weight is dequantised if it is stored once for several modules."""
    found = {*inventory.tensors, *inventory.conversions, *(f"{path}.weight" for path in inventory.linears)}
    absent = {id(tensor) for name, tensor in wanted.items() if name not in found}
    for path in [path for path in inventory.linears if id(wanted[f"{path}.weight"]) in absent]:
        inventory.tensors[f"{path}.weight"] = inventory.linears.pop(path)
        inventory.tables.discard(path)


def entry_of(source: Stored) -> Entry:
    return source.weight if isinstance(source, StoredMatrix) else source


def check_fit(source: Stored, shape: tuple[int, ...], wanted: torch.Tensor) -> None:
    if shape != wanted.shape:
        unit = " weights" if isinstance(source, StoredMatrix) else ""
        raise entry_of(source).error(f"shape must be {tuple(wanted.shape)}{unit} for this {CONFIG}, got {shape}")
    _check_dtype(source, wanted)


def _check_dtype(source: Stored, wanted: torch.Tensor) -> None:
    if isinstance(source, Entry):
        dtype, floating = DTYPES.get(source.dtype), wanted.is_floating_point()
        if (
            dtype is None
            or dtype.is_complex
            or dtype.is_floating_point != floating
            or (floating and dtype.itemsize == 1)
        ):
            raise source.error(f"dtype must be {'BF16, F16 or F32' if floating else 'an integer'}, got {source.dtype}")


def _check_complete(
    inventory: Inventory,
    model: PreTrainedModel,
    files: TensorTable,
    wanted: dict[str, torch.Tensor],
    unknown: list[Entry],
) -> None:
    found = {*inventory.tensors, *(f"{path}.weight" for path in inventory.linears)}
    for name, conversion in inventory.conversions.items():
        targets = conversion.converter.target_patterns
        found |= {name, *(name.replace(targets[0], target) for target in targets)}
    # Tied names share one meta tensor, and any of them may be the one that is stored.
    filled = {id(wanted[name]) for name in found & {*inventory.tensors, *inventory.conversions}}
    if missing := [name for name, tensor in wanted.items() if name not in found and id(tensor) not in filled]:
        instead = f"; the files' {listed(entry.name for entry in unknown)} cannot be placed" if unknown else ""
        raise files.error(f"{missing[0]}: is missing{likewise(missing)}{instead}")
    why = f"{type(model).__name__} has no such part, and leaving it out could change the result"
    refuse_unknown(unknown, why, "tensor")


def _check_listed(inventory: Inventory, namer: Namer, files: TensorTable) -> None:
    """A file may hold more than its index says."""
    for file in sorted({file for key, file in files.file_of.items() if key not in inventory.skipped}):
        for key, entry in files.header(file).items():
            if key not in files.file_of:
                if (reason := namer.reason_to_skip(key)) is None:
                    raise entry.error(f"is a tensor that {files.listing} does not list")
                inventory.skipped[key] = reason

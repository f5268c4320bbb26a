"""A model in float32 that has the weights of one layer at a time, and never those of its experts or its head."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from nibblemoe.calibration.lockstep import Finished
from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import TensorTable
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.read import read_values
from nibblemoe.generation.positions import max_positions
from nibblemoe.integrations.transformers.experts import replace_experts, require_experts
from nibblemoe.integrations.transformers.inventory import Stored, entry_of, take_inventory
from nibblemoe.integrations.transformers.linears import quantized_module
from nibblemoe.integrations.transformers.skeleton import build_skeleton

_LAYER = re.compile(r"(.*?\blayers)\.\d+\.")


class StreamedModel:
    def __init__(self, config: ModelConfig, device: torch.device):
        self.config, self.device, self.positions = config, device, max_positions(config.text)
        try:
            self.model = build_skeleton(config, torch.float32, None)
            experts = require_experts(self.model, config.where)
        except CheckpointError as error:
            raise self.refusal(str(error).removeprefix(f"{config.where}: ")) from error
        stacks = {match and match[1] for match in map(_LAYER.match, experts)}
        if len(stacks) > 1 or not (stack := stacks.pop()):
            raise self.refusal("its experts are not in one stack of layers")
        self.layers = {f"{stack}.{name}": layer for name, layer in self.model.get_submodule(stack).named_children()}
        self.vocabulary = self.model.get_input_embeddings().num_embeddings

    def refusal(self, cause: str) -> CheckpointError:
        where, name = self.config.where, self.config.model_type
        return CheckpointError(f"{where}: {name} can be quantised only without calibration, since {cause}")

    def place(self, files: TensorTable) -> None:
        """Find each tensor's source, from the headers, and leave the routed experts' modules without a `packed`."""
        self.inventory = inventory = take_inventory(self.model, files, self.config)
        for path in (*inventory.experts, *inventory.twins):
            replace_experts(self.model, path)
        self._empty = self.model.state_dict(keep_vars=True)
        self._stored: dict[str, Stored] = inventory.tensors | {
            f"{path}.weight": matrix for path, matrix in inventory.linears.items() if path not in inventory.tables
        }
        # Tied names share one meta tensor, and any of them may be the one that is stored.
        self._sources = {id(self._empty[name]): source for name, source in self._stored.items()}

    def linears(self, keys: Collection[str]) -> dict[str, str]:
        """The path of the layers' linear module that has the inputs of each of these weights in the files, if any."""
        names = {entry_of(source).name: name for name, source in self._stored.items()}
        for name, conversion in self.inventory.conversions.items():
            own = [entry_of(source).name for *_, source in conversion.sources]
            if all(key in keys for key in own):
                numbered = conversion.run(self.model, name, _column_numbers).values()
                if all(torch.equal(each, _column_numbers(each)) for each in numbered):  # only rows are rearranged
                    names |= dict.fromkeys(own, name)
        paths = {key: name.removesuffix(".weight") for key, name in names.items() if key in keys}
        return {
            key: path
            for key, path in paths.items()
            if self.layer_of(path) and isinstance(self.model.get_submodule(path), nn.Linear)
        }

    def layer_of(self, name: str) -> str | None:
        layer = match[0].removesuffix(".") if (match := _LAYER.match(name)) else None
        return layer if layer in self.layers else None

    def load(self, layer: str | None) -> None:
        """The tensors of one layer, or for None those outside the layers."""
        head = self.model.get_output_embeddings()
        for name in self._names(layer):
            source = self._sources.get(id(self._empty[name]))
            if source is not None and self.model.get_submodule(name.rpartition(".")[0]) is not head:
                self._put(name, read_values(source))
            elif name in self.inventory.conversions:
                for target, values in self.inventory.conversions[name].run(self.model, name, read_values).items():
                    self._put(target, values)
        for path in self._tables(layer):
            table = self.inventory.linears[path]
            tensors = {field: tensor.to(self.device) for field, tensor in table.read().items()}
            self.model.set_submodule(path, quantized_module(table, tensors, None, torch.float32, "w4a16", True))
        for name, buffer in list(self.model.named_non_persistent_buffers()) if layer is None else ():
            self._set(name, buffer if buffer.is_meta else buffer.to(self.device))

    def unload(self, layer: str | None) -> None:
        for name in self._names(layer):
            self._set(name, self._empty[name])
        for path in self._tables(layer):
            self.model.set_submodule(path, nn.Identity())

    @torch.no_grad()
    def forward(self, tokens: torch.Tensor) -> None:
        self.model(input_ids=tokens.to(self.device), use_cache=False)

    def wrap_layers(self, wrapper: Callable[..., Any]) -> None:
        """From now on, a layer's call is `wrapper(path, its own forward, *arguments, **keywords)`."""
        for path, layer in self.layers.items():
            layer.forward = partial(wrapper, path, type(layer).forward.__get__(layer))

    def is_chain(self, tokens: torch.Tensor) -> bool:
        """Whether all that a layer gets from the earlier ones is the last one's output. It replaces any wrapper.

        Each layer is made to answer NaN, which must show in the next one's first argument and in no other.
        """
        outputs, sound = list[torch.Tensor](), True

        def answer(path: str, forward: object, *arguments: Any, **keywords: Any) -> torch.Tensor:
            nonlocal sound
            sound = bool(arguments) and all(arguments[0] is last for last in outputs[-1:])
            if not (sound := sound and _is_constant((*arguments[1:], *keywords.values()))) or path == final:
                raise Finished
            outputs.append(torch.full_like(arguments[0], torch.nan))
            return outputs[-1]

        *_, final = self.layers
        self.wrap_layers(answer)
        with suppress(Finished):
            self.forward(tokens)
        return sound

    def _names(self, layer: str | None) -> Iterator[str]:
        tables = tuple(f"{path}." for path in self.inventory.tables)
        return (name for name in self._empty if self.layer_of(name) == layer and not name.startswith(tables))

    def _tables(self, layer: str | None) -> list[str]:
        return [path for path in self.inventory.tables if self.layer_of(path) == layer]

    def _put(self, name: str, values: torch.Tensor) -> None:
        empty = self._empty[name]
        values = values.to(self.device).to(empty.dtype).contiguous()
        self._set(name, nn.Parameter(values, False) if isinstance(empty, nn.Parameter) else values)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, field = name.rpartition(".")
        setattr(self.model.get_submodule(owner), field, tensor)


def _column_numbers(like: Stored | torch.Tensor) -> torch.Tensor:
    return torch.arange(like.shape[-1], dtype=torch.float32).expand(like.shape)


def _is_constant(value: object) -> bool:
    """Neither made from a layer's output, nor something in which a layer could leave anything."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, torch.Tensor):
        return not value.isnan().any()
    return value is None or isinstance(value, int | float | str)

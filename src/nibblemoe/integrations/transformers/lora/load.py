"""Puts an adapter into a model. We read and check its files, and PEFT makes layers for exactly those tensors."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field
from itertools import chain

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel

from nibblemoe.checkpoint.adapter import Adapter
from nibblemoe.checkpoint.adapter.experts import read_updates
from nibblemoe.checkpoint.adapter.settings import EXTRAS, TARGETS
from nibblemoe.checkpoint.errors import CheckpointError, blaming, likewise
from nibblemoe.checkpoint.io import Entry
from nibblemoe.checkpoint.read import read_values
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import RoutedExperts, layer_index
from nibblemoe.integrations.transformers.linears import QuantizedLinear
from nibblemoe.integrations.transformers.lora.guards import expert_targets
from nibblemoe.integrations.transformers.lora.prepare import prepare
from nibblemoe.integrations.transformers.lora.wrapper import ParamWrapper
from nibblemoe.integrations.transformers.naming import Namer

_OWN = re.compile(r"\.modules_to_save\.default|(?<=\.lora_magnitude_vector)\.default\.weight|\.default(?![^.])")
_OWNER = re.compile(r"(?P<module>.+?)(?P<rest>\.(?:lora_.*|base_layer\..*|token_adapter\..*|\w+))")
_log = logging.getLogger("nibblemoe")


@dataclass
class _Contents:
    """An adapter under the model's names, in the layout of today's PEFT."""

    modules: dict[str, tuple[int, float]] = field(default_factory=dict)  # the rank and the scale of each
    parameters: dict[str, tuple[int, float]] = field(default_factory=dict)
    tensors: dict[str, tuple[Entry, torch.Tensor]] = field(default_factory=dict)  # each with the entry to blame
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, entry: Entry, values: torch.Tensor) -> None:
        if name in self.tensors:
            raise entry.error(f"is for the same weights as {self.tensors[name][0].name}")
        self.tensors[name] = entry, values


def add_adapter(model: PreTrainedModel, adapter: Adapter) -> None:
    contents = _Contents()
    _add_dense(contents, model, adapter)
    _add_experts(contents, model, adapter)
    _check_complete(contents, model, adapter)
    adapter.source.check_unchanged()
    targets = (contents.modules | contents.parameters).items()
    with blaming(adapter.settings.where, ValueError, TypeError):
        config = LoraConfig(
            target_modules=list(contents.modules),
            target_parameters=list(contents.parameters),
            rank_pattern={re.escape(name): rank for name, (rank, _) in targets},
            alpha_pattern={re.escape(name): rank * scale for name, (rank, scale) in targets},
            inference_mode=True,
            base_model_name_or_path=model.name_or_path,
            **{key: value for key in (*EXTRAS, "task_type") if (value := adapter.settings.values.get(key))},
        )
        device = model.device  # on which PEFT draws first values, which must leave the caller's generator alone
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            inject_adapter_in_model(prepare(model, config), model)
    _fill(model.eval().requires_grad_(False), contents, adapter)
    _private.mark_adapted(model)
    if contents.skipped:
        model.skipped_tensors |= contents.skipped
        message = "%s: skipped %d tensors of parts that do not run; see model.skipped_tensors"
        _log.warning(message, adapter.name, len(contents.skipped))


def _add_dense(contents: _Contents, model: PreTrainedModel, adapter: Adapter) -> None:
    settings, modules = adapter.settings, dict(model.named_modules(remove_duplicate=False))
    namer = Namer(model, dict.fromkeys((f"{path}.weight" for path in modules), torch.empty(0)))

    def find(module: str, *entries: Entry) -> str | None:
        if (name := namer(f"{module}.weight")[0]) in namer.wanted:
            return name.removesuffix(".weight")
        if not (reason := namer.reason_to_skip(f"{module}.weight")):
            raise entries[0].error(f"is for {module}, and the model has no such module")
        contents.skipped |= {entry.name: reason for entry in entries}
        return None

    for module, pair in adapter.dense.items():
        if (path := find(module, pair.a, pair.b)) is None:
            continue
        shape = list(getattr(getattr(modules[path], "weight", None), "shape", ()))
        target = adapter.dense_target(module)
        if len(shape) != 2:
            raise pair.a.error(f"is for {path}, which has no matrix")
        pair.check_shapes(rank := settings.rank(target), shape[0], shape[1], "the model and the config's rank")
        if isinstance(modules[path], nn.Linear if target == module else QuantizedLinear):
            contents.modules[path] = rank, settings.scale(target)
        else:
            contents.parameters[f"{path}.weight"] = rank, settings.scale(target)
        for factor, entry in ("A", pair.a), ("B", pair.b):
            contents.add(f"{path}.lora_{factor}.weight", entry, read_values(entry))
    for name, entry in adapter.others.items():
        if not (match := _OWNER.fullmatch(name)):
            raise entry.error("is for no module of the model")
        if (path := find(match["module"], entry)) is not None:
            contents.add(path + match["rest"], entry, read_values(entry))
            if match["rest"] == ".lora_embedding_A":
                contents.modules[path] = settings.rank(match["module"]), settings.scale(match["module"])


def _add_experts(contents: _Contents, model: PreTrainedModel, adapter: Adapter) -> None:
    holders = {path: module for path, module in model.named_modules() if isinstance(module, RoutedExperts)}
    for layer, pairs in adapter.experts.items():
        sample, paths = next(iter(pairs.values())).a, [path for path in holders if layer_index(path) == layer]
        if len(paths) != 1:
            raise sample.error(
                f"is for the routed experts of layer {layer}, where the model has {len(paths) or 'no'} such modules"
            )
        path, stacking = paths[0], holders[paths[0]].stacking
        assert stacking is not None
        updates = read_updates(adapter, layer, stacking)
        for parameter, gemm in stacking.parameters.items():
            if update := updates.get(gemm):
                contents.parameters[f"{path}.{parameter}"] = update.a.shape[1], update.scale
                wrapper = f"{path}.base_layer" if gemm == "up" and "down" in updates else path
                for factor, values in zip("AB", stacking.stack(update), strict=True):
                    contents.add(f"{wrapper}.lora_{factor}.weight", sample, values)


def _check_complete(contents: _Contents, model: PreTrainedModel, adapter: Adapter) -> None:
    """A target without tensors shows that the file is incomplete, or for another model."""
    settings = adapter.settings
    with blaming(settings.where, ValueError, TypeError, re.error):
        config = LoraConfig(**{key: settings.values.get(key) for key in (*TARGETS, "modules_to_save")})
        linears = (path for path, module in model.named_modules() if isinstance(module, nn.Linear))
        named = [path for path in linears if config.target_modules and check_target_module_exists(config, path)]
    named += expert_targets(model, settings.names("target_parameters"))
    found = {name.removesuffix(".weight") for name in (*contents.modules, *contents.parameters)}
    if missing := [name for name in named if name not in found]:
        raise settings.error(f"targets {missing[0]}, for which the adapter has no tensors{likewise(missing)}")


@torch.no_grad()
def _fill(model: PreTrainedModel, contents: _Contents, adapter: Adapter) -> None:
    """PEFT's own loader would drop what it has no place for, and leave the rest as it was drawn."""
    places = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    frozen = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, QuantizedLinear))
    own = {_OWN.sub("", name): tensor for name, tensor in places.items() if _OWN.search(name)}
    places = {name: tensor for name, tensor in places.items() if not name.startswith(frozen)} | own
    for name, (entry, values) in contents.tensors.items():
        if name.startswith(frozen) and _is_stored(model, name, values):
            continue
        if (place := places.get(name)) is None:
            raise entry.error("has no place in the model, whose quantised layers take only LoRA's own matrices")
        if place.shape != values.shape:
            raise entry.error(f"is {list(values.shape)}, and the model's is {list(place.shape)}")
        if not place.copy_(values).isfinite().all():
            raise entry.error(f"holds values too large for {place.dtype}; load the model in bfloat16")
    filled = {own[name].data_ptr() for name in own.keys() & contents.tensors.keys()}  # tied ones have two names
    if missing := [name for name, tensor in own.items() if tensor.data_ptr() not in filled]:
        raise CheckpointError(f"{adapter.name}: has no {missing[0]}, which its config calls for{likewise(missing)}")
    for module in model.modules():
        if isinstance(module, ParamWrapper):  # column by column, so that a step reads only its own experts' part of B
            weight = module.lora_B["default"].weight
            weight.data = weight.data.T.contiguous().T


def _is_stored(model: PreTrainedModel, name: str, values: torch.Tensor) -> bool:
    """PEFT saves an adapted head's own weights too. A quantised one's must be those that it has."""
    owner, _, key = name.rpartition(".")
    own = model.get_submodule(owner).state_dict().get(key) if owner.endswith(".base_layer") else None
    return own is not None and torch.equal(own.cpu().float(), values.float())

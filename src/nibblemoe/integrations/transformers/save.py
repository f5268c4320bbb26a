"""What `save_pretrained` writes: ModelOpt's dialect, or for gpt-oss in MXFP4 its own, with every weight as loaded."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming, WeightTransform, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemoe.checkpoint.declare import Json
from nibblemoe.checkpoint.export.engines import as_published, declaration, projection_names, renames_block, vllm_refusal
from nibblemoe.checkpoint.export.fields import (
    fp4_apart,
    fp4_fields,
    fp4_fused,
    is_calibrated,
    matrix_fields,
    stacked_fields,
    table_fields,
)
from nibblemoe.checkpoint.export.fp8 import fp8_entries
from nibblemoe.checkpoint.models.families import FAMILIES, Family
from nibblemoe.checkpoint.schemes import MODELOPT, MODELOPT_NVFP4, Fp4Scheme, Tensors, scheme_to_write
from nibblemoe.formats.spec import FORMATS
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.inventory import Inventory
from nibblemoe.integrations.transformers.linears import Fp8Layer, QuantizedLinear
from nibblemoe.integrations.transformers.lora.guards import has_adapter
from nibblemoe.integrations.transformers.subclass import adopt
from nibblemoe.layers import stored_form
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.store import Projection
from nibblemoe.layers.unpacked import Matrix, UnpackedExperts

_log = logging.getLogger("nibblemoe")


def enable_saving(model: PreTrainedModel, inventory: Inventory) -> None:
    model_type, layouts = model.config.get_text_config().model_type, inventory.experts
    spellings = {path: projection_names(layout, model_type) for path, layout in layouts.items()}
    renamed = any(renames_block(layout, model_type) for layout in layouts.values())
    tables = {path: getattr(inventory.linears[path].weight, "pieces", ()) for path in inventory.tables}
    pieces = {path: [piece.shape[0] for piece in pieces] for path, pieces in tables.items()}
    model.hf_quantizer = PackedWeights(inventory.transforms, spellings, renamed, pieces)
    _private.set_conversions(model, [])  # undone by us, since a renaming meant for another module may match an expert
    adopt(model)


@dataclass
class _Contents:
    """What is saved, under the files' names."""

    tensors: Tensors
    kept: list[str]  # the modules whose matrices are not declared as quantised
    entries: dict[str, Json] = field(default_factory=dict)  # of the others
    fp8: dict[str, dict[str, Matrix]] = field(default_factory=dict)  # by module, and by the path from it to each
    scheme: Fp4Scheme = MODELOPT_NVFP4  # the one that declares them
    apart: bool = False  # some gate and up have global scales that differ

    def add(self, module: str, fields: Tensors, entry: Json | None) -> None:
        self.tensors |= {f"{module}.{key}": tensor for key, tensor in fields.items()}
        if entry is None:
            self.kept.append(module)
        else:
            self.entries[module] = entry


class PackedWeights(HfQuantizer):
    """transformers asks a model's quantiser what to save, and whether the model may be trained and compiled."""

    _renamed: bool = False  # for the pickles of 0.1.0, as is the next
    _tables: Mapping[str, Sequence[int]] = {}

    def __init__(
        self,
        transforms: list[WeightTransform],
        spellings: Mapping[str, Mapping[str, str]],
        renamed: bool,
        tables: Mapping[str, Sequence[int]],
    ):
        """`renamed` names need `as_published`. `tables` are the FP8 embeddings, with the rows in each of any pieces."""
        super().__init__(QuantizationConfigMixin(quant_method=MODELOPT))
        self._transforms, self._spellings, self._renamed, self._tables = transforms, spellings, renamed, tables

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # with adapters

    @property
    def is_compileable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Tensors | None, dict[str, str]]:
        """The tensors under their names in the files. The config is told of their dialect."""
        if _private.is_adapted(model):
            return None, {}  # transformers then writes the adapter alone
        if has_adapter(model):
            raise ValueError("this model holds PEFT's layers: save the PeftModel, or call its `unload` first")
        model_type, plain = model.config.get_text_config().model_type, self._plain_tensors(model)
        saved = _Contents(
            plain, [name.removesuffix(".weight") for name, each in plain.items() if _is_matrix(name, each)]
        )
        heads = (
            name.removesuffix(".weight") for name in model.all_tied_weights_keys if name.endswith("lm_head.weight")
        )
        saved.kept += set(map(self._saved_name, heads)).difference(saved.kept)  # in no file, and yet to be declared
        for path, module in model.named_modules():
            if isinstance(module, RoutedExperts):
                self._add_experts(saved, path, module.packed, FAMILIES.get(model_type.removesuffix("_text"), Family()))
            elif path in self._spellings:  # transformers' own module, in a pickle of 0.1.0
                saved.kept.append(self._saved_name(path))
            elif isinstance(module, Fp8Layer) and path in self._tables and module.scales.numel() == 1:
                saved.add(self._saved_name(path), table_fields(module.matrix(), self._tables[path]), None)
            elif isinstance(module, Fp8Layer):
                saved.fp8[self._saved_name(path)] = {"": Matrix(module.matrix(), module.bias, module.input_scale)}
            elif isinstance(module, QuantizedLinear):
                projection = _on_host(module)[""]
                scheme = scheme_to_write(MODELOPT, FORMATS[projection.weight.format])
                entry = scheme.config_entry(is_calibrated(projection))
                saved.add(self._saved_name(path), fp4_fields(projection, scheme), entry)
        for name, entry in fp8_entries({name: list(each.values()) for name, each in saved.fp8.items()}).items():
            saved.add(name, matrix_fields(saved.fp8[name], entry), entry)
        if saved.apart:
            _log.warning(
                "gate and up are saved with their own global scales. load_model reads that exactly, but some engines "
                "use one for both; `nibblemoe quantize` writes checkpoints for those"
            )
        model.config.quantization_config, _ = declaration(saved.scheme, model_type, saved.entries, saved.kept)
        if refusal := vllm_refusal(model.config.quantization_config, model.config.model_type, fused=False):
            _log.warning(refusal)
        return saved.tensors, {}

    def _add_experts(self, saved: _Contents, path: str, experts: nn.Module, family: Family) -> None:
        name, spellings = self._saved_name(path), self._spellings[path]
        if isinstance(experts, Fp4Experts):
            stacks = _on_host(experts)
            saved.scheme = scheme = scheme_to_write(MODELOPT, FORMATS[experts.format], family.own_method)
            fields = fp4_fused(stacks, scheme) if scheme.blocked else fp4_apart(stacks, scheme, spellings)
            saved.add(name, fields, scheme.config_entry(is_calibrated(stacks["up"])))
            saved.apart |= "gate" in stacks and not stacks["gate"].weight.global_scale.equal(
                stacks["up"].weight.global_scale
            )
            return
        if not isinstance(experts, UnpackedExperts):
            raise ValueError(f"{path} holds one rank's share of its experts, and only a whole model can be saved")
        each = [experts.expert(index) for index in range(experts.num_experts)]
        matrices = {f"{index}.{spellings[role]}.": own[role] for index, own in enumerate(each) for role in own}
        if experts.format == "fp8":
            saved.fp8[name] = matrices
        else:
            saved.add(name, stacked_fields(each, family) if family.stays_fused else matrix_fields(matrices), None)

    def _plain_tensors(self, model: PreTrainedModel) -> Tensors:
        """What transformers would save of the modules that are not quantised."""
        as_loaded = copy.copy(model)
        _private.set_conversions(as_loaded, self._transforms)
        tensors = revert_weight_conversion(as_loaded, remove_tied_weights_from_state_dict(_plain_state(model), model))
        return {as_published(name): tensor for name, tensor in tensors.items()} if self._renamed else tensors

    def _saved_name(self, path: str) -> str:
        renamings = [transform for transform in self._transforms if isinstance(transform, WeightRenaming)]
        undone = [renaming.reverse_transform() for renaming in reversed(renamings)]
        name = rename_source_key(f"{path}.weight", undone, [])[0].removesuffix(".weight")
        name = as_published(name) if self._renamed else name
        return name.replace(".text_moe.experts", ".experts")  # as ERNIE-VL's files have them


def _is_matrix(name: str, tensor: torch.Tensor) -> bool:
    return name.endswith(".weight") and tensor.ndim == 2 and ".experts." not in name


def _plain_state(module: nn.Module, prefix: str = "") -> Tensors:
    """The state dict without the quantised modules, whose own would be a second copy on their device."""
    tensors: Tensors = {}
    module._save_to_state_dict(tensors, prefix, keep_vars=False)
    for name, child in module.named_children():
        if not isinstance(child, QuantizedLinear) and not (isinstance(module, RoutedExperts) and name == "packed"):
            tensors |= _plain_state(child, f"{prefix}{name}.")
    return tensors


def _on_host(layer: nn.Module) -> dict[str, Projection]:
    return stored_form.from_tensors({key: tensor.cpu() for key, tensor in layer.state_dict().items()})

"""What `save_pretrained` writes: ModelOpt's dialect, or for gpt-oss in MXFP4 its own, with every weight as loaded."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming, WeightTransform, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemoe.checkpoint.models.families import FAMILIES, Family
from nibblemoe.checkpoint.schemes import BIAS, FP8, MODELOPT, MODELOPT_NVFP4, Fp4Scheme, Tensors, scheme_to_write
from nibblemoe.formats.spec import FORMATS
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.inventory import Inventory
from nibblemoe.integrations.transformers.linears import Fp8Linear, QuantizedLinear
from nibblemoe.integrations.transformers.overwrite import save_whole_or_not_at_all
from nibblemoe.layers import stored_form
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.store import Projection

_log = logging.getLogger("nibblemoe")


def enable_saving(model: PreTrainedModel, inventory: Inventory) -> None:
    spellings = {path: layout.spellings for path, layout in inventory.experts.items()}
    model.hf_quantizer = PackedWeights(inventory.transforms, spellings)
    _private.set_conversions(model, [])  # undone by us, since a renaming meant for another module may match an expert
    save_whole_or_not_at_all(model)


class PackedWeights(HfQuantizer):
    """transformers asks a model's quantiser what to save, and whether the model may be trained and compiled."""

    def __init__(self, transforms: list[WeightTransform], spellings: Mapping[str, Mapping[str, str]]):
        super().__init__(QuantizationConfigMixin(quant_method=MODELOPT))
        self._transforms, self._spellings = transforms, spellings

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Tensors, dict[str, str]]:
        """The tensors under their names in the files. The config is told of their dialect."""
        tensors, entries, declaring = self._plain_tensors(model), {}, MODELOPT_NVFP4
        kept = [name.removesuffix(".weight") for name, tensor in tensors.items() if _is_matrix(name, tensor)]
        own, apart = FAMILIES.get(model.config.model_type, Family()).own_method, False
        for path, module in model.named_modules():
            if isinstance(module, RoutedExperts):
                stacks = _stacks(path, module.packed)
                declaring = scheme = scheme_to_write(MODELOPT, FORMATS[module.packed.format], own)
                fields = _fused(stacks, scheme) if scheme.blocked else _separate(stacks, scheme, self._spellings[path])
                entry, up = scheme.config_entry(_is_calibrated(stacks["up"])), stacks["up"].weight
                apart |= "gate" in stacks and not stacks["gate"].weight.global_scale.equal(up.global_scale)
            elif isinstance(module, Fp8Linear):
                extras = {BIAS: module.bias, FP8.input_scale: module.input_scale}
                fields = FP8.encode(module.matrix()) | {key: each for key, each in extras.items() if each is not None}
                entry = FP8.config_entry(module.matrix())
            elif isinstance(module, QuantizedLinear):
                projection = _on_host(module)[""]
                scheme = scheme_to_write(MODELOPT, FORMATS[projection.weight.format])
                fields, entry = _fp4_fields(projection, scheme), scheme.config_entry(_is_calibrated(projection))
            else:
                kept += [self._saved_name(path)] if path in self._spellings else []
                continue
            name = self._saved_name(path)
            tensors |= {f"{name}.{key}": tensor for key, tensor in fields.items()}
            entries[name] = entry
        if apart:
            _log.warning(
                "gate and up are saved with their own global scales. load_model reads that exactly, but some engines "
                "use one for both; `nibblemoe quantize` writes checkpoints for those"
            )
        model.config.quantization_config, _ = declaring.declare(entries, kept)
        return tensors, {}

    def _plain_tensors(self, model: PreTrainedModel) -> Tensors:
        """What transformers would save of the modules that are not quantised."""
        as_loaded = copy.copy(model)
        _private.set_conversions(as_loaded, self._transforms)
        return revert_weight_conversion(as_loaded, remove_tied_weights_from_state_dict(_plain_state(model), model))

    def _saved_name(self, path: str) -> str:
        renamings = [transform for transform in self._transforms if isinstance(transform, WeightRenaming)]
        undone = [renaming.reverse_transform() for renaming in reversed(renamings)]
        name = rename_source_key(f"{path}.weight", undone, [])[0].removesuffix(".weight")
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


def _stacks(path: str, experts: nn.Module) -> dict[str, Projection]:
    if not isinstance(experts, Fp4Experts):
        raise ValueError(f"{path} holds one rank's share of its experts, and only a whole model can be saved")
    return _on_host(experts)


def _is_calibrated(projection: Projection) -> bool:
    return projection.input_scale is not None and bool(projection.input_scale.all())


def _fp4_fields(projection: Projection, scheme: Fp4Scheme) -> Tensors:
    fields = scheme.encode(projection.weight)
    if projection.bias is not None:
        fields[BIAS] = projection.bias
    if projection.input_scale is not None and projection.input_scale > 0:
        fields[scheme.input_scale] = scheme.factor(projection.input_scale)
    return fields


def _separate(stacks: Mapping[str, Projection], scheme: Fp4Scheme, spellings: Mapping[str, str]) -> Tensors:
    return {
        f"{expert}.{spellings[role]}.{field}": tensor.clone()  # safetensors refuses tensors that share memory
        for role, stack in stacks.items()
        for expert in range(stack.weight.shape[0])
        for field, tensor in _fp4_fields(stack[expert], scheme).items()
    }


def _fused(stacks: Mapping[str, Projection], scheme: Fp4Scheme) -> Tensors:
    gate, up, down = (_fp4_fields(stacks[role], scheme) for role in ("gate", "up", "down"))
    interleaved = {f"gate_up_proj_{field}": torch.stack([gate[field], up[field]], 2).flatten(1, 2) for field in gate}
    return interleaved | {f"down_proj_{field}": tensor for field, tensor in down.items()}

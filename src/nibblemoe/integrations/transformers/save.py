"""What `save_pretrained` writes: ModelOpt's dialect, or for gpt-oss in MXFP4 its own, with every weight as loaded."""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming, WeightTransform, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nibblemoe.checkpoint import declare
from nibblemoe.checkpoint.export.encoding import DIALECTS, MODELOPT, encode
from nibblemoe.checkpoint.layout import Layout
from nibblemoe.checkpoint.schemes import BIAS, GPT_OSS, Dialect
from nibblemoe.formats.spec import FORMATS, MXFP4, NVFP4
from nibblemoe.integrations.transformers import _private
from nibblemoe.integrations.transformers.experts import RoutedExperts
from nibblemoe.integrations.transformers.inventory import Inventory
from nibblemoe.integrations.transformers.linears import Fp8Linear, QuantizedLinear
from nibblemoe.layers import stored_form
from nibblemoe.layers.experts import Fp4Experts
from nibblemoe.layers.store import Projection

Tensors = dict[str, torch.Tensor]
Scheme = dict[str, Any]  # one module's entry in ModelOpt's `quantized_layers`
_log = logging.getLogger("nibblemoe")


def enable_saving(model: PreTrainedModel, inventory: Inventory) -> None:
    spellings = {path: _spellings(stored.layout) for path, stored in inventory.experts.items()}
    model.hf_quantizer = PackedWeights(inventory.transforms, spellings)
    _private.set_conversions(model, [])  # undone by us, since a renaming meant for another module may match an expert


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
        tensors, schemes = self._plain_tensors(model), {}
        kept = [name.removesuffix(".weight") for name, tensor in tensors.items() if _is_matrix(name, tensor)]
        apart = False
        for path, module in model.named_modules():
            if isinstance(module, RoutedExperts):
                stacks = _stacks(path, module.packed)
                native = model.config.model_type == "gpt_oss" and module.packed.format == MXFP4.name
                fields = _gpt_oss_experts(stacks) if native else _separate_experts(stacks, self._spellings[path])
                scheme, up = _fp4_scheme(stacks["up"]), stacks["up"].weight
                apart |= "gate" in stacks and not stacks["gate"].weight.global_scale.equal(up.global_scale)
            elif isinstance(module, Fp8Linear):
                fields, scheme = _fp8_linear(module)
            elif isinstance(module, QuantizedLinear):
                projection = _on_host(module)[""]
                fields, scheme = _fp4_fields(projection), _fp4_scheme(projection)
            else:
                kept += [self._saved_name(path)] if path in self._spellings else []
                continue
            name = self._saved_name(path)
            tensors |= {f"{name}.{key}": tensor for key, tensor in fields.items()}
            schemes[name] = scheme
        if apart:
            _log.warning(
                "gate and up are saved with their own global scales. load_model reads that exactly, but some engines "
                "use one for both; `nibblemoe quantize` writes checkpoints for those"
            )
        model.config.quantization_config = _settings(model.config.model_type, schemes, kept)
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


def _spellings(layout: Layout) -> dict[str, str]:
    """A family's own names for its projections, such as w1, w3 and w2, where the files had them."""
    spellings = {role: f"{role}_proj" for role in ("gate", "up", "down")}
    for role in spellings.keys() & set(() if layout.fused else layout.roles):
        spellings[role] = layout.projections[0, role][layout.dialect.weight].name.split(".")[-2]
    return spellings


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


def _fp4_fields(projection: Projection, dialect: Dialect | None = None) -> Tensors:
    fields = encode(projection.weight, dialect or DIALECTS[MODELOPT][projection.weight.format])
    if projection.bias is not None:
        fields[BIAS] = projection.bias
    if projection.input_scale is not None and projection.input_scale > 0:
        fields["input_scale"] = projection.input_scale
    return fields


def _separate_experts(stacks: Mapping[str, Projection], spellings: Mapping[str, str]) -> Tensors:
    return {
        f"{expert}.{spellings[role]}.{field}": tensor.clone()  # safetensors refuses tensors that share memory
        for role, stack in stacks.items()
        for expert in range(stack.weight.shape[0])
        for field, tensor in _fp4_fields(stack[expert]).items()
    }


def _gpt_oss_experts(stacks: Mapping[str, Projection]) -> Tensors:
    gate, up, down = (_fp4_fields(stacks[role], GPT_OSS) for role in ("gate", "up", "down"))
    interleaved = {f"gate_up_proj_{field}": torch.stack([gate[field], up[field]], 2).flatten(1, 2) for field in gate}
    return interleaved | {f"down_proj_{field}": tensor for field, tensor in down.items()}


def _fp4_scheme(projection: Projection) -> Scheme:
    format = FORMATS[projection.weight.format]
    calibrated = format is NVFP4 and projection.input_scale is not None and projection.input_scale.all()
    return {"quant_algo": "NVFP4" if calibrated else f"W4A16_{format.name.upper()}", "group_size": format.block}


def _fp8_linear(linear: Fp8Linear) -> tuple[Tensors, Scheme]:
    weight = linear.matrix()
    rows, columns = weight.scales.shape
    scheme: Scheme
    if rows == columns == 1:
        scales, scheme = weight.scales.reshape(()), {"quant_algo": "FP8"}
    elif weight.block == (1, linear.in_features):
        scales, scheme = weight.scales.reshape(rows), {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    else:
        scales = weight.scales.reshape(rows, 1, columns, 1)
        scheme = {"quant_algo": "FP8_PB_WO", "block_structure": list(weight.block)}
    fields = {"weight": weight.codes, "weight_scale": scales, BIAS: linear.bias, "input_scale": linear.input_scale}
    return {field: tensor for field, tensor in fields.items() if tensor is not None}, scheme


def _settings(model_type: str, schemes: Mapping[str, Scheme], kept: Collection[str]) -> dict[str, Any]:
    """config.json's quantization_config."""
    algorithms = {scheme["quant_algo"] for scheme in schemes.values()}
    only_mxfp4 = algorithms == {"W4A16_MXFP4"}
    if model_type == "gpt_oss" and only_mxfp4 and all(name.endswith(".experts") for name in schemes):
        return declare.gpt_oss_settings()
    settings, _ = declare.modelopt_settings(MXFP4 if only_mxfp4 else NVFP4, schemes, kept)
    if algorithms == {"NVFP4"}:
        (group,) = settings["config_groups"].values()
        group["input_activations"], settings["quant_algo"] = group["weights"], "NVFP4"
    elif algorithms != {settings["quant_algo"]}:
        del settings["config_groups"], settings["group_size"]
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": dict(schemes)}
    return settings

"""The example's fine-tuning with none of our layers: transformers' own model, on the dequantised weights."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibblemoe as nm
from examples import finetune
from nibblemoe.integrations.transformers.experts import RoutedExperts


def dequantized(checkpoint: str):
    """For a family whose experts alone are quantised, and are stacked [E, N, K] with no biases."""
    packed = nm.load_model(checkpoint, finetune.DEVICE, finetune.DTYPE)
    state, config = dict(packed.named_parameters(remove_duplicate=False)), copy.deepcopy(packed.config)
    for path, module in packed.named_modules():
        if isinstance(module, RoutedExperts):
            for name, weight in ("gate_up", module.packed.packed_gate_up), ("down", module.packed.packed_down):
                state[f"{path}.{name}_proj"] = nm.ops.dequantize_fp4(weight, finetune.DTYPE)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=finetune.DTYPE)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = packed.model.rotary_emb
    return model


def measure(checkpoint: str) -> str:
    usual, model = finetune.parser().parse_args([checkpoint, ""]), dequantized(checkpoint)
    run = copy.deepcopy(finetune.LORA), AutoTokenizer.from_pretrained(checkpoint), usual.steps, usual.length
    _, before, after = finetune.finetune(model, *run)
    return f"Held-out loss on the dequantised model: {before:.4f} before, {after:.4f} after"

"""Adapters that plain PEFT makes on transformers' own models, and files in the layouts that others write."""

import json
from contextlib import contextmanager

import peft
import torch
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import TOKENS, logits

QWEN, ADAPTER = MODELS / "modelopt_nvfp4_qwen3_moe", MODELS.parent / "adapter"
RECORDED = load_file(ADAPTER / "expected.safetensors")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
LAYER = "base_model.model.model.layers.{}"


def qwen(**keywords):
    return nm.load_model(QWEN, **{"dtype": torch.float32} | keywords)


def assert_recorded(model):
    assert (logits(model, RECORDED["input_ids"]) - RECORDED["logits"]).abs().max() < 1e-4


def write_adapter(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def edited(folder, source=ADAPTER):
    """Writes the adapter to `folder`, with whatever is done to its tensors and its config."""
    tensors = load_file(source / "adapter_model.safetensors")
    config = json.loads((source / "adapter_config.json").read_text())
    yield tensors, config
    write_adapter(folder, tensors, config)


def drawn(model, config):
    """A PeftModel whose trainable tensors have all moved."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.08)
    return model


def adapter_gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    model(input_ids=TOKENS.to(model.device), use_cache=False).logits.float().square().mean().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

"""Whole models as mlx-lm writes them, with its layouts restated here in plain Python."""

import json
import re

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import write
from tests.integrations.transformers.builders import assert_close, families, logits, small_model

NORMS = ("input_layernorm.weight", "attention_layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")


def affine(weight, bits):
    """Fills `weight` with values that the result holds exactly, in groups of 32."""
    integers = torch.randint(1 << bits, weight.shape)
    scales = 2.0 ** -(bits + torch.randint(2, (len(weight), weight.shape[1] // 32)))
    biases = -scales * (1 << bits - 1)
    weight.copy_(integers * scales.repeat_interleave(32, 1) + biases.repeat_interleave(32, 1))
    streams = (sum(value << bits * place for place, value in enumerate(row)) for row in integers.tolist())
    data = b"".join(stream.to_bytes(weight.shape[1] * bits // 8, "little") for stream in streams)
    words = torch.frombuffer(bytearray(data), dtype=torch.uint32).view(len(weight), -1)
    return {"weight": words, "scales": scales.bfloat16(), "biases": biases.bfloat16()}


def mxfp4(weight):
    q = nm.quantize(weight.contiguous(), "mxfp4")
    return {"weight": q.codes.view(torch.uint32), "scales": q.scales.view(torch.uint8)}


def mxfp8(weight):
    codes = (weight * 64).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() / 64)
    return {"weight": codes.view(torch.uint32), "scales": torch.full((len(weight), weight.shape[1] // 32), 121).byte()}


def as_mlx(model, bits=8):
    tensors, settings = {}, {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    for name, tensor in model.state_dict().items():
        module, parts = name.removesuffix(".weight"), None
        if name.endswith("gate_up_proj"):
            halves = zip(("gate_proj", "up_proj"), tensor.chunk(2, 1), strict=True)
            parts = {name.replace("experts.gate_up_proj", f"switch_mlp.{role}"): mxfp4(half) for role, half in halves}
        elif name.endswith("experts.down_proj"):
            parts = {name.replace("experts", "switch_mlp"): mxfp4(tensor)}
        elif module.endswith(("mlp.gate", "embed_tokens")):
            parts, settings[module] = {module: affine(tensor, bits)}, {"group_size": 32, "bits": bits}
        elif module.endswith(("q_proj", "o_proj")):
            parts = {module: (mxfp4 if module.endswith("q_proj") else mxfp8)(tensor)}
        elif name.endswith("conv1d.weight"):
            tensor = tensor.transpose(1, 2)
        elif name.endswith(NORMS):
            tensor = tensor.add_(torch.randn_like(tensor) / 4) + (model.config.model_type == "qwen3_next")
        named = {f"{path}.{field}": each for path, fields in (parts or {}).items() for field, each in fields.items()}
        tensors |= named or {name: tensor}
    return tensors, json.loads(model.config.to_json_string()) | {"quantization": settings}


@pytest.mark.parametrize(("family", "bits"), [*(("qwen3_moe", bits) for bits in (2, 3, 4, 5, 6)), ("qwen3_next", 8)])
def test_a_model_gives_the_logits_of_its_values(family, bits, tmp_path):
    model = small_model(family)
    loaded = nm.load_model(write(tmp_path / "mlx", *as_mlx(model, bits)), dtype=torch.float32)
    assert_close(logits(loaded), logits(model))
    assert isinstance(loaded.model.layers[3].self_attn.q_proj, nm.Fp4Linear)
    if family == "qwen3_next":
        loaded.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(loaded))


def test_an_affine_layer_that_is_incomplete_or_misdescribed_is_named(tmp_path):
    tensors, config = as_mlx(small_model("qwen3_moe"))
    router = "model.layers.1.mlp.gate"
    for field in "weight", "scales", "biases":
        write(tmp_path, {name: each for name, each in tensors.items() if name != f"{router}.{field}"}, config)
        with pytest.raises(nm.CheckpointError, match=re.escape(router)):
            nm.load_model(tmp_path)
    for settings in {"bits": 4, "group_size": 32}, {"bits": 4, "group_size": 64}, {"bits": "8", "group_size": 32}:
        config["quantization"][router] = settings
        with pytest.raises(nm.CheckpointError, match=rf"{router}\.weight: "):
            nm.load_model(write(tmp_path, tensors, config))


@pytest.mark.skipif("qwen4_moe" not in families(), reason="needs a later transformers")
def test_a_family_whose_norms_may_have_been_changed_is_refused(tmp_path):
    with pytest.raises(nm.CheckpointError, match="MLX may have added 1 to the norms"):
        nm.load_model(write(tmp_path, *as_mlx(small_model("qwen4_moe"))))

"""Whole published models, shrunk, against transformers' own logits. As in test_layers.py, none is from the weights."""

import json
import re

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import ENCODINGS, write
from tests.integrations.transformers.builders import (
    assert_close,
    assert_reproduces,
    changed,
    logits,
    small_model,
    tensors_of,
)

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
QUARK = {
    "quant_method": "quark", "layer_quant_config": {}, "algo_config": None,
    "global_quant_config": {"weight": MXFP4 | {"is_dynamic": False}, "input_tensors": MXFP4 | {"is_dynamic": True}},
    "exclude": ["lm_head", "*.mlp.gate", "*.self_attn.*"],
    "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
}  # fmt: skip
AUTO_ROUND = {
    "quant_method": "auto-round", "packing_format": "auto_round:llm_compressor", "data_type": "mx_fp", "bits": 4,
    "group_size": 32, "sym": True, "act_data_type": "mx_fp", "act_bits": 4, "act_group_size": 32, "act_dynamic": True,
    "extra_config": {"model.layers.0.mlp.gate": {"bits": 16, "data_type": "float"}},
}  # fmt: skip


def nvfp4(matrix):
    """Of a matrix that MXFP4 holds exactly: each block becomes two, with the same values."""
    weight = nm.quantize(matrix, "mxfp4")
    scales = (weight.scales.float() * 2**8).repeat_interleave(2, -1).to(torch.float8_e4m3fn)
    return nm.Fp4Tensor(weight.codes, scales, 2**-8)


def fp8_by_row(matrix):
    scales = 2.0 ** -(6 + torch.arange(len(matrix))[:, None] % 3)
    return {"weight": (matrix / scales).to(torch.float8_e4m3fn), "weight_scale": scales.bfloat16()}


def saved(model, folder):
    model.save_pretrained(folder)
    return tensors_of(folder), json.loads((folder / "config.json").read_text())


def encode(tensors, pattern, fields):
    for name in [name for name in tensors if re.search(pattern, name)]:
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.{field}": tensor for field, tensor in fields(tensors.pop(name)).items()}


def load(folder):
    assert inspect_checkpoint(folder).problems == []
    return nm.load_model(folder, dtype=torch.float32)


def formats(model):
    return [module.packed.format for path, module in model.named_modules() if path.endswith(".experts")]


@pytest.mark.parametrize(
    ("settings", "codes"), [(QUARK, "weight"), (AUTO_ROUND, "weight_packed")], ids=["Quark", "AutoRound"]
)
def test_another_exporters_mxfp4_gives_the_same_logits(settings, codes, tmp_path):
    with changed("ct_mxfp4_qwen3_moe", tmp_path) as (tensors, config):
        config["quantization_config"] = settings
        for name in list(tensors):
            tensors[name.replace("weight_packed", codes)] = tensors.pop(name)
    assert_reproduces(load(tmp_path), "ct_mxfp4_qwen3_moe")


def test_nemotron_3_super_sends_each_token_to_22_latent_experts(tmp_path):
    sizes = {"n_routed_experts": 32, "num_experts_per_tok": 22, "hidden_size": 128, "moe_latent_size": 64}
    model = small_model("nemotron_h", layers_block_type=["attention", "moe"], routed_scaling_factor=5.0, **sizes)
    tensors, config = saved(model, tmp_path)
    encode(tensors, r"\.experts\.\d", lambda matrix: ENCODINGS["modelopt_nvfp4"](nvfp4(matrix)))
    loaded = load(write(tmp_path / "fp4", tensors, config | {"quantization_config": MODELOPT}))
    assert formats(loaded) == ["nvfp4"]
    assert_close(logits(loaded), logits(model))


def test_qwen3_6_has_fp8_experts_in_its_last_layers(tmp_path):
    model = small_model("qwen3_5_moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    tensors, config = saved(model, tmp_path)
    encode(tensors, r"layers\.0\.mlp\.experts\.\d", lambda matrix: ENCODINGS["ct_nvfp4"](nvfp4(matrix)))
    encode(tensors, r"layers\.1\.mlp\.experts\.\d", fp8_by_row)
    eight = {"num_bits": 8, "type": "float", "strategy": "channel"}
    four = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    groups = {
        "group_0": {"format": "float-quantized", "targets": [r"re:.*layers\.1\.mlp\.experts\..*"], "weights": eight},
        "group_1": {"format": "nvfp4-pack-quantized", "targets": [r"re:.*mlp\.experts\..*"], "weights": four},
    }
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    loaded = load(write(tmp_path / "mixed", tensors, config | {"quantization_config": settings}))
    assert formats(loaded) == ["nvfp4", "fp8"]
    assert_close(logits(loaded), logits(model))


def test_a_label_of_fp4_that_is_true_of_attention_alone(tmp_path):
    model = small_model("qwen3_moe", num_hidden_layers=1)
    tensors, config = saved(model, tmp_path)
    encode(tensors, r"self_attn\.\w_proj", lambda matrix: ENCODINGS["modelopt_nvfp4"](nvfp4(matrix)))
    encode(tensors, r"\.experts\.\d", lambda matrix: {"weight": matrix.bfloat16()})
    loaded = load(write(tmp_path / "fp4", tensors, config | {"quantization_config": MODELOPT}))
    assert isinstance(loaded.model.layers[0].self_attn.q_proj, nm.Fp4Linear)
    assert_close(logits(loaded), logits(model))


def test_inkling_has_a_first_layer_in_bf16_and_its_settings_in_another_file(tmp_path):
    pytest.importorskip("transformers", "5.27", reason="an older transformers computes Inkling wrongly")
    model = small_model("inkling", num_hidden_layers=2, local_layer_ids=[0])
    tensors, config = saved(model, tmp_path)
    for stem in "w13_weight", "w2_weight":
        first, second = (f"model.llm.layers.{index}.mlp.experts.{stem}" for index in (0, 1))
        tensors[first], weight = tensors[first].bfloat16(), nvfp4(tensors[second])
        fields = {"": weight.codes, ".scale": weight.scales, ".scale2": weight.global_scale}
        fields |= {".input_amax": torch.tensor([8.0]).bfloat16(), ".original_shape": torch.tensor(weight.shape)}
        tensors |= {second + field: tensor for field, tensor in fields.items()}
    folder = write(tmp_path / "fp4", tensors, config)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}))
    loaded = load(folder)
    assert formats(loaded) == ["bf16", "nvfp4"]
    assert_close(logits(loaded), logits(model))

"""`quantize_checkpoint(adapter=...)`, against quantising what PEFT has merged."""

import pytest
import torch
from peft import LoraConfig

import nibblemoe as nm
from tests.checkpoint.builders import editing_json, write
from tests.integrations.transformers.builders import small_model, tensors_of
from tests.integrations.transformers.lora.builders import BOTH, LAYER, drawn, edited


def prepared(family, folder, **settings):
    """The source, an adapter and PEFT's merge of the two, in numbers whose sums and products are exact."""
    plain = small_model(family, num_hidden_layers=2)
    plain.save_pretrained(folder / "source")
    config = LoraConfig(
        r=4, lora_alpha=2, **{"target_modules": ["q_proj", "o_proj"], "target_parameters": BOTH} | settings
    )
    adapted = drawn(plain, config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (parameter.data * 64).round() / 64
    adapted.save_pretrained(folder / "adapter")
    adapted.merge_and_unload().save_pretrained(folder / "merged")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"target_parameters": [*BOTH, "gate.weight"]}),
        ("granitemoe", {"target_parameters": [BOTH[0], "router.weight"]}),
        ("gpt_oss", {}),
        ("llama4_text", {}),
    ],
)
def test_it_writes_what_pefts_merge_would_give(family, settings, tmp_path):
    prepared(family, tmp_path, **settings)
    options = {"attention": True, "keep": ["*.layers.0"]}
    nm.quantize_checkpoint(tmp_path / "source", tmp_path / "ours", adapter=tmp_path / "adapter", **options)
    nm.quantize_checkpoint(tmp_path / "merged", tmp_path / "theirs", **options)
    assert (tmp_path / "ours/model.safetensors").read_bytes() == (tmp_path / "theirs/model.safetensors").read_bytes()
    assert (tmp_path / "source/model.safetensors").read_bytes() != (tmp_path / "merged/model.safetensors").read_bytes()


def test_what_cannot_be_merged_leaves_nothing_behind(tmp_path):
    prepared("mixtral", tmp_path)
    layer, ones = LAYER.format(0), torch.ones(4, 4)
    cases = {
        "not one of LoRA's two matrices": {"base_model.model.model.norm.weight": ones},
        "source has no matrix of that name": {f"{layer}.other.lora_{factor}.weight": ones for factor in "AB"},
        "experts of layer 3": {f"{LAYER.format(3)}.mlp.experts.lora_{factor}.weight": ones for factor in "AB"},
        "must be": {f"{layer}.self_attn.q_proj.lora_A.weight": ones},
        "NaN": {f"{layer}.self_attn.q_proj.lora_A.weight": torch.full((4, 64), torch.nan)},
    }
    for message, extra in cases.items():
        with edited(tmp_path / "faulty", tmp_path / "adapter") as (tensors, _):
            tensors |= extra
        with pytest.raises(nm.CheckpointError, match=message):
            nm.quantize_checkpoint(tmp_path / "source", tmp_path / "out", adapter=tmp_path / "faulty")
    with pytest.raises(ValueError, match="cannot be combined with a calibration"):
        nm.quantize_checkpoint(
            tmp_path / "source", tmp_path / "out", adapter=tmp_path / "adapter", calibration=nm.Calibration("self")
        )
    tensors, name = tensors_of(tmp_path / "source"), "model.layers.0.self_attn.q_proj.weight"
    with editing_json(tmp_path / "source/config.json") as config:
        write(tmp_path / "fp8", tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, config)
    with pytest.raises(nm.CheckpointError, match="is F8_E4M3, and an adapter is merged only into 16-bit"):
        nm.quantize_checkpoint(tmp_path / "fp8", tmp_path / "out", adapter=tmp_path / "adapter")
    assert not list(tmp_path.glob("*out*"))

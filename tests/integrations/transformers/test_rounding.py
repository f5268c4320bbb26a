"""`dense=`, against the same model with rounded values written into its own layers."""

import pytest
import torch

import nibblemoe as nm
from nibblemoe.integrations.transformers.linears import QuantizedLinear
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import MIXED, assert_close, changed, logits

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def rounded(weight, format):
    if format == "nvfp4":
        return nm.quantize(weight, format).dequantize()
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales


def quantized_layers(model):
    return {path for path, module in model.named_modules() if isinstance(module, QuantizedLinear)}


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize(("name", "tied"), [("gptoss_mxfp4", False), ("ct_nvfp4_granitemoe", True), (MIXED, False)])
def test_the_layers_are_rounded_and_saved(name, tied, format, tmp_path):
    with changed(name, source := tmp_path / "source") as (tensors, config):
        if tied:
            config["tie_word_embeddings"] = True
            del tensors["lm_head.weight"]
    model, plain = (nm.load_model(source, dtype=torch.float32, dense=dense) for dense in (format, None))
    paths = quantized_layers(model) - quantized_layers(plain)
    assert "lm_head" in paths
    assert name == MIXED or {path.rpartition(".")[2] for path in paths} == {*ATTENTION, "lm_head"}
    for layer in map(plain.get_submodule, paths):
        layer.weight = torch.nn.Parameter(rounded(layer.weight, format), False)  # a tied embedding stays as it is
    assert_close(logits(model), logits(plain), 1e-5)
    model.save_pretrained(saved := tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(saved, dtype=torch.float32)), logits(model))


def test_another_format_is_refused():
    with pytest.raises(ValueError, match=r"dense.*int8"):
        nm.load_model(MODELS / MIXED, dense="int8")

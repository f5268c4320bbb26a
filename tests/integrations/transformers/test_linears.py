"""Quantised dense layers in each dialect, against the same model with their values written out."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import nibblemoe as nm
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.integrations.transformers.linears import Fp8Linear
from tests.builders import gradients
from tests.checkpoint.builders import ENCODINGS, MODELS
from tests.integrations.transformers.builders import MIXED, assert_close, changed, logits

MODULE = "model.layers.0.mlp.down_proj"
# The scales' name, their block, their stored shape from that of their grid, and what the config says.
FP8_FORMS = {
    "tensor": ("weight_scale", (999, 999), lambda n, k: (1,), {}),
    "channel": ("weight_scale", (1, 999), lambda n, k: (n, 1), {}),
    "flat channel": ("weight_scale", (1, 999), lambda n, k: (n,), {}),
    "usual block": ("weight_scale", (128, 128), lambda n, k: (n, 1, k, 1), {}),
    "ragged block": ("weight_scale_inv", (48, 80), lambda n, k: (n, k), {"weight_block_size": [48, 80]}),
    "e8m0 block": ("scale", (32, 32), lambda n, k: (n, k), {"config_groups": {"a": {"block_structure": [32, 32]}}}),
    "mxfp8": ("weight_scale", (1, 32), lambda n, k: (n, k), {}),
}


def load_with(folder, module, fields, settings=None):
    with changed(MIXED, folder) as (tensors, config):
        for name in [name for name in tensors if name.startswith((f"{module}.weight", f"{module}.input"))]:
            del tensors[name]
        tensors |= {f"{module}.{field}": tensor for field, tensor in fields.items()}
        config["quantization_config"] |= settings or {}
    return nm.load_model(folder, dtype=torch.float32)


def assert_same_and_saved(model, plain, folder):
    assert_close(logits(model), logits(plain), 1e-5)
    model.save_pretrained(folder)
    assert torch.equal(logits(nm.load_model(folder, dtype=torch.float32)), logits(model))


def random_matrix(module):
    shape = nm.load_model(MODELS / MIXED).get_submodule(module).weight.shape
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8(form, tmp_path):
    field, (height, width), shape_of, settings = FP8_FORMS[form]
    codes = random_matrix(MODULE).to(torch.float8_e4m3fn)
    rows, columns = torch.arange(codes.shape[0]) // height, torch.arange(codes.shape[1]) // width
    scales = 2.0 ** -(2 + (torch.arange(rows[-1] + 1)[:, None] + 2 * torch.arange(columns[-1] + 1)) % 5)
    stored = scales.reshape(shape_of(*scales.shape))
    if form in ("e8m0 block", "mxfp8"):
        stored = stored.to(torch.float8_e8m0fnu).view(torch.uint8 if form == "mxfp8" else torch.float8_e8m0fnu)
    model = load_with(tmp_path / "fp8", MODULE, {"weight": codes, field: stored}, settings)
    assert isinstance(model.get_submodule(MODULE), Fp8Linear)
    plain = load_with(tmp_path / "plain", MODULE, {"weight": codes.float() * scales[rows][:, columns]})
    assert_same_and_saved(model, plain, tmp_path / "saved")


@pytest.mark.parametrize(
    ("encoding", "module"),
    [
        *((encoding, MODULE) for encoding in ("ct_nvfp4", "ct_mxfp4", "modelopt_mxfp4", "deepseek_mxfp4")),
        *(("modelopt_nvfp4", module) for module in ("lm_head", "model.layers.1.mlp.gate", "model.embed_tokens")),
    ],
)
def test_fp4(encoding, module, tmp_path, caplog):
    weight = nm.quantize(random_matrix(module) / 8, encoding[-5:])
    model = load_with(tmp_path / "fp4", module, ENCODINGS[encoding](weight))
    linear = module in (MODULE, "lm_head")
    assert isinstance(model.get_submodule(module), nm.Fp4Linear) == linear
    assert ("dequantised 1 weights" in caplog.text) != linear
    plain = load_with(tmp_path / "plain", module, {"weight": weight.dequantize()})
    assert_same_and_saved(model, plain, tmp_path / "saved")


def test_model_code_can_use_a_quantised_layers_weight():
    model = nm.load_model(MODELS / MIXED, dtype=torch.float32)
    for layer in model.get_submodule(MODULE), model.model.layers[0].self_attn.o_proj:
        x = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0))
        for y in torch.nn.functional.linear(x, weight=layer.weight), (layer.weight @ x.T).T, x @ layer.weight.T:
            assert_close(y, layer(x), 1e-5)


def test_fp8_compiles_for_one_token_and_for_more():
    generator = torch.Generator().manual_seed(0)
    codes, scales = torch.randn(5, 40, generator=generator), torch.rand(3, 2, generator=generator)
    weight, bias = Fp8Matrix(codes.to(torch.float8_e4m3fn), scales, (2, 32)), torch.randn(5, generator=generator)
    layer = Fp8Linear(weight, bias, torch.float32, None)
    for tokens in 1, 2:
        x = torch.randn(1, tokens, 40, generator=generator)
        assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), x @ weight.dequantize().T + bias, 1e-5)


def test_fp8_passes_a_gradient_and_saves_no_expanded_weights():
    weight = Fp8Matrix(torch.randn(40, 64).to(torch.float8_e4m3fn), torch.rand(2, 2), (32, 32))
    layer, x, saved = Fp8Linear(weight, torch.randn(40), torch.float32, None), torch.randn(2, 3, 64), []
    with saved_tensors_hooks(lambda each: saved.append(each.untyped_storage().nbytes()) or each, lambda each: each):
        found = gradients(layer, x)
    assert saved == [4]
    torch.testing.assert_close(found, gradients(lambda x: x @ weight.dequantize().T, x))
    assert torch.equal(layer(x.clone().requires_grad_()), layer(x))

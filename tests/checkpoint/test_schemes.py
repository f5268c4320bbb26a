"""Every record of the table reads what it writes, nothing else is taken for one, and a new dialect needs no more."""

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.io import Folder, open_tensors
from nibblemoe.checkpoint.linear import find_linears
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.report import inspect_checkpoint
from nibblemoe.checkpoint.schemes import SCHEMES, WRITABLE, Fp4Scheme, Fp8Scheme, Quantization
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.parallel import shard_experts
from tests.checkpoint.builders import assert_computes, config_for, per_expert, quantized, random_stacks, write

U8, I8, I32, E4M3 = torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn


def stored_linear(folder, tensors, settings):
    write(folder, {f"proj.{field}": tensor for field, tensor in tensors.items()}, {"quantization_config": settings})
    files = open_tensors(Folder(folder))
    return find_linears(files, files.file_of, ModelConfig(Folder(folder)).quantization)["proj.weight"]


def assert_loads(folder, weights, dialect):
    layer = nm.load_experts(folder, 0)
    assert_computes(layer, weights)
    report = inspect_checkpoint(folder)
    assert (report.problems, report.layers[0].dialect, report.layers[0].format) == ([], dialect, layer.format)
    got, expected = nm.load_experts(folder, 0, shard=("tensor", 1, 2)), shard_experts(layer, ("tensor", 1, 2))
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if isinstance(scheme, Fp4Scheme)], ids=str)
def test_an_fp4_scheme_reads_what_it_writes(scheme, tmp_path):
    weights = quantized(random_stacks(inner=96), scheme.format.name)
    weights = {
        role: nm.Fp4Tensor(q.codes, q.scales, 2**-9 if scheme.global_scale else 1) for role, q in weights.items()
    }
    tensors = scheme.encode(weights["up"][1])
    assert {field: scheme.shapes(96, 64)[field][0] for field in scheme.dtypes} == {
        field: tensor.shape for field, tensor in tensors.items()
    }
    assert torch.equal(scheme.decode(tensors).dequantize(), weights["up"][1].dequantize())

    settings = {"quant_method": scheme.method}
    if scheme in WRITABLE:
        settings, _ = scheme.declare({"model.layers.0.mlp.experts": scheme.config_entry()}, ["lm_head"])
    write(tmp_path, per_expert(weights, scheme.encode), config_for(weights, quantization_config=settings))
    assert ModelConfig(Folder(tmp_path)).quantization == Quantization(scheme.method)
    assert_loads(tmp_path, weights, scheme.dialect)
    if not scheme.blocked:
        linear = stored_linear(tmp_path / "dense", tensors, settings)
        assert linear.scheme is scheme
        assert torch.equal(linear.values(), weights["up"][1].dequantize())


@pytest.mark.parametrize(
    "scheme", [each for each in SCHEMES if isinstance(each, Fp8Scheme) and not each.words], ids=lambda s: s.scales
)
@pytest.mark.parametrize(("block", "grid"), [((10, 50), (1, 1)), ((1, 50), (10, 1)), ((4, 16), (3, 4))])
def test_an_fp8_scheme_reads_a_scale_for_the_matrix_a_row_or_a_block(scheme, block, grid, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weight = Fp8Matrix(torch.randn(10, 50, generator=generator).to(E4M3), torch.rand(grid, generator=generator), block)
    settings = {"quant_method": scheme.method, "weight_block_size": [4, 16]}
    tensors = {"weight": weight.codes, scheme.scales: weight.scales, scheme.input_scale: torch.tensor(1.0)}
    assert torch.equal(stored_linear(tmp_path, tensors, settings).values(), weight.dequantize())


def refusal(folder, dtypes, **config):
    stacks = random_stacks()
    tensors = per_expert(stacks, lambda _: {field: torch.zeros(4, 4, dtype=dtype) for field, dtype in dtypes.items()})
    with pytest.raises(nm.CheckpointError, match=r"model\.safetensors: .*experts\.0\.") as caught:
        nm.load_experts(write(folder, tensors, config_for(stacks, **config)), 0)
    return str(caught.value)


@pytest.mark.parametrize(
    ("dtypes", "found"),
    [
        ({"weight": I8, "weight_scale": torch.float32}, "weight_scale F32"),
        ({"weight": U8, "absmax": torch.float32}, "absmax F32"),
        ({"weight_packed": I32, "weight_scale": torch.bfloat16}, "weight_packed I32"),
        ({"qweight": I32, "qzeros": I32, "scales": torch.float16}, "qzeros I32"),
    ],
    ids=["INT8", "NF4", "INT4", "AWQ"],
)
def test_another_encoding_is_not_taken_for_one_of_ours(dtypes, found, tmp_path):
    message = refusal(tmp_path, dtypes)
    assert "match no encoding" in message
    assert found in message
    assert inspect_checkpoint(tmp_path).problems == [message]
    assert "quant_method 'other'" in refusal(tmp_path, dtypes, quantization_config={"quant_method": "other"})


@pytest.mark.parametrize(
    ("dtypes", "method", "cause"),
    [
        ({"weight": U8}, "modelopt", ".weight_scale: is missing"),
        ({"weight": I8}, "fp8", ".scale: is missing"),
        ({"weight": U8, "weight_scale": E4M3}, "modelopt", ".weight_scale_2: is missing"),
        ({"weight": U8, "weight_scale": U8, "weight_scale_2": torch.float32}, "modelopt", "dtype must be F8_E4M3"),
        ({"weight": U8, "weight_scale": U8, "pre_quant_scale": torch.float32}, "modelopt", "unknown expert tensor"),
        ({"weight": torch.float8_e5m2, "scale": torch.float32}, "fp8", "dtype must be F8_E4M3"),
    ],
)
def test_a_field_that_is_wrong_in_every_matrix_is_named(dtypes, method, cause, tmp_path):
    assert cause in refusal(tmp_path, dtypes, quantization_config={"quant_method": method})


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({}, lambda q: {"weight": q.codes, "weight_scale": q.scales}),
        (
            {"scales": "exponents", "weight_dtypes": ("I32",)},
            lambda q: {"weight": q.codes.view(I32), "exponents": q.scales},
        ),
    ],
    ids=["another name for the same tensors", "eight codes to a word"],
)
def test_a_new_dialect_is_one_record(record, fields, tmp_path):
    weights, settings = quantized(random_stacks(inner=96), "mxfp4"), {"quant_method": "novel"}
    write(tmp_path, per_expert(weights, fields), config_for(weights, quantization_config=settings))
    with pytest.raises(nm.CheckpointError, match="quant_method 'novel'"):
        nm.load_experts(tmp_path, 0)
    SCHEMES.append(Fp4Scheme("Novel", "novel", **record))
    try:
        assert_loads(tmp_path, weights, "Novel")
        linear = stored_linear(tmp_path / "dense", fields(weights["down"][0]), settings)
        assert torch.equal(linear.values(), weights["down"][0].dequantize())
    finally:
        SCHEMES.pop()

"""FP8 sources: the experts are rounded from their values, and every other matrix keeps its own."""

import json
import random

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.linear import find_linears
from nibblemoe.checkpoint.models.config import ModelConfig
from tests.checkpoint.builders import assert_computes, config_for, per_expert, random_stacks, write
from tests.checkpoint.export.test_convert import LAYER, dialects, rounded_together, tensors_of

Q = f"{LAYER}.self_attn.q_proj"


def fp8(shape, block, scale="weight_scale_inv", dtype=torch.float32):
    """Random fields, and their values. `block` has 0 for all the rows or all the columns."""
    rows, columns = (each or size for each, size in zip(block, shape, strict=True))
    codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-shape[0] // rows), -(-shape[1] // columns)) / 300 + 1e-4).to(dtype)
    values = codes.float() * torch.kron(scales.float(), torch.ones(rows, columns))[: shape[0], : shape[1]]
    return {"weight": codes, scale: scales}, values


def fp8_source(folder, block=(128, 128), dense=(), extra=(), settings=None, **encoding):
    """Gives the folder, the experts' values, and those of the `dense` modules, which are given with their shapes."""
    torch.manual_seed(0)
    stacks, tensors, values = random_stacks(2, 192, 160), dict(extra), {}
    for name, like in per_expert(stacks, lambda w: {"": w}).items():
        dense = {**dict(dense), name.removesuffix("."): like.shape}
    for module, shape in dense.items():
        fields, values[module] = fp8(shape, block, **encoding)
        tensors |= {f"{module}.{field}": tensor for field, tensor in fields.items()}
    stacks = {
        role: torch.stack([values.pop(f"{LAYER}.mlp.experts.{e}.{role}_proj") for e in (0, 1)]) for role in stacks
    }
    settings = {"quant_method": "fp8", "weight_block_size": block} if settings is None else settings
    config = {"model_type": "wrapper", "text_config": config_for(stacks, quantization_config=settings)}
    return write(folder, tensors, config, shards=3), stacks, values


def dense_values(folder):
    source = open_source(folder)
    files = open_tensors(source)
    names = [name for name in files.file_of if f"{LAYER}.mlp.experts." not in name]
    found = find_linears(files, names, ModelConfig(source).quantization)
    return {name.removesuffix(".weight"): matrix.values() for name, matrix in found.items()}


@dialects
@pytest.mark.parametrize("seed", range(10))
def test_any_encoding_keeps_its_values(seed, dialect, tmp_path):
    draw = random.Random(seed)
    block = [(128, 128), (64, 32), (1, 0), (0, 0), (1, 32)][seed % 5]
    dtype = draw.choice([torch.float32, torch.bfloat16]) if seed != 4 else torch.float8_e8m0fnu
    modules = Q, f"{LAYER}.mlp.shared_experts.up_proj", "lm_head", "mtp.layers.0.mlp.experts.0.up_proj"
    dense = {module: (draw.choice([8, 128, 200]), draw.choice([32, 128, 288])) for module in modules}
    extra = {f"{Q}.input_scale": torch.tensor(0.5)} if seed % 2 else {}
    scale = "weight_scale" if extra else draw.choice(["weight_scale", "weight_scale_inv", "scale"])
    source, stacks, values = fp8_source(tmp_path / "fp8", block, dense, extra, scale=scale, dtype=dtype)
    (source / "hf_quant_config.json").write_text("{}")
    summary = quantize_checkpoint(source, out := tmp_path / "out", dialect=dialect)
    assert_computes(nm.load_experts(out, 0), rounded_together(stacks, "nvfp4"))
    torch.testing.assert_close(dense_values(out), values, rtol=0, atol=0)
    config = json.loads((out / "config.json").read_text())
    assert (summary.fp8_modules, config["quantization_config"]["ignore"]) == (4, [])
    assert "quantization_config" not in config["text_config"]
    assert not (out / "hf_quant_config.json").exists()
    if dialect != "modelopt":
        pytest.importorskip("compressed_tensors").QuantizationConfig.model_validate(config["quantization_config"])


def test_attention_is_rounded_from_its_values_if_asked(tmp_path):
    ragged = f"{LAYER}.self_attn.o_proj"
    source, _, values = fp8_source(tmp_path / "fp8", dense={Q: (200, 192), ragged: (192, 200)})
    quantize_checkpoint(source, tmp_path / "out", attention=True)
    wanted = values | {Q: nm.quantize(values[Q]).dequantize()}
    torch.testing.assert_close(dense_values(tmp_path / "out"), wanted, rtol=0, atol=0)


def test_a_table_in_pieces_is_copied(tmp_path):
    table = {f"{LAYER}.table.shard_{number}.weight": fp8((4, 8), (0, 0))[0]["weight"] for number in (0, 1)}
    table[f"{LAYER}.table.weight_scale"] = torch.tensor([0.5]).bfloat16()
    quantize_checkpoint(fp8_source(tmp_path / "fp8", extra=table)[0], tmp_path / "out")
    tensors = tensors_of(tmp_path / "out")
    torch.testing.assert_close({name: tensors[name] for name in table}, table, rtol=0, atol=0)


def test_a_draft_layers_fused_experts_are_copied_with_a_warning(tmp_path):
    name, warnings = "mtp.layers.0.mlp.experts.down_proj", []
    extra = {name: torch.ones(2, 8, 8).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(2, 1, 1)}
    quantize_checkpoint(fp8_source(tmp_path / "fp8", extra=extra)[0], tmp_path / "out", warn=warnings.append)
    assert tensors_of(tmp_path / "out").keys() >= extra.keys()
    assert [warning.partition(":")[0] for warning in warnings] == [name]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"weight": torch.ones(8, 32).to(torch.float8_e4m3fn)}, "weight_scale.*: is missing"),
        ({"weight": torch.ones(8, 32).to(torch.float8_e5m2), "scale": torch.ones(1, 1)}, "weight: dtype must be"),
        ({"weight": torch.ones(8, 32).to(torch.float8_e4m3fn), "scale": torch.ones(2, 2)}, "scale: shape must be"),
        ({"weight": torch.ones(8, 32).to(torch.float8_e4m3fn), "scale": torch.tensor(torch.inf)}, "scale: holds NaN"),
        (
            {"weight": torch.full((8, 32), torch.nan).to(torch.float8_e4m3fn), "scale": torch.ones(1)},
            "weight: holds NaN",
        ),
        ({"weight": torch.ones(8, 16).byte(), "weight_scale": torch.ones(8, 1).byte()}, "weight: is already quantised"),
    ],
)
def test_a_matrix_that_cannot_be_kept_is_named(fields, cause, tmp_path):
    source, *_ = fp8_source(tmp_path / "fp8", extra={f"{Q}.{field}": tensor for field, tensor in fields.items()})
    with pytest.raises(nm.CheckpointError, match=f"{Q}.{cause}"):
        quantize_checkpoint(source, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["fp8"]

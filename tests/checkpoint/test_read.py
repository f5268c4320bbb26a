"""Stored matrices in canonical form."""

import math
import random
from dataclasses import replace

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors
from nibblemoe.checkpoint.layout import check_layer, find_layer
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.read import expert_matrices
from tests.checkpoint.builders import assert_computes, write

EXPERTS, HIDDEN, INNER = 3, 160, 96
PREFIX = "model.layers.0.mlp.experts"
# The rows and columns under one scale, where 0 is all of them.
BLOCKS = {"tensor": (0, 0), "row": (1, 0), "block": (128, 128), "oblong": (64, 32), "mxfp8": (1, 32)}


def layout_of(folder):
    files, config = open_tensors(open_source(folder)), ModelConfig(open_source(folder)).describe()
    return check_layer(find_layer(files, 0, list(files.file_of), config.quantization), config)


def fp8_stack(rows, columns, block, generator):
    """Codes, exponents, and the values worked out one index at a time."""
    height, width = block[0] or rows, block[1] or columns
    codes = torch.randn(EXPERTS, rows, columns, generator=generator).to(torch.float8_e4m3fn)
    exponents = torch.randint(
        -6, 0, (EXPERTS, math.ceil(rows / height), math.ceil(columns / width)), generator=generator
    )
    spread = exponents[:, torch.arange(rows) // height][:, :, torch.arange(columns) // width]
    return codes, exponents, codes.float() * 2.0**spread


def fp8_checkpoint(folder, kind, arrangement):
    generator, tensors, values = torch.Generator().manual_seed(0), {}, {}
    first = {"apart": ["gate_proj", "up_proj"], "interleaved": ["w13"]}.get(arrangement, ["gate_up_proj"])
    for name in [*first, "down_proj"]:
        shape = (HIDDEN, INNER) if name == "down_proj" else (2 * INNER // len(first), HIDDEN)
        codes, exponents, values[name] = fp8_stack(*shape, BLOCKS[kind], generator)
        scales = (exponents + 127).byte() if kind == "mxfp8" else 2.0**exponents
        if arrangement in ("apart", "joined"):
            for expert in range(EXPERTS):
                tensors[f"{PREFIX}.{expert}.{name}.weight"] = codes[expert]
                tensors[f"{PREFIX}.{expert}.{name}.weight_scale_inv"] = scales[expert]
        else:
            codes, scales = (each.mT if arrangement == "transposed" else each for each in (codes, scales))
            tensors |= {f"{PREFIX}.{name}": codes, f"{PREFIX}.{name}_scale_inv": scales}
    if arrangement == "apart":
        gate, up = values["gate_proj"], values["up_proj"]
    elif arrangement == "interleaved":
        gate, up = values["w13"][:, 0::2], values["w13"][:, 1::2]
    else:
        gate, up = values["gate_up_proj"].chunk(2, 1)
    settings = {"quant_method": "fp8"} | ({"weight_block_size": BLOCKS[kind]} if kind == "oblong" else {})
    config = {"model_type": "qwen3_moe", "hidden_size": HIDDEN, "moe_intermediate_size": INNER}
    write(folder, tensors, config | {"quantization_config": settings})
    return {"gate": gate, "up": up, "down": values["down_proj"]}


@pytest.mark.parametrize("arrangement", ["apart", "joined", "fused", "interleaved", "transposed"])
@pytest.mark.parametrize("kind", BLOCKS)
def test_fp8_experts_are_read_as_stored(kind, arrangement, tmp_path):
    values, layout = fp8_checkpoint(tmp_path, kind, arrangement), layout_of(tmp_path)
    for expert in range(EXPERTS):
        for role, matrix in expert_matrices(layout, expert).items():
            weight = matrix.decoded()
            assert weight.codes.dtype == torch.float8_e4m3fn
            assert weight.scales.shape == tuple(
                math.ceil(n / b) for n, b in zip(matrix.shape, weight.block, strict=True)
            )
            assert torch.equal(weight.dequantize(), values[role][expert])


def test_any_window_of_an_fp8_matrix_has_its_values(tmp_path):
    values, draw = fp8_checkpoint(tmp_path, "oblong", "apart")["down"][1], random.Random(0)
    matrix = expert_matrices(layout_of(tmp_path), 1)["down"]
    for _ in range(100):
        rows, columns = (slice(*sorted(draw.sample(range(size + 1), 2))) for size in matrix.shape)
        window = replace(matrix, rows=matrix.rows[rows], columns=matrix.columns[columns])
        assert torch.equal(window.values(), values[rows, columns])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp8_experts_are_rounded_from_their_values(format, tmp_path):
    values = fp8_checkpoint(tmp_path, "block", "fused")
    rounded = {role: nm.quantize(stack.contiguous(), format) for role, stack in values.items()}
    assert_computes(nm.load_experts(tmp_path, 0, quantize=format), rounded)


@pytest.mark.parametrize(("height", "whole_blocks"), [(1, True), (32, True), (128, False)])
def test_stacked_fp8_rows_are_read_unless_a_block_spans_two_experts(height, whole_blocks, tmp_path):
    generator, tensors, values = torch.Generator().manual_seed(0), {}, {}
    for role, (rows, columns) in {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        codes, exponents, values[role] = (
            each[0] for each in fp8_stack(EXPERTS * rows, columns, (height, 32), generator)
        )
        tensors |= {f"{PREFIX}.{role}_proj.weight": codes, f"{PREFIX}.{role}_proj.weight_scale": 2.0**exponents}
    config = {"model_type": "qwen3_moe", "hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS}
    write(tmp_path, tensors, config | {"quantization_config": {"quant_method": "fp8", "block_structure": [height, 32]}})
    if whole_blocks:
        for role, matrix in expert_matrices(layout_of(tmp_path), 1).items():
            assert torch.equal(matrix.values(), values[role].chunk(EXPERTS)[1])
    else:
        with pytest.raises(nm.CheckpointError, match="weight_scale: shape must be"):
            layout_of(tmp_path)

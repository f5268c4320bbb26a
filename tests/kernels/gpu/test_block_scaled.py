"""w4a4 on FP4 tensor cores: the instruction is in the PTX, and all around it gives the reference's results."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

import triton

import nibblemoe as nm
from nibblemoe.kernels.gpu.gemm import block_scaled, linear
from nibblemoe.kernels.gpu.gemm.dispatch import gemm_launch
from nibblemoe.kernels.gpu.runtime.launch import compile_launch
from nibblemoe.kernels.tuning.device import GPUS, gpu_of
from nibblemoe.layers import block_scaled_check
from nibblemoe.measure.error import TOLERANCE, layer_error, worst_row_error
from nibblemoe.measure.shapes import Shape
from tests.builders import arguments, batch, on, run
from tests.kernels.gpu import emulation
from tests.layers.test_linear import exact, parts
from tests.ops.views import randn
from tools.cases.fp4 import layer_launches

INTERPRETED = triton.knobs.runtime.interpret


@pytest.fixture(params=["cpu"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
def emulated(request, monkeypatch):
    monkeypatch.setattr(block_scaled_check, "_passed", set())
    if INTERPRETED:
        emulation.interpret(monkeypatch)
        monkeypatch.setattr(block_scaled_check, "BLOCK_SCALED_WIDTHS", (6,))  # the check at build time, on few rows
    elif not gpu_of(torch.device("cuda")).block_scaled_mma:
        emulation.pretend(monkeypatch)
    return request.param


@pytest.mark.parametrize(("arch", "instruction"), [(100, "tcgen05.mma"), (120, "mma.sync")])
def test_the_block_scaled_instruction_is_the_only_mma(arch, instruction, monkeypatch):
    monkeypatch.delenv("TRITON_STORE_BINARY_ONLY", raising=False)
    launches = layer_launches(GPUS[arch], everything=True, block_scaled=True)
    ups = [each for each in launches if each.kernel is block_scaled.block_scaled_gemm and each.constants[3].gated]
    assert {(each.constants[3].block, each.constants[4]) for each in ups} == {(16, 16), (16, 128), (32, 16), (32, 128)}
    for launch in ups:
        words = compile_launch(launch, GPUS[arch]).asm["ptx"].split()
        products = {word for word in words if word.startswith(("mma.", "wgmma.", "tcgen05.mma"))}
        assert products
        assert all(word.startswith(instruction) and "kind::mxf4" in word and "block_scale" in word for word in products)


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "emulated"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "4 passed" in done.stdout


@pytest.mark.parametrize(
    "shape", [Shape(144, 80, 3, 2, activation="gelu", biases=True), Shape(96, 160, 2, 2, "mxfp4", "relu2", gated=False)]
)
def test_emulated_experts(emulated, shape):
    given = arguments(shape)
    if shape.format == "nvfp4":
        given["up"].scales.view(torch.uint8)[:, ::3] |= 0x80
        given |= {"down_input_scale": torch.tensor([2e-3, 0, 5e-3]), "weight_on_input": True}
    layer = nm.Fp4Experts(**on(emulated, given), precision="w4a4")
    assert layer._spec.block_scaled
    assert torch.equal(layer._arguments()["up"].dequantize().cpu(), given["up"].dequantize())
    for tokens in (5, 27) if INTERPRETED else (5, 23, 500):
        call = batch(shape, tokens, emulated)
        call[1][2::7, 0] = -1
        assert layer_error(layer, call, run(layer, *call), on(emulated, given)) < TOLERANCE


def test_emulated_linear(emulated):
    weight, bias = parts(2, 200, 144)
    layer = nm.Fp4GroupedLinear(weight.to(emulated), bias, precision="w4a4")
    assert layer._spec.block_scaled
    for tokens in 3, 19:
        x = randn(tokens, 2, 144, dtype=torch.float16)
        assert worst_row_error(layer(x.to(emulated)).cpu(), exact(x, weight, bias, "w4a4")) < 1e-3


def test_emulated_fault_is_found_when_the_layer_is_built(emulated, monkeypatch):
    def swapped_codes(gpu, side, packed, *others):
        """As if the hardware read a byte's two codes the other way round."""
        weights, code_bytes = packed.weights.clone(), 256 * 128
        weights[:, :code_bytes] = weights[:, :code_bytes] >> 4 | weights[:, :code_bytes] << 4
        return gemm_launch(gpu, side, packed._replace(weights=weights), *others)

    monkeypatch.setattr(linear, "gemm_launch", swapped_codes)
    with pytest.raises(RuntimeError, match=r"differs from the reference .* portable=True"):
        nm.Fp4Linear(parts(1, 200, 144)[0][0].to(emulated), precision="w4a4")

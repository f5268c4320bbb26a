"""The block-scaled kernels without their hardware: on an older GPU, or in Triton's interpreter on the CPU."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from nibblemoe.kernels.gpu.gemm import block_scaled, linear
from nibblemoe.kernels.gpu.moe import experts, sort
from nibblemoe.kernels.gpu.runtime.pdl import Pdl
from nibblemoe.kernels.layouts.block_scaled import BlockScaledLayout
from nibblemoe.kernels.tuning.device import GPUS, gpu_of


@triton.jit
def _values(codes, scales):
    """Bytes [R, K / 2] under scale bytes [R, blocks] to float32 [R, K]. An E4M3 scale has no sign here."""
    R: tl.constexpr = codes.shape[0]
    BLOCK: tl.constexpr = 2 * codes.shape[1] // scales.shape[1]
    code, byte = tl.join(codes & 15, codes >> 4).reshape(R, scales.shape[1], BLOCK).to(tl.int32), scales.to(tl.int32)
    size = tl.where(code & 6 == 0, code & 1, (2 + (code & 1)) << (code >> 1 & 3) >> 1) * 0.5
    if BLOCK == 16:
        scale = tl.where(byte & 0x78 == 0, byte & 7, (8 + (byte & 7)) << (byte >> 3 & 15) >> 1) / 512
    else:
        scale = (byte << 23).to(tl.float32, bitcast=True)
    scale = tl.where(byte == (0x7F if BLOCK == 16 else 0xFF), float("nan"), scale)
    return (tl.where(code & 8 == 0, size, -size) * scale[:, :, None]).reshape(R, 2 * codes.shape[1])


@triton.jit
def multiply(weights, scales, x, x_scales, sums):
    """What `block_scaled.multiply` asks of the hardware. The operands are exact in TF32."""
    return tl.dot(_values(weights, scales), _values(x.trans(), x_scales).trans(), sums)


_native_multiply = block_scaled.multiply


@triton.jit
def _multiply_mxfp4_natively(weights, scales, x, x_scales, sums):
    """An interpreter that has `dot_scaled` reads every scale as E8M0."""
    if scales.shape[1] * 32 == weights.shape[1] * 2:
        return _native_multiply(weights, scales, x, x_scales, sums)
    return multiply(weights, scales, x, x_scales, sums)


_EMULATED = triton.jit(block_scaled.block_scaled_gemm.fn)  # with a cache key of its own


class Interpreter:
    """In the place of a `Launcher`."""

    gpu = GPUS[80]

    def run(self, launches):
        for launch in launches:
            if launch.kernel is sort.sort_pairs:
                self.sort(dict(zip(launch.kernel.arg_names, launch.arguments + launch.constants, strict=False)))
            else:
                launch.kernel[launch.grid](*launch.arguments, *launch.constants, Pdl(False, launch.last))

    def repeat(self, kind, given, schedule):
        self.run(schedule())

    def sort(self, given):
        ids, pair_to_row, width = given["ids"].flatten(), given["pair_to_row"], given["TILING"].width
        tiles, first = [], 0
        pair_to_row.fill_(-1)
        for expert in range(given["experts"]):
            count = int((ids == expert).sum())
            pair_to_row[ids == expert] = torch.arange(first, first + count, dtype=torch.int32)
            tiles += [first + at << 32 | expert << 16 | min(width, count - at) for at in range(0, count, width)]
            first += count
        given["tiles"].zero_()[: len(tiles)] = torch.tensor(tiles)


def interpret(monkeypatch):
    """Send CPU layers through the GPU's schedule. The sort is Gluon, which the interpreter cannot run."""
    monkeypatch.setattr("nibblemoe.layers.store.layout_for", BlockScaledLayout)
    for name, module in ("experts", experts), ("linear", linear):
        monkeypatch.setattr(module, "launcher", lambda index: Interpreter())
        monkeypatch.setattr(f"nibblemoe.ops.{name}.cpu", module)
        monkeypatch.setattr(f"nibblemoe.ops.{name}.check_layout", lambda *stored: None)
    has_dot_scaled = hasattr(interpreter.InterpreterBuilder, "create_dot_scaled")
    monkeypatch.setattr(block_scaled, "multiply", _multiply_mxfp4_natively if has_dot_scaled else multiply)
    mend_masks(monkeypatch)


def mend_masks(monkeypatch):
    builder, load = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *others, **keywords):
        """The interpreter spreads a scalar comparison as integers, which from Triton 3.9 on it refuses as a mask."""
        return load(self, pointers, interpreter.TensorHandle(mask.data.astype(bool), tl.int1), *others, **keywords)

    monkeypatch.setattr(builder, "create_masked_load", masked_load)


def pretend(monkeypatch):
    """Make this GPU take the block-scaled kernels, with a stand-in for the one instruction that it lacks."""
    monkeypatch.setattr("nibblemoe.layers.store.gpu_of", lambda device: replace(gpu_of(device), block_scaled_mma=True))
    monkeypatch.setattr(block_scaled, "multiply", multiply)
    monkeypatch.setattr(block_scaled, "block_scaled_gemm", _EMULATED)

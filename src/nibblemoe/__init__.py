"""Exact and fast 4-bit mixture-of-experts inference for PyTorch."""

from nibblemoe import formats, ops, parallel, reference
from nibblemoe.calibration import Calibration
from nibblemoe.checkpoint import CheckpointError, load_experts
from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.formats import Fp4Tensor
from nibblemoe.integrations import decoding_path, load_model, prepare_lora, register
from nibblemoe.layers import Fp4Experts, Fp4GroupedLinear, Fp4Linear
from nibblemoe.quantization import quantize

formats.quantize = quantize  # type: ignore[attr-defined]  # where 0.1.0 had it

__version__ = "0.1.0"
__all__ = [
    "Calibration",
    "CheckpointError",
    "Fp4Experts",
    "Fp4GroupedLinear",
    "Fp4Linear",
    "Fp4Tensor",
    "decoding_path",
    "load_experts",
    "load_model",
    "ops",
    "parallel",
    "prepare_lora",
    "quantize",
    "quantize_checkpoint",
    "reference",
    "register",
]

"""What the bits mean: the two FP4 formats, the tensor that holds them, and the experts' activations."""

from nibblemoe.formats.spec import MXFP4, NVFP4, Format
from nibblemoe.formats.tensor import Fp4Tensor

__all__ = ["MXFP4", "NVFP4", "Format", "Fp4Tensor"]

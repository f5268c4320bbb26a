"""Which kernels run a call, and with which tiles. Nothing here needs Triton or a GPU."""

from nibblemoe.kernels.tuning import attention, decode, fp4, linear, unquantized
from nibblemoe.kernels.tuning.planner import override

__all__ = ["attention", "decode", "fp4", "linear", "override", "unquantized"]

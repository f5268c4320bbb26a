"""Released names, kept for the programs that use them. The planners are in `kernels.tuning`."""

from nibblemoe.kernels.tuning.fp4 import BlockScaled as Native
from nibblemoe.kernels.tuning.fp4 import Direct, Gemv, Mma, Wgmma, choose

__all__ = ["Direct", "Gemv", "Mma", "Native", "Wgmma", "choose"]

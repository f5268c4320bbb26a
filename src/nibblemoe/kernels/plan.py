"""Released names, kept for the programs that use them. The planners are in `kernels.tuning`."""

from nibblemoe.kernels.spec import LayerSpec
from nibblemoe.kernels.tuning import fp4
from nibblemoe.kernels.tuning.device import H100, gpu_for
from nibblemoe.kernels.tuning.plans import BlockScaled, Direct, Gemv, Mma, Plan, Wgmma

__all__ = ["Direct", "Gemv", "Mma", "Native", "Wgmma", "choose"]
Native = BlockScaled


def choose(layer: LayerSpec, tokens: int, top_k: int, arch: int, fp16: bool) -> Plan:
    return fp4.experts(layer, tokens, top_k, gpu_for(arch, H100.num_sms), fp16)

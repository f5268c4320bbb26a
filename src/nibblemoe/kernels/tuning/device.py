"""All that the planners know about a GPU: one record for each architecture."""

from dataclasses import dataclass, field, replace
from functools import cache

import torch

from nibblemoe.kernels.tuning.tuned import Tuned, load


@dataclass(frozen=True)
class Gpu:
    arch: int  # the compute capability, as in 90
    num_sms: int
    shared_bytes: int  # the most that one program can have
    fp8: bool
    pdl: bool  # programmatic dependent launch
    wgmma: bool
    block_scaled_mma: bool
    slow_mma: bool  # mma.sync has a fraction of the tensor cores' rate, and no kernel of ours has the rest

    # The rest is fitted. "Pairs" and "rows" are those of one expert, on average.
    gemv_pairs: tuple[int, ...]  # up to which few experts have over 8; a GEMV beats a GEMM that fills the GPU; or any
    wgmma_pairs: float  # above which wgmma beats a GEMV, if it fills the GPU
    narrow_pairs: int  # up to which tiles of 32 hold nearly every expert's pairs
    small_wgmma_pairs: int  # up to which a deeper pipeline gains more than larger tiles do
    repeated_weights: int  # reading these again takes as long as a sort and a combine
    gemv_warps_per_sm: tuple[float, float]  # resident ones with two tiles each, at `k_steps` 1 and 2
    two_waves_per_sm: float  # row groups from which a GEMV with a short K is not split
    linear_gemv_groups_per_sm: float  # row groups times tiles of tokens, up to which a linear layer takes the GEMV
    wide_groups_per_sm: float  # row groups times tiles, from which programs of 8 groups fill the GPU
    unquantized_rows: tuple[int, int, int]  # up to which each of the smaller 16-bit tiles serves
    unquantized_band: int  # tiles of one expert that run side by side. Their rows must stay in L2 as the weights pass
    unaligned_block_k: int  # the most at which 16-bit tiles do not spill when they load one value at a time
    attention_rows: int  # of a sequence, up to which reading the cache is all that counts

    tuned: Tuned = field(default_factory=dict, compare=False)  # what `nibblemoe tune` found for this very card

    def across_sms(self, each: float) -> int:
        return round(each * self.num_sms)


H100 = Gpu(
    arch=90, num_sms=132, shared_bytes=232_448, fp8=True, pdl=True, wgmma=True, block_scaled_mma=False, slow_mma=False,
    gemv_pairs=(3, 6, 10), narrow_pairs=20, small_wgmma_pairs=64, wide_groups_per_sm=24, repeated_weights=16_000_000,
    gemv_warps_per_sm=(4800 / 132, 3500 / 132), two_waves_per_sm=6500 / 132, linear_gemv_groups_per_sm=768 / 132,
    wgmma_pairs=3.75, unquantized_rows=(2, 32, 96), unquantized_band=10, unaligned_block_k=32, attention_rows=32,
)  # fmt: skip

# No other card has been fitted, so they take the H100's figures for an SM. Each has the SM count of a common card.
_PORTABLE = replace(H100, shared_bytes=101_376, wgmma=False, attention_rows=64)
GPUS = {
    gpu.arch: gpu
    for gpu in (
        replace(_PORTABLE, arch=80, num_sms=108, shared_bytes=166_912, fp8=False, pdl=False),
        replace(_PORTABLE, arch=86, num_sms=82, fp8=False, pdl=False),
        replace(_PORTABLE, arch=89, num_sms=128, pdl=False),
        H100,
        replace(_PORTABLE, arch=100, num_sms=148, shared_bytes=232_448, block_scaled_mma=True, slow_mma=True),
        replace(_PORTABLE, arch=120, num_sms=170, block_scaled_mma=True, unaligned_block_k=16),
    )
}


@cache
def gpu_for(arch: int, num_sms: int) -> Gpu:
    """The latest record of that generation; for an unknown generation, the kernels that serve any GPU."""
    known = [each for each in GPUS if each // 10 == arch // 10 and each <= arch]
    return replace(GPUS[max(known)] if known else _PORTABLE, arch=arch, num_sms=num_sms)


def gpu_of(device: torch.device) -> Gpu:
    """Raises RuntimeError for a device that the GPU kernels do not support."""
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(f"nibblemoe runs on the CPU and on NVIDIA GPUs, not on {device}")
    card = torch.cuda.get_device_properties(device)
    if (arch := 10 * card.major + card.minor) < min(GPUS):
        raise RuntimeError(f"the GPU kernels need sm_{min(GPUS)} or later, and {card.name} is sm_{arch}")
    return _with_its_file(arch, card.multi_processor_count, card.name)


@cache
def _with_its_file(arch: int, num_sms: int, name: str) -> Gpu:
    return replace(gpu_for(arch, num_sms), tuned=load(name))

"""Input scales from sample data: the largest value seen becomes NVFP4's largest."""

from collections.abc import Iterable

import torch

from nibblemoe.formats.input_scale import usable_scales
from nibblemoe.formats.rounding import CODE_MAX, E4M3_MAX


def scale_for(what: str, samples: Iterable[torch.Tensor]) -> float:
    maxima = [sample.abs().max().float() for sample in samples if sample.numel()]
    if not maxima:
        raise ValueError(f"there is nothing to calibrate on: {what} is empty")
    largest = torch.stack(maxima).max().cpu()
    scale = usable_scales(largest / (CODE_MAX * E4M3_MAX), ()).item()
    if scale == 0:
        raise ValueError(f"the largest magnitude in {what} is {largest.item():g}, which gives no usable scale")
    return scale

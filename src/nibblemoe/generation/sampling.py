"""How a token is chosen from logits."""

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nibblemoe.generation.decoder import Sampler

# Beyond these the draws change no more, and float32 would give 0 / 0 or inf / inf.
_COLDEST, _HOTTEST = 1e-30, 1e30


def sampler(temperature: float, top_k: int, top_p: float, seed: int | None) -> Sampler:
    if not 0 <= temperature < torch.inf:
        raise ValueError(f"temperature must be a number of at least 0, got {temperature}")
    if top_k < 0 or not 0 < top_p <= 1:
        raise ValueError(f"top_k must be at least 0 and top_p in (0, 1], got {top_k} and {top_p}")
    if temperature == 0:
        return lambda logits: logits.argmax(-1, keepdim=True)
    warp = LogitsProcessorList([TemperatureLogitsWarper(min(max(float(temperature), _COLDEST), _HOTTEST))])
    warp += [TopKLogitsWarper(top_k)] if top_k else []
    warp += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    def draw(logits: torch.Tensor) -> torch.Tensor:
        # One uniform number from the host, so that a seed means the same on every device.
        cumulative = warp(None, logits.float() - logits.max()).softmax(-1).double().cumsum(-1)
        share = 1 - torch.rand((), generator=generator, dtype=torch.float64, device="cpu").item()
        return torch.searchsorted(cumulative, share * cumulative[:, -1:])

    return draw

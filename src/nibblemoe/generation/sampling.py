"""How a token is chosen from logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nibblemoe.generation.decoder import Sampler

# Beyond these the draws change no more, and float32 would give 0 / 0 or inf / inf.
_COLDEST, _HOTTEST = 1e-30, 1e30


@dataclass(frozen=True)
class Sampling:
    """The repetition penalty is transformers', and counts the prompt. The two others are OpenAI's, and do not."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sampler(self.temperature, self.top_k, self.top_p, self.seed)  # for its checks
        if not 0.01 <= self.repetition_penalty <= 100:
            raise ValueError(f"repetition_penalty must be from 0.01 to 100, got {self.repetition_penalty}")

    def sampler(self, prompt: Sequence[int]) -> Sampler:
        """For one answer, whose tokens it remembers."""
        draw = sampler(self.temperature, self.top_k, self.top_p, self.seed)
        plain = self.repetition_penalty == 1 and not (
            self.frequency_penalty or self.presence_penalty or self.logit_bias
        )
        return draw if plain else _Penalising(self, prompt, draw)


class _Penalising:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], draw: Sampler):
        self._sampling, self._prompt, self._draw = sampling, prompt, draw
        self._last: torch.Tensor | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        sampling, logits = self._sampling, logits.float()
        if self._last is None:
            self._counts, self._bias = torch.zeros_like(logits), torch.zeros_like(logits)
            self._bias[0, list(sampling.logit_bias)] = logits.new_tensor(list(sampling.logit_bias.values()))
            self._in_prompt = torch.zeros_like(logits, dtype=torch.bool)
            self._in_prompt[0, torch.tensor(self._prompt, device=logits.device)] = True
        else:
            self._counts.scatter_add_(1, self._last, logits.new_ones(1, 1))
        present, penalty = self._counts > 0, sampling.repetition_penalty
        logits = torch.where(logits < 0, logits * penalty, logits / penalty).where(present | self._in_prompt, logits)
        logits += self._bias - sampling.frequency_penalty * self._counts - sampling.presence_penalty * present
        self._last = self._draw(logits)
        return self._last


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

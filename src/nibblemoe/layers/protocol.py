"""What a model needs of its routed experts, however they are stored and wherever they run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Whole:
    """A whole layer, without its tensors."""

    format: str
    experts: int
    hidden: int
    inner: int
    gated: bool
    options: dict[str, Any]  # keywords of Fp4Experts

    @property
    def routed_experts(self) -> int:
        """How many experts tokens are routed among, which is more if this layer was itself built as a share."""
        return self.options.get("total_experts") or self.experts


class Experts(nn.Module):
    """A layer, or a module that stands in for one. Its sizes and options are those of the whole layer."""

    _whole: Whole

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k] and [T, k] to [T, H] in x's dtype. An id outside [0, E) contributes nothing."""
        raise NotImplementedError

    def warmup(self, max_tokens: int, top_k: int | None = None, *, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compile every kernel that calls of up to `max_tokens` tokens need, for one `top_k` or for all."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def num_experts(self) -> int:
        return self._whole.experts

    @property
    def hidden_size(self) -> int:
        return self._whole.hidden

    @property
    def inner_size(self) -> int:
        return self._whole.inner

    @property
    def format(self) -> str:
        return self._whole.format

    @property
    def activation(self) -> str:
        return self._whole.options["activation"]

    @property
    def limit(self) -> float | None:
        return self._whole.options["limit"]

    @property
    def weight_on_input(self) -> bool:
        return self._whole.options["weight_on_input"]

    @property
    def precision(self) -> str:
        return self._whole.options["precision"]

    @property
    def batch_invariant(self) -> bool:
        return self._whole.options["batch_invariant"]

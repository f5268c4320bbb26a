"""One rank's packed experts, called with vLLM's global expert ids."""

import torch
from torch import nn
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from nibblemoe.integrations.vllm.support import refusal
from nibblemoe.layers import Fp4Experts


class LocalExperts(nn.Module, WeightReloadValidator):
    """`expert_ids` are the global ids of `experts`, which is None on a rank that holds nothing of the layer."""

    slots: torch.Tensor | None

    def __init__(self, name: str, experts: Fp4Experts | None, expert_ids: list[int]):
        super().__init__()
        self.name = name
        self.experts = experts
        self.first = expert_ids[0] if expert_ids else 0
        slots = None
        if experts is not None and expert_ids != list(range(self.first, self.first + len(expert_ids))):
            table = [-1] * (max(expert_ids) + 2)  # the last entry serves -1 and all higher ids
            for slot, expert in enumerate(expert_ids):
                table[expert] = slot
            slots = torch.tensor(table, dtype=torch.int32, device=experts.device)
        self.register_buffer("slots", slots, persistent=False)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Padding and other ranks' experts get ids outside [0, E), which the kernels skip."""
        if self.experts is None:
            return torch.zeros_like(x)
        if self.slots is not None:
            topk_ids = self.slots[topk_ids.clamp(-1, len(self.slots) - 1)]
        elif self.first:
            topk_ids = topk_ids - self.first
        return self.experts(x, topk_ids, topk_weights)

    def validate_weight_reload(self) -> None:
        raise refusal(self.name, "its weights are being loaded a second time, and packed experts cannot be reloaded")

"""transformers' loss of a causal model, without its three float32 copies of the logits."""

from typing import Any

import torch
from torch.nn import functional

_AT_ONCE = 1 << 24  # logits


def causal_loss(
    logits: torch.Tensor, labels: torch.Tensor, vocab_size: int, num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100, shift_labels: torch.Tensor | None = None, **unused: Any,
) -> torch.Tensor:  # fmt: skip
    if shift_labels is None:
        shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if len(rows) != len(targets):
        raise ValueError(f"there are {len(targets)} labels for the logits of {len(rows)} tokens")
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return _Summed.apply(rows, targets, ignore_index) / torch.as_tensor(count).to(logits.device)


def _summed(rows: torch.Tensor, targets: torch.Tensor, ignored: int) -> torch.Tensor:
    return functional.cross_entropy(rows.float(), targets, ignore_index=ignored, reduction="sum")


class _Summed(torch.autograd.Function):
    """A few rows at a time, in both passes."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, targets: torch.Tensor, ignored: int) -> torch.Tensor:
        ctx.save_for_backward(rows, targets)
        ctx.step, ctx.ignored = max(1, _AT_ONCE // rows.shape[1]), ignored
        parts = zip(rows.split(ctx.step), targets.split(ctx.step), strict=True)
        return torch.stack([_summed(*part, ignored) for part in parts]).sum()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        rows, targets = ctx.saved_tensors
        found = torch.empty_like(rows)
        for first in range(0, len(rows), ctx.step):
            part = slice(first, first + ctx.step)
            live = targets[part, None] != ctx.ignored
            shares = rows[part].float().softmax(1)
            shares.scatter_(1, index := targets[part, None] * live, shares.gather(1, index) - 1)
            found[part] = shares.mul_(gradient).masked_fill_(~live, 0)
        return found, None, None

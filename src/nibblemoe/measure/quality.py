"""How well a language model predicts a text, and how closely it follows a baseline's predictions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_ROWS = 64  # positions compared at a time, each a vocabulary of float32


@dataclass(frozen=True)
class Quality:
    perplexity: float
    kl_divergence: float | None = None  # KL(baseline || model) in nats, averaged over every position
    top1_agreement: float | None = None  # the share of positions at which both find the same token likeliest


def cut_windows(tokens: Sequence[int], length: int, start: Sequence[int] = ()) -> list[torch.Tensor]:
    """Consecutive windows of `length` ids that each begin with `start`. The last may be shorter, but not one id."""
    step = length - len(start)
    windows = ([*start, *tokens[at : at + step]] for at in range(0, len(tokens), step))
    return [torch.tensor(window) for window in windows if len(window) > 1]


def predict(model: Any, windows: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The logits [T, V] of a transformers model for each window [T]."""
    vocabulary = model.get_input_embeddings().num_embeddings
    for window in windows:
        if window.max() >= vocabulary:
            raise ValueError(f"the tokenizer gives id {window.max()}, and the model has only {vocabulary} tokens")
        with torch.no_grad():
            logits = model(input_ids=window[None].to(model.device), use_cache=False).logits[0]
        yield logits


def score(
    windows: Sequence[torch.Tensor], logits: Iterable[torch.Tensor], baseline: Iterable[torch.Tensor] | None = None
) -> Quality:
    """Perplexity is over every token but the first of its window. `baseline` gives logits for the same windows."""
    surprise, divergence, agreed = 0.0, 0.0, 0
    others = [None] * len(windows) if baseline is None else baseline
    for window, ours, theirs in zip(windows, logits, others, strict=True):
        if theirs is not None and theirs.shape != ours.shape:
            raise ValueError(f"the baseline has a vocabulary of {theirs.shape[1]}, and the model of {ours.shape[1]}")
        for at in range(0, len(window), _ROWS):
            log_q = ours[at : at + _ROWS].float().log_softmax(-1)
            following = window[at + 1 : at + 1 + _ROWS].to(ours.device)
            surprise -= log_q.gather(1, following[:, None]).sum().item()
            if theirs is not None:
                log_p = theirs[at : at + _ROWS].to(ours.device).float().log_softmax(-1)
                divergence += (log_p.exp() * (log_p - log_q)).where(log_p > -torch.inf, 0).sum().item()
                agreed += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
    if not math.isfinite(surprise + divergence):
        raise ValueError("the logits hold NaN or inf, so there is nothing to score")
    positions = sum(map(len, windows))
    loss = surprise / (positions - len(windows))
    try:
        perplexity = math.exp(loss)
    except OverflowError:
        raise ValueError(f"the perplexity overflows, at {loss:.4g} nats a token: are the weights damaged?") from None
    if baseline is None:
        return Quality(perplexity)
    return Quality(perplexity, divergence / positions, agreed / positions)

"""The op `nibblemoe::route`."""

import math
from typing import Any

import torch

from nibblemoe.ops.checks import FLOATS, INDICES, check_devices, check_shape, check_tensors
from nibblemoe.ops.library import define_kernel
from nibblemoe.reference import routing as reference
from nibblemoe.reference.routing import SCORINGS, Routing


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    ids: torch.Tensor | None = None,
) -> Routing:
    """Each token's `top_k` experts, best first, and their weights: logits [T, E] to int32 and float32 [T, k].

    Scores are the "softmax", "sigmoid" or "sqrt_softplus" of the logits. Experts rank by score plus `bias` [E], within
    the `top_groups` of `groups` whose best two sum highest. A tie goes to the lower id and NaN ranks first, so a row's
    ids are always valid and distinct. Weights are the unbiased scores, over their sum if `renormalize`, times `scale`.

    `ids` [T, k], as from a hash table, take the place of the ranking. One outside [0, E) becomes -1, with weight 0.
    """
    check_tensors(logits=logits, **{name: value for name, value in (("bias", bias), ("ids", ids)) if value is not None})
    return Routing(*_op(logits, bias, ids, top_k, scoring, renormalize, groups, top_groups, scale))


def _allocate(
    logits: torch.Tensor, bias: torch.Tensor | None, ids: torch.Tensor | None, top_k: int, *rule: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    check_shape("logits", logits, "T", "E", dtypes=FLOATS)
    check_devices(logits=logits, bias=bias, ids=ids)
    tokens, experts = logits.shape
    if bias is not None:
        check_shape("bias", bias, experts, dtypes=FLOATS)
    if ids is not None:
        check_shape("ids", ids, tokens, top_k, dtypes=INDICES)
    _check_rule(experts, top_k, *rule)
    return logits.new_empty((tokens, top_k), dtype=torch.int32), logits.new_empty((tokens, top_k), dtype=torch.float32)


def _check_rule(
    experts: int, top_k: int, scoring: str, renormalize: bool, groups: int, top_groups: int, scale: float
) -> None:
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}, got {scoring!r}")
    if groups < 1 or experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups must be from 1 to groups, which is {groups}, got {top_groups}")
    if top_groups < groups and experts == groups:
        raise ValueError(f"groups must be at most {experts // 2}, since each ranks by its best two, got {groups}")
    if not 1 <= top_k <= (candidates := experts // groups * top_groups):
        raise ValueError(f"top_k must be from 1 to the {candidates} experts that a token can choose, got {top_k}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, got {scale}")


def _route(logits: torch.Tensor, bias: Any, ids: Any, top_k: int, *rule: Any) -> Routing:
    keywords = dict(zip(("scoring", "renormalize", "groups", "top_groups", "scale"), rule, strict=True))
    return reference.route(logits, top_k, bias=bias, ids=ids, **keywords)


_SCHEMA = (
    "route(Tensor logits, Tensor? bias, Tensor? ids, int top_k, str scoring, bool renormalize, int groups, "
    "int top_groups, float scale) -> (Tensor, Tensor)"
)
_op = define_kernel(_SCHEMA, _allocate, "moe.routing.route", _route)

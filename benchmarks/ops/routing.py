"""Routing, the sort, `expand` and `combine` against `torch.compile` of their references."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.ops.harness import TOKENS, Row, against_compiled, normal
from nibblemoe import ops, reference

# The experts, top-k, whether there is a bias, and the rest of the rule.
ROUTERS = {
    "softmax 2 of 8": (8, 2, False, {}),
    "softmax 8 of 256": (256, 8, False, {}),
    "grouped sigmoid 8 of 256": (256, 8, True, {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "sqrt-softplus 6 of 384": (384, 6, True, {"scoring": "sqrt_softplus", "scale": 2.5}),
}
EXPERTS, TOP_K, HIDDEN = 256, 8, 2048


def _router_inputs(tokens: int, experts: int, biased: bool) -> list[torch.Tensor | None]:
    """With a bias, logits and biases take few values, so ties are common. The ids must still be equal."""
    if not biased:
        return [normal(tokens, experts, dtype=torch.float32), None]
    return [normal(tokens, experts).float(), torch.arange(experts, device="cuda") % 5 * 0.013]


def _router(route: Callable, top_k: int, rule: dict) -> Callable:
    return lambda logits, bias: route(logits, top_k, bias=bias, **rule)


def _inputs(name: str, tokens: int) -> list[torch.Tensor | int]:
    ids, weights = reference.route(normal(tokens, EXPERTS, dtype=torch.float32), TOP_K)
    order = reference.sort_by_expert(ids, EXPERTS)
    if name == "expand":
        return [normal(tokens, HIDDEN), order.row_to_pair, TOP_K]
    return [normal(tokens * TOP_K, HIDDEN), order.pair_to_row, weights] if name == "combine" else [ids, EXPERTS]


def rows() -> Iterator[Row]:
    for name, (experts, top_k, biased, rule) in ROUTERS.items():
        for tokens in TOKENS:
            functions = (_router(route, top_k, rule) for route in (ops.route, reference.route))
            inputs = partial(_router_inputs, tokens, experts, biased)
            yield against_compiled(f"route {name}, T={tokens}", inputs, *functions)
    for name in "sort_by_expert", "expand", "combine":
        for tokens in TOKENS:
            functions = getattr(ops, name), getattr(reference, name)
            yield against_compiled(
                f"{name} {TOP_K} of {EXPERTS}, T={tokens}", partial(_inputs, name, tokens), *functions
            )

"""Which tensors belong to a layer's routed experts, and what each one's name says."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# The roots are those of language models: draft ("mtp.") and vision layers are numbered apart, and are left out.
_LAYER = re.compile(r"(?:(?:model|language_model|backbone|thinker|llm|encoder|decoder)\.)*layers\.(?P<layer>\d{1,9})\.")
_ROUTER = re.compile(r"(?:\w+\.)?(?:gate|router)\.")
_EXPERT_TENSOR = re.compile(
    rf"{_LAYER.pattern}"
    r"(?:(?:\w+\.)?experts\.(?!e_score_correction_bias$|post_expert_norm\.)"
    r"|block_sparse_moe\.(?=(?:input|output)_linear\.)"  # Granite
    r"|moe\.(?=(?:gate|up|down)_proj\.)"  # Step
    r"|feed_forward\.(?=(?:up|down)_proj(?:_|$)))"  # Ergo
)
_ROLES = {
    "gate_up_proj": "gate_up",
    "w13": "gate_up",
    "fc1": "gate_up",
    "input_linear": "gate_up",
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
    "fc2": "down",
    "output_linear": "down",
}
USUAL_PROJECTIONS = {role: f"{role}_proj" for role in ("gate", "up", "down")}
_TAIL = re.compile(rf"(?:(?P<expert>0|[1-9]\d{{0,8}})\.)?(?P<projection>{'|'.join(_ROLES)})(?:[._](?P<field>[a-z].*))?")


@dataclass(frozen=True)
class Name:
    """<prefix>[<expert>.]<projection>[.<field>], where a fused tensor has no expert and may have "_" for the dot."""

    prefix: str
    expert: int | None
    projection: str
    field: str

    @property
    def role(self) -> str:
        """One of "gate", "up", "down" and "gate_up"."""
        return _ROLES[self.projection]

    def __str__(self) -> str:
        if self.expert is not None:
            return f"{self.prefix}{self.expert}.{self.projection}.{self.field}"
        if self.projection.endswith(("_linear", "fc1", "fc2")) or self.prefix.endswith(".moe."):
            return f"{self.prefix}{self.projection}.{self.field}"
        bare = self.field == "weight" and self.projection.endswith("_proj")
        return self.prefix + self.projection + ("" if bare else f"_{self.field}")


def names_by_layer(names: Iterable[str]) -> dict[int, list[str]]:
    """Every name under a layer's routed experts, understood or not, in order of layer."""
    layers: dict[int, list[str]] = {}
    for name in names:
        if match := _EXPERT_TENSOR.match(name):
            layers.setdefault(int(match["layer"]), []).append(name)
    return dict(sorted(layers.items()))


def layers_named(names: Iterable[str]) -> dict[int, bool]:
    """The language model's layers that have any tensor, and whether each has a router."""
    routed: dict[int, bool] = {}
    for name in names:
        if match := _LAYER.match(name):
            index = int(match["layer"])
            routed[index] = routed.get(index, False) or _ROUTER.match(name, match.end()) is not None
    return routed


def parse_name(name: str) -> Name | None:
    head = _EXPERT_TENSOR.match(name)
    tail = head and _TAIL.fullmatch(name, head.end())
    if not head or not tail:
        return None
    expert = None if tail["expert"] is None else int(tail["expert"])
    return Name(head[0], expert, tail["projection"], tail["field"] or "weight")


def usual_projection(role: str, like: str) -> str:
    """The spelling of `role` that goes with the projection `like`."""
    spellings = [projection for projection, its_role in _ROLES.items() if its_role == role]
    return max(spellings, key=lambda spelling: (spelling[-4:] == like[-4:], spelling[0] == like[0]))

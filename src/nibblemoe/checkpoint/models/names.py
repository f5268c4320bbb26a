"""Which tensors belong to a layer's routed experts, and what each one's name says."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# The roots are those of language models: draft ("mtp.") and vision layers are numbered apart, and are left out.
_LAYER = re.compile(
    r"(?:(?:(?:model|language_model|language|backbone|thinker|llm|encoder|decoder)\.)*layers"
    r"|block"  # gpt-oss's original/
    r"|language_model\.model\.blocks"  # Kimi-K2.5, as transformers saves it
    r")\.(?P<layer>\d{1,9})\."
)
_ROUTER = re.compile(r"(?:\w+\.)?(?:gate|router)\.")
_EXPERT_TENSOR = re.compile(
    rf"{_LAYER.pattern}"
    r"(?:(?!self_attention\.)(?:\w+\.)?experts\.(?!e_score_correction_bias$|post_expert_norm\.)(?:switch_glu\.)?"
    r"|\w+\.switch_mlp\."  # MLX
    r"|mlp\.(?=mlp[12]_)"  # gpt-oss's original/
    r"|(?:block_sparse_moe|mlp)\.(?=(?:input|output)_linear\.)"  # Granite, JetMoE
    r"|moe\.(?=(?:gate|up|down)_proj\.)"  # Step
    r"|feed_forward\.(?=(?:up|down)_proj(?:_|$)))"  # Ergo
)
_ROLES = {
    "gate_up_proj": "gate_up",
    "w13": "gate_up",
    "fc1": "gate_up",
    "input_linear": "gate_up",
    "mlp1": "gate_up",
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
    "fc2": "down",
    "output_linear": "down",
    "mlp2": "down",
}
USUAL_PROJECTIONS = {role: f"{role}_proj" for role in ("gate", "up", "down")}
_NUMBER = r"0|[1-9]\d{0,8}"
_TAIL = re.compile(
    rf"(?:(?P<before>{_NUMBER})\.)?(?P<projection>{'|'.join(_ROLES)})(?(before)|(?:\.(?P<after>{_NUMBER}))?)"
    r"(?:(?P<joint>_weight\.|[._])(?P<field>[a-z].*))?"
)


class Name(NamedTuple):
    """<prefix>[<expert>.]<projection>[<joint><field>]. A fused tensor has no expert, and a weight may have no field."""

    prefix: str
    expert: int | None
    projection: str
    field: str
    joint: str  # ".", "_", "_weight." or ""
    expert_last: bool  # the number follows the projection

    @property
    def role(self) -> str:
        """One of "gate", "up", "down" and "gate_up"."""
        ungated = self.projection == "fc1" and self.prefix.endswith(".switch_mlp.")
        return "up" if ungated else _ROLES[self.projection]

    @property
    def container(self) -> str:
        """The module that would hold these experts one by one."""
        return re.sub(r"(?:\.experts|\.switch_mlp|\.switch_glu)*\.$", ".experts", self.prefix)

    def relative(self, expert: int | None, role: str, field: str) -> Name:
        """How the exporter that wrote this name would spell another."""
        projection = self.projection if role == self.role else _usual_projection(role, self.projection)
        joint = self.joint or "_"
        if joint == "_weight." and field in ("weight", "bias"):
            joint = "_"
        elif joint == "_" and field == "weight" and projection.endswith("_proj"):
            joint = ""
        return self._replace(expert=expert, projection=projection, field=field, joint=joint)

    def __str__(self) -> str:
        parts = [self.projection] if self.expert is None else [str(self.expert), self.projection]
        module = self.prefix + ".".join(parts[:: -1 if self.expert_last else 1])
        return f"{module}{self.joint}{self.field}" if self.joint else module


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


def experts_alone(names: Iterable[str]) -> bool:
    """Whether there is nothing but routed experts and their routers."""
    others = (name for name in names if not _EXPERT_TENSOR.match(name))
    return all((match := _LAYER.match(name)) and _ROUTER.match(name, match.end()) for name in others)


def parse_name(name: str) -> Name | None:
    head = _EXPERT_TENSOR.match(name)
    tail = head and _parse_tail(name[head.end() :])
    return Name(head[0], *tail) if head and tail else None


@lru_cache(maxsize=1 << 14)  # every layer has the same ones
def _parse_tail(text: str) -> tuple[int | None, str, str, str, bool] | None:
    if not (tail := _TAIL.fullmatch(text)):
        return None
    number, field, joint = tail["before"] or tail["after"], tail["field"] or "weight", tail["joint"] or ""
    return int(number) if number else None, tail["projection"], field, joint, bool(tail["after"])


def _usual_projection(role: str, like: str) -> str:
    """The spelling of `role` that goes with the projection `like`."""
    spellings = [projection for projection, its_role in _ROLES.items() if its_role == role]
    return max(spellings, key=lambda spelling: (spelling[-4:] == like[-4:], spelling[0] == like[0]))

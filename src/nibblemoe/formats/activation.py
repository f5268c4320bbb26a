"""The description of an expert's activation, with its parameters checked and its defaults filled in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai")
OAI_LIMIT = 7.0
OAI_ALPHA = 1.702


@dataclass(frozen=True)
class Activation:
    """`limit` clamps the gate from above and up on both sides; `alpha` is the slope in swiglu_oai's sigmoid."""

    name: str
    limit: float | None
    alpha: float | None

    @staticmethod
    def checked(name: str, limit: float | None, alpha: float | None, *, gated: bool) -> Activation:
        if name not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {name!r}")
        if name == "swiglu_oai":
            if not gated:
                raise ValueError("activation 'swiglu_oai' needs a gate, and gate is None")
            limit = OAI_LIMIT if limit is None else limit
            alpha = OAI_ALPHA if alpha is None else alpha
            if not _is_positive(alpha) or math.isinf(alpha):
                raise ValueError(f"alpha must be a positive, finite number, got {alpha!r}")
        elif alpha is not None:
            raise ValueError(f"alpha belongs to activation 'swiglu_oai', not to {name!r}")
        if limit is not None:
            if not gated:
                raise ValueError("limit clamps a gate and its up projection, and gate is None")
            if not _is_positive(limit):
                raise ValueError(f"limit must be a positive number or None, got {limit!r}")
        return Activation(name, None if limit is None else float(limit), None if alpha is None else float(alpha))


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0

"""The experts' activations: one record for each, and a layer's choice among them with its parameters checked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import NamedTuple

import torch
from torch.nn import functional

OAI_LIMIT = 7.0
OAI_ALPHA = 1.702


@dataclass(frozen=True)
class Curve:
    """What kernels evaluate: f(gate) * (up + up_offset), or f(up) where there is no gate."""

    kind: str  # f is "sigmoid": x sigmoid(slope (x + cubic x^3)); "erf": exact GELU; or "relu2": max(x, 0)^2
    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float | None = None  # first clamps the gate from above and up on both sides


class Form(NamedTuple):
    formula: Callable[..., torch.Tensor]  # f in plain PyTorch: the definition. It may take an `alpha`, its slope
    curve: Curve  # the same as coefficients, with any default limit
    spellings: str = ""  # in models' configs


ACTIVATIONS = {
    "silu": Form(functional.silu, Curve("sigmoid"), "silu swish"),
    "gelu": Form(functional.gelu, Curve("erf"), "gelu gelu_python"),
    "gelu_tanh": Form(
        partial(functional.gelu, approximate="tanh"),
        Curve("sigmoid", 2 * math.sqrt(2 / math.pi), 0.044715),  # (1 + tanh z) / 2 is sigmoid(2 z)
        "gelu_pytorch_tanh gelu_python_tanh gelu_new gelu_fast gelu_accurate gelu_tanh",
    ),
    "relu2": Form(lambda x: functional.relu(x).square(), Curve("relu2"), "relu2"),
    "swiglu_oai": Form(lambda x, alpha: x * torch.sigmoid(alpha * x), Curve("sigmoid", OAI_ALPHA, 0.0, 1.0, OAI_LIMIT)),
}
SPELLINGS = {word: name for name, form in ACTIVATIONS.items() for word in form.spellings.split()}


@dataclass(frozen=True)
class Activation:
    name: str
    limit: float | None
    alpha: float | None

    @staticmethod
    def checked(name: str, limit: float | None, alpha: float | None, *, gated: bool) -> Activation:
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {name!r}")
        curve = ACTIVATIONS[name].curve
        if curve.up_offset and not gated:
            raise ValueError(f"activation {name!r} needs a gate, and gate is None")
        if name == "swiglu_oai":
            alpha = curve.slope if alpha is None else alpha
            if not _is_positive(alpha) or math.isinf(alpha):
                raise ValueError(f"alpha must be a positive, finite number, got {alpha!r}")
        elif alpha is not None:
            raise ValueError(f"alpha belongs to activation 'swiglu_oai', not to {name!r}")
        if (limit := curve.limit if limit is None else limit) is not None:
            if not gated:
                raise ValueError("limit clamps a gate and its up projection, and gate is None")
            if not _is_positive(limit):
                raise ValueError(f"limit must be a positive number or None, got {limit!r}")
        return Activation(name, None if limit is None else float(limit), None if alpha is None else float(alpha))

    @property
    def curve(self) -> Curve:
        curve = ACTIVATIONS[self.name].curve
        return replace(curve, slope=self.alpha or curve.slope, limit=self.limit)

    def apply(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        """By its definition."""
        formula, curve, _ = ACTIVATIONS[self.name]
        formula = formula if self.alpha is None else partial(formula, alpha=self.alpha)
        if gate is None:
            return formula(up)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return formula(gate) * (up + curve.up_offset if curve.up_offset else up)


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0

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
_CAPS = 2.0**-64, 2.0**64  # float32 must hold a soft cap and its inverse


@dataclass(frozen=True)
class Curve:
    """What kernels evaluate: f(gate) * (up + up_offset), or f(up) where there is no gate.

    sigmoid  x sigmoid(slope (x + cubic x^3))
    erf      exact GELU
    relu2    max(x, 0)^2
    capped   relu2 of slope tanh(x / slope)
    situ     slope tanh(x / slope) sigmoid(x). Its limit leaves the gate alone, and bounds up by the same soft cap
    """

    kind: str
    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float | None = None  # clamps the gate from above and up on both sides
    clamps_after: bool = False  # it clamps f(gate), and not the gate


class Form(NamedTuple):
    formula: Callable[..., torch.Tensor]  # f in plain PyTorch: the definition
    curve: Curve  # the same as coefficients, with any default limit
    spellings: str = ""  # in models' configs
    takes_alpha: bool = False  # as its curve's slope, which is also the default
    needs_gate: bool = False


def _soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


ACTIVATIONS = {
    "silu": Form(functional.silu, Curve("sigmoid"), "silu swish"),
    "gelu": Form(functional.gelu, Curve("erf"), "gelu gelu_python"),
    "gelu_tanh": Form(
        partial(functional.gelu, approximate="tanh"),
        Curve("sigmoid", 2 * math.sqrt(2 / math.pi), 0.044715),  # (1 + tanh z) / 2 is sigmoid(2 z)
        "gelu_pytorch_tanh gelu_python_tanh gelu_new gelu_fast gelu_accurate gelu_tanh",
    ),
    "relu2": Form(lambda x: functional.relu(x).square(), Curve("relu2"), "relu2"),
    "relu2_capped": Form(lambda x, alpha: _soft_cap(x, alpha).relu().square(), Curve("capped"), takes_alpha=True),
    "geglu_plus_one": Form(functional.gelu, Curve("erf", up_offset=1.0), needs_gate=True),
    "swiglu_oai": Form(
        lambda x, alpha: x * torch.sigmoid(alpha * x),
        Curve("sigmoid", OAI_ALPHA, up_offset=1.0, limit=OAI_LIMIT),
        takes_alpha=True,
        needs_gate=True,
    ),
    "swiglu_step": Form(functional.silu, Curve("sigmoid", limit=7.0, clamps_after=True), needs_gate=True),
    "situ": Form(
        lambda x, alpha: _soft_cap(x, alpha) * torch.sigmoid(x),
        Curve("situ"),
        "situ",
        takes_alpha=True,
        needs_gate=True,
    ),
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
        form = ACTIVATIONS[name]
        curve = form.curve
        if form.needs_gate and not gated:
            raise ValueError(f"activation {name!r} needs a gate, and gate is None")
        if form.takes_alpha:
            alpha = curve.slope if alpha is None else alpha
            if not _is_positive(alpha) or math.isinf(alpha):
                raise ValueError(f"alpha must be a positive, finite number, got {alpha!r}")
        elif alpha is not None:
            owners = " or ".join(repr(other) for other, each in ACTIVATIONS.items() if each.takes_alpha)
            raise ValueError(f"alpha belongs to activation {owners}, not to {name!r}")
        if (limit := curve.limit if limit is None else limit) is not None:
            if not gated:
                raise ValueError("limit clamps a gate and its up projection, and gate is None")
            if not _is_positive(limit):
                raise ValueError(f"limit must be a positive number or None, got {limit!r}")
        caps = {"situ": (alpha, limit), "capped": (alpha,)}.get(curve.kind, ())
        if not all(_CAPS[0] <= cap <= _CAPS[1] for cap in caps if cap is not None):
            raise ValueError(f"the alpha and limit of {name!r} must be from 2^-64 to 2^64, got {alpha!r} and {limit!r}")
        return Activation(name, None if limit is None else float(limit), None if alpha is None else float(alpha))

    @property
    def curve(self) -> Curve:
        curve = ACTIVATIONS[self.name].curve
        return replace(curve, slope=self.alpha or curve.slope, limit=self.limit)

    def apply(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        """By its definition."""
        form, limit = ACTIVATIONS[self.name], self.limit
        curve = form.curve
        formula = partial(form.formula, alpha=self.alpha or curve.slope) if form.takes_alpha else form.formula
        if gate is None:
            return formula(up)
        if limit is None:
            first = formula(gate)
        elif curve.kind == "situ":
            first, up = formula(gate), _soft_cap(up, limit)
        else:
            first = formula(gate).clamp(max=limit) if curve.clamps_after else formula(gate.clamp(max=limit))
            up = up.clamp(-limit, limit)
        return first * (up + curve.up_offset if curve.up_offset else up)


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0

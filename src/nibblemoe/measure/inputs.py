"""Seeded random weights and routings. One seed gives the same tensors on one kind of device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.formats.spec import MAGNITUDES, format_named
from nibblemoe.measure.shapes import Shape

ROUTINGS = ("uniform", "skewed", "remote")
RANKS = 8  # under the remote routing, the layer is the first of this many equal shares of a model's experts

_CODE_RMS = math.sqrt(sum(magnitude**2 for magnitude in MAGNITUDES) / len(MAGNITUDES))
_E4M3_BYTES = (0x60, 0x7F)  # 32 to 448: the top four binades, where a quantiser puts most scales
_E8M0_BIAS = 127
_DOWN_GAIN = 3.0  # makes up for the activation and for averaging over top-k experts


@dataclass(frozen=True)
class Weights:
    """Gate and up share a global scale, and MXFP4's is 1, so that other libraries can hold the same weights."""

    gate: Fp4Tensor | None
    up: Fp4Tensor
    down: Fp4Tensor
    activation: str
    gate_bias: torch.Tensor | None
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `Fp4Experts` and for `reference.fp4_experts`."""
        return dict(vars(self))


class Call(NamedTuple):
    x: torch.Tensor  # [T, H]
    ids: torch.Tensor  # int32 [T, k]; -1 is an expert of another rank
    weights: torch.Tensor  # float32 [T, k]


def random_weights(shape: Shape, device: torch.device | str = "cpu", seed: int = 0) -> Weights:
    """Weights that turn inputs of order 1 into outputs of order 1."""
    generator = torch.Generator(device).manual_seed(seed)
    first, second = 0.5 + torch.rand(2, shape.experts, generator=generator, device=device)

    def bias(size: int, wanted: bool = True) -> torch.Tensor | None:
        if not (shape.biases and wanted):
            return None
        return (0.5 * torch.randn(shape.experts, size, generator=generator, device=device)).bfloat16()

    return Weights(
        gate=_random_stack(shape, shape.inner, shape.hidden, first, 1.0, generator) if shape.gated else None,
        up=_random_stack(shape, shape.inner, shape.hidden, first, 1.0, generator),
        down=_random_stack(shape, shape.hidden, shape.inner, second, _DOWN_GAIN, generator),
        activation=shape.activation,
        gate_bias=bias(shape.inner, shape.gated),
        up_bias=bias(shape.inner),
        down_bias=bias(shape.hidden),
    )


def _random_stack(
    shape: Shape, n: int, k: int, spread: torch.Tensor, gain: float, generator: torch.Generator
) -> Fp4Tensor:
    """[E, n, k], whose rows have a norm near `gain`; in NVFP4 it is also multiplied by each expert's `spread`."""
    spec, device = format_named(shape.format), spread.device
    words = torch.empty(shape.experts, n, k // 16, dtype=torch.int64, device=device)
    codes = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    scale_rms = gain / (_CODE_RMS * math.sqrt(k))

    def scales(low: int, high: int) -> torch.Tensor:
        size = (shape.experts, n, k // spec.block)
        values = torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device=device)
        return values.view(spec.scale_dtype)

    if spec is NVFP4:
        values = torch.arange(*_E4M3_BYTES, dtype=torch.uint8).view(spec.scale_dtype).float()
        return Fp4Tensor(codes, scales(*_E4M3_BYTES), spread * scale_rms / values.square().mean().sqrt().item())
    top = _E8M0_BIAS + round(math.log2(scale_rms * 1.5))  # three binades have an RMS of two thirds of the top one
    return Fp4Tensor(codes, scales(top - 2, top + 1))


def random_calls(
    shape: Shape,
    tokens: int,
    count: int = 1,
    routing: str = "uniform",
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> list[Call]:
    """`count` calls with the same tokens and different routings. No token names an expert twice.

    uniform: every expert is equally likely.
    skewed:  `top_k` of the experts take half of all ids.
    remote:  7 of 8 ids belong to other ranks, and are -1.
    """
    check_routing(shape, routing)
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, shape.hidden, generator=generator, device=device).to(dtype)
    return [Call(x, *_route(shape, tokens, routing, generator)) for _ in range(count)]


def check_routing(shape: Shape, routing: str) -> None:
    if routing not in ROUTINGS:
        raise ValueError(f"routing must be one of {', '.join(ROUTINGS)}, got {routing!r}")
    if routing == "skewed" and shape.experts <= 2 * shape.top_k:
        raise ValueError(f"skewed routing needs more than 2 * top_k = {2 * shape.top_k} experts, got {shape.experts}")


def _route(shape: Shape, tokens: int, routing: str, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    def uniform(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=generator, device=generator.device)

    def draw(experts: int) -> torch.Tensor:
        return uniform(tokens, experts).topk(shape.top_k).indices

    if routing == "uniform":
        ids = draw(shape.experts)
    elif routing == "remote":
        ids = draw(RANKS * shape.experts)
        ids = ids.where(ids < shape.experts, -1)
    else:
        hot, cold = draw(shape.top_k), shape.top_k + draw(shape.experts - shape.top_k)
        ids = uniform(shape.experts).argsort()[hot.where(uniform(tokens, shape.top_k) < 0.5, cold)]
    return ids.int(), uniform(tokens, shape.top_k).softmax(-1)

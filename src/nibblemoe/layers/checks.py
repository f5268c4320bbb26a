"""What a layer's constructor refuses, and the words that it refuses in."""

from collections.abc import Mapping

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.tensor import scale_fault
from nibblemoe.kernels.records import MAX_NVFP4_GLOBAL_SCALE
from nibblemoe.layers.store import Projection, expert_groups

MAX_EXPERTS = 1024
PRECISIONS = ("w4a16", "w4a8")


def check_projections(projections: Mapping[str, Projection]) -> None:
    """Types, shapes, formats and devices; no values are read."""
    for name, projection in projections.items():
        if not isinstance(projection.weight, Fp4Tensor):
            kind = type(projection.weight).__name__
            raise TypeError(f"{name} must be an Fp4Tensor, got {kind}; nibblemoe.quantize makes one")
    up = projections["up"].weight
    if len(up.shape) != 3 or 0 in up.shape:
        raise ValueError(f"up must be [E, I, H] with no size 0, got {tuple(up.shape)}")
    experts, inner, hidden = up.shape
    if experts > MAX_EXPERTS:
        raise ValueError(f"a layer has at most {MAX_EXPERTS} experts, got {experts}")
    for name, projection in projections.items():
        weight, bias = projection.weight, projection.bias
        shape = (experts, hidden, inner) if name == "down" else (experts, inner, hidden)
        if weight.shape != shape:
            raise ValueError(f"{name} must be {shape} to go with up {tuple(up.shape)}, got {tuple(weight.shape)}")
        if weight.format != up.format:
            raise ValueError(f"{name} is {weight.format} and up is {up.format}; a layer has one format")
        if weight.device != up.device:
            raise ValueError(f"{name} is on {weight.device} and up on {up.device}; they must share a device")
        if bias is None:
            continue
        if not isinstance(bias, torch.Tensor) or not bias.is_floating_point():
            raise TypeError(f"{name}_bias must be a floating-point tensor, got {getattr(bias, 'dtype', type(bias))}")
        if bias.shape != shape[:2]:
            raise ValueError(f"{name}_bias must be {shape[:2]}, got {tuple(bias.shape)}")
        if bias.is_meta and up.device.type != "meta":
            raise ValueError(f"{name}_bias is a meta tensor and up is on {up.device}")


def check_values(projections: Mapping[str, Projection], first_expert: int = 0) -> None:
    """Scales and biases must be finite."""
    for name, projection in projections.items():
        for group in expert_groups(projection.weight.shape[0]):
            if _fault(projection[group]):
                for expert in range(group.start, group.stop):
                    if fault := _fault(projection[expert]):
                        raise ValueError(f"{name}.{fault[0]} of expert {first_expert + expert}: {fault[1]}")


def _fault(projection: Projection) -> tuple[str, str] | None:
    weight = projection.weight
    if fault := scale_fault(weight):
        return fault
    if weight.format == "nvfp4" and (largest := weight.global_scale.abs().max().item()) > MAX_NVFP4_GLOBAL_SCALE:
        return "global_scale", f"{largest:g} is over the limit of {MAX_NVFP4_GLOBAL_SCALE:g}"
    if projection.bias is not None and not projection.bias.isfinite().all():
        return "bias", "it holds NaN or inf"
    return None


def check_options(precision: str, flags: Mapping[str, bool]) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")

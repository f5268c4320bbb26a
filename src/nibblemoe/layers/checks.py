"""What a layer's constructor refuses, and the words that it refuses in."""

from collections.abc import Mapping

import torch

from nibblemoe.formats import Fp4Tensor
from nibblemoe.formats.tensor import scale_fault
from nibblemoe.kernels.layouts.records import MAX_NVFP4_GLOBAL_SCALE
from nibblemoe.layers.store import Projection, expert_groups

MAX_EXPERTS = 4096
PRECISIONS = ("w4a16", "w4a8", "w4a4", "w4i8")
LINEAR_PRECISIONS = ("w4a16", "w4a4", "w4i8")


def check_projections(projections: Mapping[str, Projection]) -> None:
    """Types, shapes, formats and devices; no values are read."""
    for name, projection in projections.items():
        check_weight(name, projection.weight)
    up = projections["up"].weight
    if len(up.shape) != 3 or 0 in up.shape:
        raise ValueError(f"up must be [E, I, H] with no size 0, got {tuple(up.shape)}")
    experts, inner, hidden = up.shape
    if experts > MAX_EXPERTS:
        raise ValueError(f"a layer has at most {MAX_EXPERTS} experts, got {experts}")
    for name, projection in projections.items():
        weight = projection.weight
        shape = (experts, hidden, inner) if name == "down" else (experts, inner, hidden)
        if weight.shape != shape:
            raise ValueError(f"{name} must be {shape} to go with up {tuple(up.shape)}, got {tuple(weight.shape)}")
        if weight.format != up.format:
            raise ValueError(f"{name} is {weight.format} and up is {up.format}; a layer has one format")
        if weight.device != up.device:
            raise ValueError(f"{name} is on {weight.device} and up on {up.device}; they must share a device")
        check_extras(f"{name}_", projection)


def check_weight(name: str, weight: object) -> None:
    if not isinstance(weight, Fp4Tensor):
        raise TypeError(f"{name} must be an Fp4Tensor, got {type(weight).__name__}; nibblemoe.quantize makes one")


def check_extras(prefix: str, projection: Projection) -> None:
    """The bias and the input scale, whose arguments' names start with `prefix`."""
    weight = projection.weight
    for name, extra, shape in (
        (f"{prefix}bias", projection.bias, tuple(weight.shape[:-1])),
        (f"{prefix}input_scale", projection.input_scale, tuple(weight.shape[:-2])),
    ):
        if extra is None:
            continue
        if not isinstance(extra, torch.Tensor) or not extra.is_floating_point():
            raise TypeError(f"{name} must be a floating-point tensor, got {getattr(extra, 'dtype', type(extra))}")
        if extra.shape != shape:
            raise ValueError(f"{name} must be {shape}, got {tuple(extra.shape)}")
        if extra.is_meta and weight.device.type != "meta":
            raise ValueError(f"{name} is a meta tensor and the weights are on {weight.device}")


def input_scales(name: str, given: torch.Tensor | float | None, weight: Fp4Tensor) -> torch.Tensor | None:
    """One number given for a stack serves every matrix."""
    if given is None or not isinstance(weight, Fp4Tensor):
        return None
    if weight.format != "nvfp4":
        raise ValueError(f"{name} is a global scale, which {weight.format} does not have")
    if isinstance(given, int | float):
        given = torch.tensor(given, dtype=torch.float64, device="cpu")
    if isinstance(given, torch.Tensor) and given.numel() == 1:
        return given.reshape(()).expand(weight.shape[:-2])
    return given


def check_values(projections: Mapping[str, Projection], first_expert: int = 0) -> None:
    """Scales and biases must be finite."""
    for name, projection in projections.items():
        for group in expert_groups(projection.weight.shape[0]):
            if _fault(projection[group]):
                for expert in range(group.start, group.stop):
                    if fault := _fault(projection[expert]):
                        where = f"{name}.{fault[0]} of expert" if name else f"{fault[0]} of matrix"
                        raise ValueError(f"{where} {first_expert + expert}: {fault[1]}")


def _fault(projection: Projection) -> tuple[str, str] | None:
    weight = projection.weight
    if fault := scale_fault(weight):
        return fault
    if weight.format == "nvfp4" and (largest := weight.global_scale.abs().max().item()) > MAX_NVFP4_GLOBAL_SCALE:
        return "global_scale", f"{largest:g} is over the limit of {MAX_NVFP4_GLOBAL_SCALE:g}"
    if projection.bias is not None and not projection.bias.isfinite().all():
        return "bias", "it holds NaN or inf"
    return None


def check_options(precision: str, flags: Mapping[str, bool], precisions: tuple[str, ...] = PRECISIONS) -> None:
    if precision not in precisions:
        raise ValueError(f"precision must be one of {', '.join(precisions)}, got {precision!r}")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")

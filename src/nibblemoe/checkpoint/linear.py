"""The quantised linear layers outside the routed experts: attention, dense MLPs, shared experts and the head."""

from __future__ import annotations

from collections.abc import Iterable

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import TensorTable
from nibblemoe.checkpoint.layout import check_fields, check_shapes, matrix_shape
from nibblemoe.checkpoint.read import StoredMatrix
from nibblemoe.checkpoint.schemes import FLOATS, SCHEMES, UNQUANTIZED, Fields, Quantization, identify


def find_linears(files: TensorTable, names: Iterable[str], settings: Quantization) -> dict[str, StoredMatrix]:
    """The quantised matrices among `names`, each under the name that its unquantised weight would have."""
    schemes = [scheme for scheme in SCHEMES if scheme is not UNQUANTIZED and not scheme.blocked]
    known = {field for scheme in schemes for field in (*scheme.dtypes, scheme.input_scale)}
    modules: dict[str, Fields] = {}
    for name in names:
        module, _, field = name.rpartition(".")
        if field in known:
            modules.setdefault(module, {})[field] = files.entry(name)

    def is_quantized(fields: Fields) -> bool:
        """By the name of its weights, or under the usual name, by their dtype."""
        weights = ((scheme, fields[scheme.weight]) for scheme in schemes if scheme.weight in fields)
        return any(scheme.weight != "weight" or scheme.matches({"weight": entry.dtype}) for scheme, entry in weights)

    return {
        f"{module}.weight": _checked(module, fields, settings)
        for module, fields in modules.items()
        if is_quantized(fields)
    }


def _checked(module: str, fields: Fields, settings: Quantization) -> StoredMatrix:
    scheme = identify([fields], settings)
    weight = fields.get(scheme.weight) or next(iter(fields.values()))
    if settings.refusal:
        raise weight.error(settings.refusal)
    if missing := [field for field in scheme.dtypes if field not in fields]:
        raise CheckpointError(f"{weight.file}: {module}.{missing[0]}: is missing from this {scheme} layer")
    check_fields(scheme, [fields], str(scheme), "tensor")
    if (scale := fields.get(scheme.input_scale)) and (scale.shape not in ((), (1,)) or scale.dtype not in FLOATS):
        raise scale.error(f"must be one floating-point number, got {scale.dtype} {scale.shape}")
    rows, columns = matrix_shape(scheme, weight)
    check_shapes(scheme, fields, (rows, columns), f"{weight.name} {weight.shape}")
    return StoredMatrix(scheme, fields, range(rows), range(columns))

"""How each exporter encodes one weight matrix: the names and dtypes of its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nibblemoe.formats.spec import MXFP4, NVFP4, Format

FLOATS = ("BF16", "F16", "F32")
BIAS = "bias"
_BYTES = ("U8", "I8")


@dataclass(frozen=True)
class Dialect:
    name: str
    format: Format | None  # None for weights that are not FP4
    weight: str = "weight"
    scales: str | None = None
    global_scale: str | None = None
    input_scale: str | None = None  # optional, and of no use to a weight-only kernel
    divides: bool = False  # the global scale is stored as a divisor
    blocked: bool = False  # codes are [..., N, K/32, 16], and never transposed

    @property
    def dtypes(self) -> dict[str, tuple[str, ...]]:
        """The fields that every projection must have, with the dtypes that each may have."""
        fields: dict[str, tuple[str, ...]] = {self.weight: _BYTES if self.format else FLOATS}
        if self.scales:
            fields[self.scales] = ("F8_E4M3",) if self.format is NVFP4 else ("U8", "F8_E8M0")
        if self.global_scale:
            fields[self.global_scale] = FLOATS
        return fields

    def __str__(self) -> str:
        return f"{self.name} {self.format.name.upper()}" if self.format else self.name


MODELOPT_NVFP4 = Dialect("ModelOpt", NVFP4, "weight", "weight_scale", "weight_scale_2", "input_scale")
MODELOPT_MXFP4 = Dialect("ModelOpt", MXFP4, "weight", "weight_scale", input_scale="input_scale")
CT_NVFP4 = Dialect(
    "compressed-tensors",
    NVFP4,
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "input_global_scale",
    divides=True,
)
CT_MXFP4 = Dialect("compressed-tensors", MXFP4, "weight_packed", "weight_scale")
GPT_OSS = Dialect("gpt-oss", MXFP4, "blocks", "scales", blocked=True)
DEEPSEEK_V4 = Dialect("DeepSeek-V4", MXFP4, "weight", "scale")
UNQUANTIZED = Dialect("unquantised", None)
FP8 = Dialect("FP8", None)  # recognised in order to be named, and not read


def identify(dtypes: Mapping[str, str]) -> Dialect:
    """The dialect that one projection's fields and their dtypes point to, even if some fields are missing."""
    weight, e4m3_scales = dtypes.get("weight", ""), dtypes.get("weight_scale") == "F8_E4M3"
    if "blocks" in dtypes or "scales" in dtypes:
        return GPT_OSS
    if weight.startswith("F8"):
        return FP8
    if weight in FLOATS:
        return UNQUANTIZED
    if "weight_packed" in dtypes or "weight_global_scale" in dtypes:
        return CT_NVFP4 if e4m3_scales or "weight_global_scale" in dtypes else CT_MXFP4
    if e4m3_scales or "weight_scale_2" in dtypes:
        return MODELOPT_NVFP4
    if "scale" in dtypes or (weight == "I8" and "weight_scale" not in dtypes):
        return DEEPSEEK_V4
    return MODELOPT_MXFP4

"""The two block-scaled FP4 formats.

A code is E2M1: bit 3 is the sign, and bits 0 to 2 index `MAGNITUDES`. A weight is code * block scale * global scale.
"""

from dataclasses import dataclass

import torch

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # weights under one scale
    scale_dtype: torch.dtype
    nan_bits: int  # a scale byte with all of these bits set is NaN


NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, 0x7F)
MXFP4 = Format("mxfp4", 32, torch.float8_e8m0fnu, 0xFF)
FORMATS = {spec.name: spec for spec in (NVFP4, MXFP4)}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name.lower()]


def split_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Bytes [..., K/2] to codes [..., K]."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def join_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    """Codes [..., K] to bytes [..., K/2], the even element in the low nibble."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

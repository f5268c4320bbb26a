"""The canonical form of FP4 weights. Every checkpoint dialect and device layout converts to and from it."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from nibblemoe.formats.spec import FORMATS, MAGNITUDES, Format, split_nibbles

_CODE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Fp4Tensor:
    """A matrix [N, K], or a stack of them [..., N, K], whose values are code * scale * global_scale.

    Attributes:
        codes: uint8 [..., N, K/2], the even element in the low nibble.
        scales: float8_e4m3fn [..., N, K/16] for NVFP4, or float8_e8m0fnu [..., N, K/32] for MXFP4.
        global_scale: float32 [...]. One number given for a stack serves every matrix; the default is 1.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | float | None = None):
        for name, value in ("codes", codes), ("scales", scales):
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if codes.dtype not in _CODE_DTYPES:
            raise TypeError(f"codes must be uint8, two codes to a byte, got {codes.dtype}")
        if codes.ndim < 2:
            raise ValueError(f"codes must be [..., N, K/2], got {tuple(codes.shape)}")
        if scales.device != codes.device:
            raise ValueError(f"scales are on {scales.device} and codes on {codes.device}; they must share a device")
        block, columns = _format_of(scales).block, 2 * codes.shape[-1]
        if columns % block:
            raise ValueError(
                f"K must be a multiple of the block size {block}, got K={columns} from codes {tuple(codes.shape)}"
            )
        expected = (*codes.shape[:-1], columns // block)
        if scales.shape != expected:
            raise ValueError(
                f"scales must be {expected} for K={columns} in blocks of {block}, got {tuple(scales.shape)}"
            )
        object.__setattr__(self, "codes", codes.view(torch.uint8))
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "global_scale", _one_per_matrix(global_scale, codes))

    @property
    def format(self) -> str:
        """Either "nvfp4" or "mxfp4"."""
        return _format_of(self.scales).name

    @property
    def shape(self) -> torch.Size:
        """[..., N, K], counted in weights."""
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> Fp4Tensor:
        """The same weights on another device."""
        device = torch.device(device)
        return Fp4Tensor(self.codes.to(device), self.scales.to(device), self.global_scale.to(device))

    def __getitem__(self, index: int | slice | torch.Tensor) -> Fp4Tensor:
        """Select matrices along the first axis of a stack."""
        if self.codes.ndim == 2 or isinstance(index, tuple):
            raise IndexError(f"only the first axis of a stack of matrices can be indexed; this is {self!r}")
        scales = self.scales.view(torch.uint8)[index].view(self.scales.dtype)
        return Fp4Tensor(self.codes[index], scales, self.global_scale[index])

    def dequantize(self) -> torch.Tensor:
        """The weights as float32 [..., N, K]."""
        magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=self.device)
        values = torch.cat([magnitudes, -magnitudes])[split_nibbles(self.codes).int()]
        # The two scales multiply first, as in the exporters, whose float32 results this then equals bit for bit.
        factors = self.scales.float() * self.global_scale[..., None, None]
        blocks = values.unflatten(-1, (self.scales.shape[-1], _format_of(self.scales).block))
        return blocks.mul_(factors[..., None]).flatten(-2)

    def __reduce__(self) -> tuple[object, ...]:
        # Plain pickle cannot restore a float8 tensor, so the scales travel as bytes.
        return _unpickle, (self.codes, self.scales.view(torch.uint8), self.global_scale, self.format)

    def __repr__(self) -> str:
        return f"Fp4Tensor({self.format}, shape={tuple(self.shape)}, device={self.device})"


def _unpickle(codes: torch.Tensor, scale_bytes: torch.Tensor, global_scale: torch.Tensor, format: str) -> Fp4Tensor:
    return Fp4Tensor(codes, scale_bytes.view(FORMATS[format].scale_dtype), global_scale)


def _format_of(scales: torch.Tensor) -> Format:
    for spec in FORMATS.values():
        if scales.dtype == spec.scale_dtype:
            return spec
    raise TypeError(
        f"scales must be float8_e4m3fn (NVFP4) or float8_e8m0fnu (MXFP4), got {scales.dtype}; "
        "view raw scale bytes as one of the two"
    )


def _one_per_matrix(global_scale: torch.Tensor | float | None, codes: torch.Tensor) -> torch.Tensor:
    stack = codes.shape[:-2]
    scale = torch.as_tensor(1.0 if global_scale is None else global_scale, dtype=torch.float32, device=codes.device)
    if scale.shape == stack:
        return scale
    if scale.numel() == 1:
        return scale.reshape(()).expand(stack).clone()
    raise ValueError(f"global_scale must be {tuple(stack)}, one for each matrix, got {tuple(scale.shape)}")


def scale_fault(weight: Fp4Tensor) -> tuple[str, str] | None:
    """The field and the cause if a scale of `weight` is not finite, else None. Waits for the device."""
    nan_bits = _format_of(weight.scales).nan_bits
    nan = (weight.scales.view(torch.uint8) & nan_bits) == nan_bits
    if nan.any():
        return "scales", f"the block scale at {tuple(nan.nonzero()[0].tolist())} is NaN"
    finite = weight.global_scale.isfinite()
    if not finite.all():
        return "global_scale", f"the global scale is {weight.global_scale[~finite][0].item()}"
    return None

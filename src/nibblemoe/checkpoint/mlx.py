"""The tensors outside the routed experts of an MLX checkpoint, as transformers has them.

Beside FP4 experts, mlx-lm leaves routers, and often more, as affine integers. It also puts the channels of a
convolution last, and for some families it adds 1 to the weights of the norms.
"""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.io import CONFIG, Entry
from nibblemoe.checkpoint.models.config import ModelConfig
from nibblemoe.checkpoint.models.quantization import mlx_settings
from nibblemoe.checkpoint.read import header_of
from nibblemoe.checkpoint.schemes import FLOATS

_BITS = (2, 3, 4, 5, 6, 8)
_CONVOLUTION = re.compile(r".*\.conv(?:1d)?\.weight")
# These families' norms multiply by 1 + weight. mlx-lm stores the sum for the first, and may for the second.
_SUM_STORED = ("qwen3_next", "qwen3_5_moe")
_NOT_RESTORED = ("muse_spark", "qwen4", "step3p")
_SUMMED_NORM = re.compile(r".*(?:\.(?:input_layernorm|post_attention_layernorm|[qk]_norm)|model\.norm)\.weight")
_log = logging.getLogger("nibblemoe")


@dataclass(frozen=True)
class _Affine(Entry):
    """integer * scale + bias, with a scale and a bias for each group of columns."""

    parts: tuple[Entry, Entry, Entry]
    bits: int

    def read(self, *index: int | slice) -> torch.Tensor:
        words, scales, biases = (part.read(*index[:1]) for part in self.parts)
        integers = _unpack(words, self.bits).unflatten(-1, (scales.shape[-1], -1))
        values = integers.float().mul_(scales[..., None]).add_(biases[..., None]).flatten(-2)
        return values[(..., *index[1:])]


@dataclass(frozen=True)
class _LessOne(Entry):
    stored: Entry

    def read(self, *index: int | slice) -> torch.Tensor:
        return self.stored.read(*index).float() - 1


def from_mlx(entries: dict[str, Entry], config: ModelConfig) -> dict[str, Entry]:
    if config.model_type.startswith(_NOT_RESTORED):
        raise CheckpointError(
            f"{config.where}: MLX may have added 1 to the norms' weights of model_type "
            f"{config.model_type!r}, so only load_experts reads this checkpoint"
        )
    if split := next((entry for name, entry in entries.items() if ".embed_q." in name), None):
        raise split.error(
            "MLX has split kv_b_proj, and rounded its parts apart, so only load_experts reads this checkpoint"
        )
    entries, settings = dict(entries), mlx_settings(config.top)
    affine = [name.removesuffix(".biases") for name in entries if name.endswith(".biases")]
    for module in affine:
        own = settings.get(module)
        entries[f"{module}.weight"] = _affine(module, entries, own if isinstance(own, dict) else settings)
    if affine:
        _log.warning("%s: MLX's integer weights are dequantised: %d, such as %s", config.where, len(affine), affine[0])

    moved = [entry for name, entry in entries.items() if _CONVOLUTION.fullmatch(name) and entry.shape[2:] == (1,)]
    entries |= {entry.name: replace(entry, shape=(entry.shape[0], 1, entry.shape[1])) for entry in moved}
    if moved and config.model_type.startswith(_SUM_STORED):  # mlx-lm too tells by the convolutions
        norms = [entry for name, entry in entries.items() if _SUMMED_NORM.fullmatch(name)]
        entries |= {entry.name: _LessOne(**header_of(entry), stored=entry) for entry in norms}
    return entries


def _affine(module: str, entries: dict[str, Entry], settings: dict[str, Any]) -> Entry:
    """Takes the module's three tensors out of `entries`."""
    biases = entries.pop(f"{module}.biases")
    if missing := [name for field in ("weight", "scales") if (name := f"{module}.{field}") not in entries]:
        raise CheckpointError(f"{biases.file}: {missing[0]}: is missing from this affine MLX layer")
    weight, scales = entries.pop(f"{module}.weight"), entries.pop(f"{module}.scales")
    bits, group = settings.get("bits"), settings.get("group_size")
    if type(bits) is not int or bits not in _BITS or type(group) is not int or group <= 0 or group % 32:
        raise weight.error(f"{CONFIG} has bits={bits!r} and group_size={group!r}, which MLX does not write")
    if scales.dtype not in FLOATS or len(scales.shape) != 2:
        raise scales.error(f"must be a floating-point matrix, got {scales.dtype} {scales.shape}")
    rows, columns = scales.shape[0], scales.shape[1] * group
    for entry, dtype, shape in (weight, "U32", (rows, columns * bits // 32)), (biases, scales.dtype, scales.shape):
        if (entry.dtype, entry.shape) != (dtype, shape):
            raise entry.error(
                f"must be {dtype} {shape} for bits={bits}, group_size={group} and scales {scales.shape}, "
                f"got {entry.dtype} {entry.shape}"
            )
    described = header_of(replace(weight, dtype="F32", shape=(rows, columns), nbytes=4 * rows * columns))
    return _Affine(**described, parts=(weight, scales, biases), bits=bits)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A row is one stream of bits, lowest first, so every `bits` bytes hold eight integers."""
    runs, integers = words.view(torch.uint8).unflatten(-1, (-1, bits)), []
    for byte, shift in (divmod(bits * number, 8) for number in range(8)):
        low = runs[..., byte] >> shift
        integers.append((low | runs[..., byte + 1] << 8 - shift if shift + bits > 8 else low) & (1 << bits) - 1)
    return torch.stack(integers, -1).flatten(-2)

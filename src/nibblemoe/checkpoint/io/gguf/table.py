"""A GGUF file's tensors under transformers' names: FP4 experts as ModelOpt stores them, and all else dequantised."""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from nibblemoe.checkpoint.errors import listed, ranges
from nibblemoe.checkpoint.io.gguf.blocks import PLAIN, Rows
from nibblemoe.checkpoint.io.gguf.header import GgufTensor
from nibblemoe.checkpoint.io.gguf.source import GgufSource
from nibblemoe.checkpoint.io.tensors import DTYPES, Entry, TensorTable
from nibblemoe.formats.spec import NVFP4

_NAME = re.compile(r"(?:blk\.(?P<layer>0|[1-9]\d{0,8})\.)?(?P<module>[\w.]+)\.(?P<part>\w+)")
_EXPERTS = re.compile(r"ffn_(gate|up|gate_up|down)_exps")
_ROLES = ("gate", "up", "down")
_SCALES = ("scale", "input_scale")
_PARTS = ("weight", "bias", "k_scale", "v_scale")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
_log = logging.getLogger("nibblemoe")


@dataclass(frozen=True)
class _Entry(Entry):
    origin: str  # the file's own name for it
    load: Callable[[], torch.Tensor] = field(compare=False)

    def read(self, *index: int | slice) -> torch.Tensor:
        whole = self.load().reshape(-1).view(DTYPES[self.dtype]).view(self.shape)
        part = whole[index]
        return whole.view(part.shape) if part.numel() == whole.numel() else part.clone().contiguous()

    def __str__(self) -> str:
        return f"{self.file}: {self.origin}"


class GgufTable(TensorTable):
    """The parts of a split file are listed as one."""

    def __init__(self, source: GgufSource, download: bool):
        self.source, self.listing = source, source.parts[0]
        self._architecture, self._config = source.architecture, source.config
        self._count, self._layers = self._config[self._architecture.count_key], self._config["num_hidden_layers"]
        self._tensors, self._entries = source.tensors(download=False), dict[str, Entry]()
        self._packed = self._packed_layers()  # which may refuse a hub's file before it is downloaded
        self._tensors = source.tensors(download)
        dense: dict[str, dict[str, Rows]] = {}
        for tensor in self._tensors.values():
            self._place(tensor, dense)
        for name, pieces in dense.items():
            self._add_dense(name, pieces)
        self.file_of = dict.fromkeys(self._entries, self.listing)

    def header(self, file: str, wanted: str | None = None) -> dict[str, Entry]:
        return self._entries

    def _packed_layers(self) -> set[int]:
        """Those whose experts are all in one FP4 format."""
        layers: dict[int, list[Rows]] = {}
        for tensor in self._tensors.values():
            layer, module, part = _parse(tensor)
            if layer is not None and layer < self._layers and _EXPERTS.fullmatch(module) and part == "weight":
                layers.setdefault(layer, []).append(self._rows(tensor))
        packed = {
            layer
            for layer, (one, *rest) in layers.items()
            if one.format and all(one.format == each.format for each in rest)
        }
        others = [rows.tensor for layer in sorted(layers.keys() - packed) for rows in layers[layer]]
        if any(tensor.type.name not in PLAIN for tensor in others):
            types = listed(sorted({tensor.type.name for tensor in others}))
            if not packed:
                raise self.error(
                    f"no layer has its experts all in MXFP4 or all in NVFP4: they are {types}. llama-quantize's "
                    "MXFP4_MOE makes such a file from the 16-bit one"
                )
            _log.warning(
                "%s: the experts of layer %s are %s, so they are dequantised, and take more memory than in the file",
                *(self.source.name, ranges(sorted(layers.keys() - packed)), types),
            )
        return packed

    def _place(self, tensor: GgufTensor, dense: dict[str, dict[str, Rows]]) -> None:
        layer, module, part = _parse(tensor)
        if layer is not None and layer >= self._layers:
            if layer >= self._layers + self._config.get("num_nextn_predict_layers", 0):
                raise tensor.error(f"is one layer too many for a block_count of {self._layers}")
            self._add(f"mtp.{tensor.name}", rows := Rows.of(tensor), rows.dtype, tensor.shape, rows.values)
        elif part in _SCALES and f"{tensor.name.removesuffix(part)}weight" in self._tensors:
            count = self._count if _EXPERTS.fullmatch(module) else 1
            if tensor.type.name not in PLAIN or math.prod(tensor.shape) not in (1, count):
                raise tensor.error(f"must be {count} floating-point numbers, got {tensor.type.name} {tensor.shape}")
        elif layer is not None and (experts := _EXPERTS.fullmatch(module)) and part in ("weight", "bias"):
            self._add_experts(tensor, layer, experts[1].split("_"))
        else:
            for piece, rows in self._apart(module, self._rows(tensor)).items():
                name = self._architecture.name(layer, piece, part) if part in _PARTS else None
                if name is None or len(tensor.shape) > 2:
                    raise tensor.error(
                        f"unknown tensor: {self._architecture.model_type} has no such part, and leaving it out could "
                        "change the result"
                    )
                pieces = dense.setdefault(name, {})
                if pieces and sorted([*pieces, piece]) != ["ffn_gate_shexp", "ffn_up_shexp"]:
                    raise tensor.error(f"the file holds {name} twice, as {listed([*pieces, piece])}")
                pieces[piece] = rows

    def _rows(self, tensor: GgufTensor) -> Rows:
        """A vector's elements are its rows."""
        if _is_vector(tensor):
            if tensor.type.name not in PLAIN:
                raise tensor.error(f"type must be {' or '.join(PLAIN)}, got {tensor.type.name}")
            tensor = replace(tensor, shape=(*tensor.shape, 1))
        return Rows.of(tensor, self._beside(tensor, "scale"))

    def _beside(self, weight: GgufTensor, part: str) -> GgufTensor | None:
        return self._tensors.get(weight.name.removesuffix("weight") + part) if weight.name.endswith(".weight") else None

    def _apart(self, module: str, rows: Rows) -> dict[str, Rows]:
        if module != "attn_qkv":
            return {module: rows}
        queries, keys = (self._config[heads] * self._config["head_dim"] for heads in _HEADS.values())
        return {"attn_q": rows[:queries], "attn_k": rows[queries : queries + keys], "attn_v": rows[queries + keys :]}

    def _add_dense(self, name: str, pieces: dict[str, Rows]) -> None:
        (module, first), *others = sorted(pieces.items())
        tensor, (height, width), load = first.tensor, first.shape, first.values
        for _, up in others:
            if up.shape != first.shape:
                raise up.tensor.error(f"shape must be that of {tensor.name}, {first.shape}, got {up.shape}")
            height, load = 2 * height, partial(_stacked, first, up)
        if module in _HEADS and self._architecture.paired_rotary and name.endswith(("weight", "bias")):
            heads, head = self._config[_HEADS[module]], self._config["head_dim"]
            if height != heads * head or head % 2:
                raise tensor.error(f"must have {heads} heads of {head} rows, in pairs, got {height} rows")
            load = partial(_unpaired, first, heads)
        shape = (height,) if width == 1 else (height, width)
        self._add(name, first, "F32" if others else first.dtype, shape, load)

    def _add_experts(self, tensor: GgufTensor, layer: int, roles: list[str]) -> None:
        """Each matrix by itself, since the readers would take a stack's orientation and row order from the family."""
        stack, inputs = self._rows(tensor), self._beside(tensor, "input_scale")
        sizes = self._config[self._architecture.inner_key], self._config["hidden_size"]
        height, width = sizes[::-1] if roles == ["down"] else sizes
        is_bias = tensor.name.endswith(".bias")
        if tensor.shape != (wanted := (self._count, len(roles) * height, width)[: 3 - is_bias]):
            raise tensor.error(f"shape must be {wanted} for this file's metadata, got {tensor.shape}")
        for number, (expert, role) in enumerate(itertools.product(range(self._count), roles)):
            rows = replace(stack[number * height : (number + 1) * height], expert=expert)
            projection = self._architecture.projections[_ROLES.index(role)]
            module = f"model.layers.{layer}.{self._architecture.experts}.{expert}.{projection}"
            if is_bias:
                self._add(f"{module}.bias", rows, rows.dtype, (height,), rows.values)
            elif layer in self._packed and (format := rows.format):
                self._add(f"{module}.weight", rows, "U8", (height, width // 2), rows.codes)
                dtype, blocks = "F8_E4M3" if format is NVFP4 else "U8", width // format.block
                self._add(f"{module}.weight_scale", rows, dtype, (height, blocks), rows.scales)
                if format is NVFP4:
                    self._add(f"{module}.weight_scale_2", rows.scale or rows, "F32", (), rows.factor)
                if format is NVFP4 and inputs:
                    scaled = replace(rows, scale=Rows.of(inputs))
                    self._add(f"{module}.input_scale", Rows.of(inputs), "F32", (), scaled.factor)
            else:
                self._add(f"{module}.weight", rows, rows.dtype, (height, width), rows.values)

    def _add(self, name: str, rows: Rows, dtype: str, shape: tuple[int, ...], load: Callable[[], torch.Tensor]) -> None:
        tensor, size = rows.tensor, math.prod(shape) * DTYPES[dtype].itemsize
        if name in self._entries:
            raise tensor.error(f"the file holds {name} twice")
        local = tensor.opened is not None
        self._entries[name] = _Entry(name, tensor.file, dtype, shape, size, rows.position, local, tensor.name, load)


def _parse(tensor: GgufTensor) -> tuple[int | None, str, str]:
    """The layer, module and part, as in blk.3.attn_q.bias."""
    if not (match := _NAME.fullmatch(tensor.name)):
        return None, tensor.name, ""
    return None if match["layer"] is None else int(match["layer"]), match["module"], match["part"]


def _is_vector(tensor: GgufTensor) -> bool:
    """The converter drops an axis of one from the shared expert's gate, which is a matrix all the same."""
    return tensor.name.endswith(".bias") or (len(tensor.shape) == 1 and "ffn_gate_inp_shexp" not in tensor.name)


def _stacked(gate: Rows, up: Rows) -> torch.Tensor:
    return torch.cat([gate.values().float(), up.values().float()])


def _unpaired(rows: Rows, heads: int) -> torch.Tensor:
    """A head's rows 2i and 2i + 1 become its rows i and i + D/2."""
    return rows.values().unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)

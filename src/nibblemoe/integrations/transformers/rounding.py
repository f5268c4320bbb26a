"""`dense=`: attention, dense MLPs, shared experts and the head are rounded to FP8 or NVFP4 as they load."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from nibblemoe.checkpoint.errors import blaming, listed
from nibblemoe.checkpoint.load import LoadOptions
from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.formats.fp8 import Fp8Matrix
from nibblemoe.integrations.transformers.linears import Fp4ModelLinear, Fp8Linear, dense_precision
from nibblemoe.integrations.transformers.placement import Devices, Room
from nibblemoe.quantization import quantize
from nibblemoe.quantization.fp8 import quantize_rows

_ROUNDED = re.compile(r"\.\d+\.(?:\w*(?:attn|attention)|mlps?|shared_mlp|feed_forward|ffn|mixer)\.|(?:^|\.)lm_head$")
# What chooses experts or keys, or sets a state's decay, is small, and a little error in it changes much.
_KEPT = re.compile(
    r"\.(?:gate|router|indexer|forget_gate|in_proj_(?:a|b|ba)|b_proj|sink_proj|mixer\.(?:in|out)_proj)(?:\.|$)"
)
_log = logging.getLogger("nibblemoe")


class Rounding:
    """Takes the weights of the layers that are rounded, which stay in the skeleton until all else is loaded."""

    def __init__(self, model: PreTrainedModel, options: LoadOptions, dtype: torch.dtype):
        """Layers that are stored quantised have been taken out of `model`."""
        self._model, self._format, self._method, self._dtype = model, options.dense, options.method, dtype
        self._precision = "w4i8" if options.precision == "w4i8" else "w4a16"
        self._layers = {
            path: module for path, module in model.named_modules() if options.dense and _wanted(path, module, dtype)
        }
        block = NVFP4.block if self._format == "nvfp4" else 1
        if unsuited := [path for path, module in self._layers.items() if module.weight.shape[1] % block]:
            self._layers = {path: module for path, module in self._layers.items() if path not in unsuited}
            _log.warning(
                "%s: not rounded to %s, since their rows are not whole blocks of %d: %s",
                *(model.name_or_path, self._format, block, listed(unsuited)),
            )
        uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        self._tied = {path for path, module in self._layers.items() if uses[id(module.weight)] > 1}
        self._rounded: dict[str, Fp4Tensor | Fp8Matrix] = {}

    @contextmanager
    def sized(self) -> Iterator[None]:
        """Meanwhile, the skeleton's layers have the sizes that they will have."""
        weights = {path: module.weight for path, module in self._layers.items()}
        for path, module in self._layers.items():
            count = module.weight.numel()
            module.room = Room(count // 2 + count // NVFP4.block if self._format == "nvfp4" else count)
            if path not in self._tied:
                module.register_parameter("weight", None)
        yield
        for path, module in self._layers.items():
            del module.room
            module.weight = weights[path]

    def take(self, name: str, values: torch.Tensor, device: torch.device) -> bool:
        """Whether the tensor is dealt with. A tied one is not, since the other module needs it as it is."""
        path, _, field = name.rpartition(".")
        if taken := field == "weight" and path in self._layers and path not in self._tied:
            self._rounded[path] = self._round(path, values.to(device))
        return taken

    def finish(self, devices: Devices) -> None:
        """Replace the layers, once their biases are loaded and their weights tied."""
        for path, old in self._layers.items():
            weight = self._round(path, old.weight.to(devices[path])) if path in self._tied else self._rounded.pop(path)
            bias = None if old.bias is None else old.bias.detach().to(devices[path])
            if isinstance(weight, Fp8Matrix):
                self._model.set_submodule(path, Fp8Linear(weight, bias, self._dtype, None))
            else:
                precision = dense_precision(self._precision, weight.device)
                with blaming(f"{self._model.name_or_path}: {path}", ValueError):
                    self._model.set_submodule(path, Fp4ModelLinear(weight, bias, self._dtype, precision=precision))
        if self._tied:
            self._untie({f"{path}.weight" for path in self._tied})

    def _round(self, path: str, values: torch.Tensor) -> Fp4Tensor | Fp8Matrix:
        with blaming(f"{self._model.name_or_path}: {path}: cannot be rounded", ValueError):
            return quantize_rows(values) if self._format == "fp8" else quantize(values, "nvfp4", method=self._method)

    def _untie(self, names: set[str]) -> None:
        ties, config = self._model.all_tied_weights_keys, self._model.config
        for name in [name for name, other in ties.items() if name in names or other in names]:
            del ties[name]
        for part in (config, config.get_text_config()) if not ties else ():
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False


def _wanted(path: str, module: nn.Module, dtype: torch.dtype) -> bool:
    """A subclass with a forward of its own is not, nor a gate of one row, nor what the family keeps in float32."""
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        return False
    return (
        module.out_features > 1
        and module.weight.dtype == dtype
        and bool(_ROUNDED.search(path))
        and not _KEPT.search(path)
    )

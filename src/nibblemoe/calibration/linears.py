"""A dense matrix, of attention or of a shared expert, which watches its inputs while its layer runs."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.functional import linear

from nibblemoe.calibration.results import (
    Results,
    Wanted,
    check_inputs,
    is_held_out,
    key_of,
    largest_input,
    relative_error,
)
from nibblemoe.checkpoint.export.calibrator import PartReport
from nibblemoe.quantization.gptq import gptq
from nibblemoe.quantization.hessian import INPUTS, Moments
from nibblemoe.quantization.weights import quantize_under


class WatchedLinear:
    def __init__(self, module: nn.Module, key: str, wanted: Wanted):
        self.key, self._wanted, self._held_out = key, wanted, list[torch.Tensor]()
        self._matrix = next(matrix for matrix in wanted.groups[key] if key_of(matrix) == key)
        self._moments = Moments(1, self._matrix.shape[1], wanted.device)
        self.largest = torch.zeros((), dtype=torch.float32, device=wanted.device)
        self._hook = module.register_forward_pre_hook(self._watch)

    def _watch(self, module: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        rows = arguments[0].reshape(-1, self._matrix.shape[1]).float()
        if len(rows):
            held_out = is_held_out(torch.arange(len(rows), device=rows.device))
            self._moments.add(0, rows, (~held_out[:, None]).float())
            self._held_out.append(rows[held_out])
            self.largest.clamp_(min=largest_input(rows))

    def round(self, results: Results) -> bool:
        """Whether the layer has called it. If not, it has no result."""
        self._hook.remove()
        if not self._held_out:
            return False
        name, format = self._matrix.weight.name.removesuffix(".weight"), self._wanted.format
        check_inputs(name, self.largest.item())
        (w, largest), rows = self._wanted.read([self._matrix]), torch.cat(self._held_out)
        ours = gptq(w[None], self._moments.hessian(INPUTS), largest[None], format)[0]
        results.weights[self.key], exact = ours.to("cpu"), linear(rows, w)
        error, plain = (
            relative_error(linear(rows, each.dequantize()), exact)
            for each in (ours, quantize_under(w, largest, format, "nearest"))
        )
        results.parts.append(PartReport(name, error, plain))
        return True

"""One layer's routed experts on all of the text at once. Only a few experts are in memory at a time.

An expert's Hessians come from the tokens that are routed to it, each weighted as the router weights its output. The
layer's output, and so every later layer's input, is that of the unrounded weights.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import linear

from nibblemoe.calibration.results import (
    HELD_OUT,
    Results,
    Wanted,
    check_inputs,
    is_held_out,
    key_of,
    largest_input,
    relative_error,
)
from nibblemoe.checkpoint.export.calibrator import PartReport
from nibblemoe.checkpoint.layout import Layout, row_slices
from nibblemoe.checkpoint.read import StoredMatrix, expert_matrices
from nibblemoe.checkpoint.schemes import BIAS
from nibblemoe.formats import Fp4Tensor
from nibblemoe.quantization.gptq import gptq
from nibblemoe.quantization.hessian import ACTIVATIONS, INPUTS, PRIOR_TOKENS, Moments
from nibblemoe.quantization.weights import quantize_under

_ROWS = {"cpu": 2048, "cuda": 65536}  # of one expert's tokens at a time
_CPU_BYTES = 1 << 28  # for the experts that are rounded together; a GPU gives a third of its memory
_COPIES = 6  # of its weights and Hessians, that the rounding of an expert holds at most


def stored_matrices(layout: Layout, expert: int) -> tuple[list[StoredMatrix], list[StoredMatrix]]:
    """Those of an expert's first product and of its second, each with all the rows that are stored."""
    *first, down = expert_matrices(layout, expert).values()
    if "gate_up" in layout.roles:
        first = [replace(first[0], rows=range(2 * layout.inner), half=None)]
    return first, [down]


@dataclass(frozen=True)
class _Product:
    """One of the two products of a few experts."""

    matrices: list[list[StoredMatrix]]
    weights: torch.Tensor  # [E, N, K]
    largest: torch.Tensor  # [E]
    biases: list[torch.Tensor | None]

    @staticmethod
    def read(matrices: list[list[StoredMatrix]], wanted: Wanted) -> _Product:
        def bias(parts: list[StoredMatrix]) -> torch.Tensor | None:
            if BIAS not in parts[0].fields:
                return None
            return torch.cat([part.read(without=part.scheme.weight)[BIAS] for part in parts]).to(wanted.device).float()

        weights, largest = map(torch.stack, zip(*map(wanted.read, matrices), strict=True))
        return _Product(matrices, weights, largest, list(map(bias, matrices)))

    def __call__(self, expert: int, rows: torch.Tensor) -> torch.Tensor:
        return linear(rows, self.weights[expert], self.biases[expert])


class RoutedLayer:
    """For `x` [T, H], and the `ids` and `weights` [T, top_k] of its experts."""

    def __init__(self, layout: Layout, wanted: Wanted, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor):
        self._layout, self._wanted, self._x, self._family = layout, wanted, x, layout.config.family
        self._rows = _ROWS.get(x.device.type, _ROWS["cpu"])
        # Each expert's pairs come together, and last among them those that are held out.
        tokens, slots = ((ids >= 0) & (ids < layout.experts) & (weights != 0)).nonzero(as_tuple=True)
        kinds, order = (2 * ids[tokens, slots].long() + is_held_out(tokens)).sort(stable=True)
        self._counts = kinds.bincount(minlength=2 * layout.experts).view(-1, 2).tolist()
        sizes = list(map(sum, self._counts))
        self._tokens, self._weights = (
            tokens[order].split(sizes),
            weights[tokens, slots][order, None].float().split(sizes),
        )
        self._y = torch.zeros_like(x)
        self._largest = x.new_zeros(2)  # of each product's inputs

    def output(self) -> torch.Tensor:
        for experts in self._few_at_a_time():
            self._run(experts, self._read(experts), None)
        return self._y

    def round(self, module: str, results: Results) -> torch.Tensor:
        """Returns the `output` too."""
        layout, x, keys = self._layout, self._x, (list[str](), list[str]())
        check_inputs(module, largest_input(x).item())
        pooled, used = Moments(1, layout.hidden, x.device), ~is_held_out(torch.arange(len(x), device=x.device))
        for rows, weights in zip(x.split(self._rows), used[:, None].split(self._rows), strict=True):
            pooled.add(0, rows, weights.float())
        prior, held_out = pooled.mean(), x.new_zeros(2, len(x) // HELD_OUT, layout.hidden)
        for experts in self._few_at_a_time():
            products = self._read(experts)
            moments = [Moments(len(experts), each.weights.shape[2], x.device) for each in products]
            self._run(experts, products, moments)
            check_inputs(module, self._largest.max().item())
            ours, plain = [], []
            for product, own_keys, settings in zip(products, keys, [(INPUTS, prior), (ACTIVATIONS, None)], strict=True):
                ours.append(self._round(experts, product, moments.pop(0).hessian(*settings), results))
                own_keys += (key_of(matrix) for matrices in product.matrices for matrix in matrices)
                nearest = quantize_under(product.weights, product.largest, self._wanted.format, "nearest")
                plain.append([nearest[at] for at in range(len(experts))])
            for total, variant in zip(held_out, (ours, plain), strict=True):
                self._run_held_out(experts, products, variant, total)
        # One scale for all the experts, so that one which the text seldom reaches does not saturate later.
        for own_keys, largest in zip(keys, self._largest.tolist(), strict=True):
            results.set_input_scale(own_keys, largest)
        errors = (relative_error(each, self._y[HELD_OUT - 1 :: HELD_OUT]) for each in held_out)
        rare = [(expert, seen) for expert, (seen, _) in enumerate(self._counts) if seen < PRIOR_TOKENS]
        results.parts.append(PartReport(module, next(errors), next(errors), rare))
        return self._y

    def _few_at_a_time(self) -> list[range]:
        """It depends on the device's size and not on what is free, since the results may depend on it."""
        layout, device = self._layout, self._x.device
        room = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else _CPU_BYTES
        step = max(1, room // (4 * _COPIES * (layout.hidden + layout.inner) ** 2))
        return [range(layout.experts)[at : at + step] for at in range(0, layout.experts, step)]

    def _read(self, experts: range) -> list[_Product]:
        both = zip(*(stored_matrices(self._layout, expert) for expert in experts), strict=True)
        return [_Product.read(list(matrices), self._wanted) for matrices in both]

    def _run(self, experts: range, products: list[_Product], moments: list[Moments] | None) -> None:
        for at, expert in enumerate(experts):
            for start in range(0, len(self._tokens[expert]), self._rows):
                tokens, weights = (each[expert][start : start + self._rows] for each in (self._tokens, self._weights))
                rows = self._x.index_select(0, tokens)
                inputs, activations, y = self._expert(products, at, rows, weights)
                self._y.index_add_(0, tokens, y)
                if moments:
                    seen = slice(max(0, self._counts[expert][0] - start))
                    after = torch.ones_like(weights) if self._family.weight_on_input else weights
                    moments[0].add(at, rows[seen], weights[seen])
                    moments[1].add(at, activations[seen], after[seen])
                    self._largest.clamp_(min=torch.stack([largest_input(inputs), largest_input(activations)]))

    def _expert(
        self, products: list[_Product], at: int, rows: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The input of each product, and the weighted output."""
        layout, family = self._layout, self._family
        inputs = rows * weights if family.weight_on_input else rows
        gate, up = None, products[0](at, inputs)
        if family.gated:
            halves = row_slices("gate_up", layout.inner, layout.interleaved and "gate_up" in layout.roles)
            gate, up = up[:, halves["gate"]], up[:, halves["up"]]
        y = products[1](at, activations := family.activation.apply(gate, up))
        return inputs, activations, y if family.weight_on_input else y.mul_(weights)

    def _round(self, experts: range, product: _Product, hessian: torch.Tensor, results: Results) -> list[Fp4Tensor]:
        """An expert that saw no token has no result, so the export rounds it as it would without calibration."""
        format, rounded = self._wanted.format, []
        stack = gptq(product.weights, hessian, product.largest, format)
        host = stack.to("cpu")
        for at, (expert, matrices) in enumerate(zip(experts, product.matrices, strict=True)):
            if not self._counts[expert][0]:
                rounded.append(quantize_under(product.weights[at], product.largest[at], format, "search"))
                continue
            rounded.append(stack[at])
            parts = (each[at].chunk(len(matrices)) for each in (host.codes, host.scales))
            for matrix, codes, scales in zip(matrices, *parts, strict=True):
                results.weights[key_of(matrix)] = Fp4Tensor(codes, scales, host.global_scale[at])
        return rounded

    def _run_held_out(
        self, experts: range, products: list[_Product], rounded: list[list[Fp4Tensor]], total: torch.Tensor
    ) -> None:
        for at, expert in enumerate(experts):
            seen, held_out = self._counts[expert]
            if held_out:
                own = [
                    replace(product, weights=each[at].dequantize()[None], biases=[product.biases[at]])
                    for product, each in zip(products, rounded, strict=True)
                ]
                tokens, weights = self._tokens[expert][seen:], self._weights[expert][seen:]
                total.index_add_(0, tokens // HELD_OUT, self._expert(own, 0, self._x[tokens], weights)[2])

"""Dense FP4 layers, on the kernels of the experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from nibblemoe import reference
from nibblemoe.formats import Fp4Tensor
from nibblemoe.kernels.spec import LinearSpec
from nibblemoe.layers import block_scaled_check, stored_form
from nibblemoe.layers.calibration import scale_for
from nibblemoe.layers.checks import LINEAR_PRECISIONS, check_extras, check_options, check_weight, input_scales
from nibblemoe.layers.module import PackedModule
from nibblemoe.layers.store import Projection, WeightStore
from nibblemoe.ops import linear as ops
from nibblemoe.ops.experts import check_device
from nibblemoe.ops.packed import PackedWeight

MAX_GROUPS = 1024


class _Linear(PackedModule):
    _spec: LinearSpec
    _GROUPED: bool

    def __init__(
        self,
        weight: Fp4Tensor,
        bias: torch.Tensor | None = None,
        *,
        precision: str = "w4a16",
        input_scale: torch.Tensor | float | None = None,
        portable: bool = False,
    ):
        super().__init__()
        check_weight("weight", weight)
        if len(weight.shape) != 2 + self._GROUPED or 0 in weight.shape:
            raise ValueError(f"weight must be [{'G, ' * self._GROUPED}N, K] with no size 0, got {tuple(weight.shape)}")
        groups = weight.shape[:-2].numel()
        if groups > MAX_GROUPS:
            raise ValueError(f"weight must have at most {MAX_GROUPS} groups, got {groups}")
        projection = Projection(weight, bias, input_scales("input_scale", input_scale, weight))
        check_extras("", projection)
        check_options(precision, {"portable": portable}, LINEAR_PRECISIONS)
        check_device(precision, weight.device)
        rows, columns = weight.shape[-2:]
        self._spec = LinearSpec(weight.format, groups, rows, columns, self._GROUPED, precision, portable)
        self._store = WeightStore(self._spec.geometry, {"": bias is not None}, weight.device)
        self._describe()
        if weight.device.type != "meta":
            self._fill({"": projection}, weight.device)

    @property
    def in_features(self) -> int:
        return self._spec.columns

    @property
    def out_features(self) -> int:
        return self._spec.rows

    @property
    def input_scale(self) -> torch.Tensor:
        """The scale of w4a4's input, for each group if there are groups. 0 stands for a dynamic one."""
        scales = self._store.input_scales[:, 0].clone()
        return scales if self._GROUPED else scales[0]

    @property
    def packed_weight(self) -> PackedWeight:
        """For `ops.grouped_fp4_matmul` and `ops.dequantize_fp4`: [G, N, K], with G = 1 if there are no groups."""
        return self._packed_weight(self._store)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.fp4_linear(x, self._store.packed, self._filled_spec())

    @torch.no_grad()
    def calibrate(self, x: torch.Tensor) -> None:
        """Set one input scale, for all groups, from the largest value in `x`. MXFP4 needs none."""
        ops.checked(self._filled_spec(), x, self._store.weights)
        self._store.set_input_scale(scale_for("x", [x]))

    def extra_repr(self) -> str:
        groups = f"groups={self._spec.groups}, " * self._GROUPED
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self._store.biased['']}"
        return f"{self.format}, {groups}{sizes}, precision={self.precision!r}"

    def _arguments(self) -> dict[str, Any]:
        projection = stored_form.from_tensors(self._tensors())[""]
        return vars(projection) | {"precision": self.precision, "portable": self._spec.portable}

    def _current_spec(self) -> LinearSpec:
        return replace(self._spec, full_range=self._store.layout.full_range, block_scaled=self._store.block_scaled)

    def _fill(self, projections: Mapping[str, Projection], device: torch.device) -> None:
        super()._fill(projections if self._GROUPED else {"": projections[""].as_stack()}, device)

    def _check_block_scaled(self) -> None:
        def errors(x: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
            last = self._store.read(slice(self._spec.groups - 1, None))[""][0]
            out = self(x[:, None].expand(-1, self._spec.groups, -1))[:, -1] if self._GROUPED else self(x)
            return [(out, reference.fp4_linear(x, **vars(last), precision="w4a4"))]

        block_scaled_check.check_once(self._spec, self.device, self.in_features, errors)


class Fp4Linear(_Linear):
    """y = W x + bias, from [..., K] to [..., N]. It keeps one packed copy of its arguments, which stays frozen.

    Args:
        weight: [N, K].
        bias: [N].
        precision: "w4a16"; "w4a4", which rounds x to the weight's format; or on the CPU "w4i8", to int8.
        input_scale: The global scale of x in NVFP4. Without one, each row of x takes its own.
        portable: Use the kernels that serve any GPU on Hopper and Blackwell too.
    """

    _GROUPED = False


class Fp4GroupedLinear(_Linear):
    """y[..., g, :] = W[g] x[..., g, :] + bias[g], from [..., G, K] to [..., G, N]. Otherwise as `Fp4Linear`.

    Args:
        weight: [G, N, K].
        bias: [G, N].
        input_scale: [G], or one number.
    """

    _GROUPED = True

    @property
    def num_groups(self) -> int:
        return self._spec.groups

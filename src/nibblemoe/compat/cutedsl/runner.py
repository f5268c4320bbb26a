"""`CuTeDSLMoERunner`, as an `Fp4Experts` in w4a4 that is built when it is first needed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from nibblemoe.compat.errors import check_equal, naming
from nibblemoe.compat.weights import UNCALIBRATED, check_stored
from nibblemoe.formats import NVFP4, Fp4Tensor
from nibblemoe.layers.checks import check_values
from nibblemoe.layers.experts import Fp4Experts, stream_experts
from nibblemoe.layers.store import Projection
from nibblemoe.ops.checks import check_tensors
from nibblemoe.ops.scales import assemble_scales

__all__ = ["CuTeDSLMoERunner"]


def _activation_scale(*projections: str) -> property:
    """The input scale that all experts share in one stage. Until it is set or calibrated, each row takes its own."""

    def get(runner: "CuTeDSLMoERunner") -> float:
        return runner._input_scales.get(projections[0], UNCALIBRATED)

    def put(runner: "CuTeDSLMoERunner", scale: torch.Tensor | float) -> None:
        runner._rebuild(**{f"{name}_input_scale": float(scale) for name in projections})
        runner._input_scales |= dict.fromkeys(projections, float(scale))

    return property(get, put)


class CuTeDSLMoERunner:
    """The experts `experts_start_idx` and on of one layer. `max_num_tokens` and `top_k` set no limit here."""

    _l1_activation_global_scale = _activation_scale("gate", "up")
    _l2_activation_global_scale = _activation_scale("down")

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        max_num_tokens: int = 8192,
        top_k: int = 8,
        device: torch.device | str = "cuda",
        experts_start_idx: int = 0,
    ):
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.max_num_tokens, self.top_k = max_num_tokens, top_k
        self.device, self.experts_start_idx = device, experts_start_idx
        self._given: dict[str, list[Any]] = {}
        self._input_scales: dict[str, float] = {}
        self._limit: float | None = None
        self._layer: Fp4Experts | None = None

    def prepare_weights_direct(
        self,
        l1_fp4: Sequence[torch.Tensor],
        l1_sf: Sequence[torch.Tensor],
        l1_gs: Sequence[float],
        l2_fp4: Sequence[torch.Tensor],
        l2_sf: Sequence[torch.Tensor],
        l2_gs: Sequence[float],
    ) -> None:
        """Each expert's codes [K/2, N], plain scales [K/16, N] and global scale; `l1` has gate's columns, then up's."""
        given = {"l1_fp4": l1_fp4, "l1_sf": l1_sf, "l1_gs": l1_gs, "l2_fp4": l2_fp4, "l2_sf": l2_sf, "l2_gs": l2_gs}
        for name, items in given.items():
            check_equal(f"the length of {name}", len(items), self.num_experts, "the number of experts")
        self._given, self._layer = {name: list(items) for name, items in given.items()}, None

    def set_swiglu_limit(self, limit: float | None) -> None:
        """Clamp the gate from above and up on both sides, before the activation."""
        self._rebuild(limit=limit)
        self._limit = limit

    @naming(x="hidden_states")
    def compute_activation_global_scales(
        self, hidden_states: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
    ) -> None:
        layer = self._experts()
        layer.calibrate(hidden_states, self._local(topk_ids), topk_weights)
        self._input_scales = {name: scales[0].item() for name, scales in layer.input_scales.items()}

    @naming(x="hidden_states")
    def run(self, hidden_states: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k] and [T, k] to a new [T, H]. The id of another rank's expert adds nothing."""
        return self._experts()(hidden_states, self._local(topk_ids), topk_weights)

    __call__ = run

    def _ensure_stacked(self) -> None:
        """Pack the weights. Callers that only assemble scales pass dummies, so a misfit is left for `run` to report."""
        with suppress(ValueError):
            self._experts()
        # Callers hand these back to the method below, which needs no buffers.
        self._padded_x_sf_buf_l1 = self._padded_x_sf_buf_l2 = torch.empty(
            0, dtype=NVFP4.scale_dtype, device=self.device
        )
        self._per_expert_scale_bufs_l1 = self._per_expert_scale_bufs_l2 = [self._padded_x_sf_buf_l1] * self.num_experts

    @naming(scales="x_sf", offsets="expert_offsets")
    def _assemble_scales_cudagraph_safe(
        self, x_sf: torch.Tensor, expert_offsets: torch.Tensor, *buffers: object, **named_buffers: object
    ) -> torch.Tensor:
        """`assemble_scales_2d_side` of the rows between the offsets.

        Its height must be read from the device. A graph cannot do that, so there rows of zeros follow, up to the most
        that any offsets need.
        """
        assembled, starts = assemble_scales(x_sf, expert_offsets)
        if torch.compiler.is_compiling() or (x_sf.is_cuda and torch.cuda.is_current_stream_capturing()):
            return assembled
        return assembled[: int(starts[-1])]

    def _local(self, topk_ids: torch.Tensor) -> torch.Tensor:
        check_tensors(topk_ids=topk_ids)
        return topk_ids - self.experts_start_idx if self.experts_start_idx else topk_ids

    def _experts(self) -> Fp4Experts:
        if self._layer is None:
            if not self._given:
                raise RuntimeError("this runner has no weights yet: call prepare_weights_direct")
            stacks = map(self._read, range(self.num_experts))
            self._layer = stream_experts(stacks, self.num_experts, self.device, precision="w4a4", limit=self._limit)
            self._given = {}
        return self._layer

    def _rebuild(self, **changes: Any) -> None:
        if self._layer is not None:
            self._layer = Fp4Experts(**self._layer._arguments() | changes)

    def _read(self, expert: int) -> dict[str, Projection]:
        hidden, inner = self.hidden_size, self.intermediate_size
        first, down = self._matrix("l1", expert, hidden, 2 * inner), self._matrix("l2", expert, inner, hidden)
        halves = zip(first.codes.chunk(2), first.scales.chunk(2), strict=True)
        gate, up = (Fp4Tensor(codes, scales, first.global_scale) for codes, scales in halves)
        input_scales = {name: torch.tensor(scale) for name, scale in self._input_scales.items()}
        weights = {"gate": gate, "up": up, "down": down}
        stacks = {name: Projection(each, None, input_scales.get(name)).as_stack() for name, each in weights.items()}
        check_values(stacks, first_expert=expert)
        return stacks

    def _matrix(self, stage: str, expert: int, columns: int, rows: int) -> Fp4Tensor:
        codes, scales, global_scale = (self._given[f"{stage}_{part}"][expert] for part in ("fp4", "sf", "gs"))
        check_stored(f"{stage}_fp4[{expert}]", codes, (columns // 2, rows), f"{stage}_sf[{expert}]", scales, 0)
        return Fp4Tensor(codes.view(torch.uint8).T.contiguous(), scales.T.contiguous(), float(global_scale))

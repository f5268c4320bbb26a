"""`Nvfp4GroupedLinear`, as an `Fp4GroupedLinear` in w4a4."""

import torch

from nibblemoe.compat.errors import naming
from nibblemoe.compat.weights import UNCALIBRATED, check_stored
from nibblemoe.formats import Fp4Tensor
from nibblemoe.layers.linear import Fp4GroupedLinear
from nibblemoe.ops.checks import check_shape, check_tensors
from nibblemoe.quantization import quantize

__all__ = ["Nvfp4GroupedLinear"]


class Nvfp4GroupedLinear:
    """G groups of heads, each projected from K = `heads_per_group * head_dim` to R = `o_lora_rank`.

    `max_num_tokens` sets no limit here.
    """

    def __init__(
        self,
        n_local_groups: int,
        heads_per_group: int,
        head_dim: int,
        o_lora_rank: int,
        max_num_tokens: int = 8192,
        device: torch.device | str = "cuda",
    ):
        self.n_local_groups, self.heads_per_group, self.head_dim = n_local_groups, heads_per_group, head_dim
        self.o_lora_rank, self.max_num_tokens, self.device = o_lora_rank, max_num_tokens, device
        self._shape = n_local_groups, o_lora_rank, heads_per_group * head_dim
        self._layer: Fp4GroupedLinear | None = None

    @property
    def _activation_global_scale(self) -> float:
        """One for all groups. Until it is set or calibrated, each row takes its own."""
        stored = 0.0 if self._layer is None else self._layer.input_scale[0].item()
        return stored or UNCALIBRATED

    @_activation_global_scale.setter
    def _activation_global_scale(self, scale: torch.Tensor | float) -> None:
        weight = self._linear()._arguments()["weight"]
        self._layer = Fp4GroupedLinear(weight, precision="w4a4", input_scale=float(scale))

    def set_bf16_weight(self, w: torch.Tensor) -> None:
        """Quantise [G, K, R] or [G R, K], with a global scale for each group."""
        check_tensors(w=w)
        groups, rank, columns = self._shape
        if w.shape not in ((groups, columns, rank), (groups * rank, columns)):
            shapes = f"[{groups}, {columns}, {rank}] or [{groups * rank}, {columns}]"
            raise ValueError(f"w must be {shapes}, got {tuple(w.shape)}")
        weight = quantize((w.mT if w.ndim == 3 else w.unflatten(0, (groups, rank))).to(self.device))
        self._layer = Fp4GroupedLinear(weight, precision="w4a4")

    @naming(global_scale="weight_scale_2")
    def load_nvfp4_weight(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        weight_scale_2: torch.Tensor | float | None = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        """A checkpoint's tensors: codes [G R, K/2], plain scales, and two multipliers, each one number or [G]."""
        groups, rank, columns = self._shape
        check_stored("weight", weight, (groups * rank, columns // 2), "weight_scale", weight_scale, 1)
        codes, scales = (part.unflatten(0, (groups, rank)) for part in (weight.view(torch.uint8), weight_scale))
        stack = Fp4Tensor(codes, scales, weight_scale_2)
        self._layer = Fp4GroupedLinear(stack, precision="w4a4", input_scale=input_scale).to(self.device)

    def finalize_weights(self) -> None:
        """The weights are packed as they are given, so this only checks that there are some."""
        self._linear()

    _ensure_initialized = finalize_weights

    @naming(x="o")
    def compute_activation_global_scale(self, o: torch.Tensor) -> None:
        self._linear().calibrate(self._grouped(o))

    @naming(x="o")
    def run(self, o: torch.Tensor) -> torch.Tensor:
        """[T, G * heads_per_group, head_dim] to [T, G, R]."""
        return self._linear()(self._grouped(o))

    __call__ = run

    def _linear(self) -> Fp4GroupedLinear:
        if self._layer is None:
            raise RuntimeError("this layer has no weights yet: call set_bf16_weight or load_nvfp4_weight")
        return self._layer

    def _grouped(self, o: torch.Tensor) -> torch.Tensor:
        check_tensors(o=o)
        check_shape("o", o, "T", self.n_local_groups * self.heads_per_group, self.head_dim)
        return o.unflatten(1, (self.n_local_groups, self.heads_per_group)).flatten(2)

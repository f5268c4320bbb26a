"""The sizes of a layer of experts, and those of some published models."""

from dataclasses import dataclass

from nibblemoe.formats.activation import ACTIVATIONS
from nibblemoe.formats.spec import format_named


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    experts: int
    top_k: int
    format: str = "nvfp4"
    activation: str = "silu"
    biases: bool = False
    gated: bool = True

    def __post_init__(self) -> None:
        block = format_named(self.format).block
        for name, size in ("hidden", self.hidden), ("inner", self.inner):
            if size < block or size % block:
                raise ValueError(f"{name} must be a positive multiple of {block} for {self.format}, got {size}")
        if not 1 <= self.top_k <= self.experts:
            raise ValueError(f"top_k must be from 1 to the number of experts, {self.experts}, got {self.top_k}")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {self.activation!r}")

    @property
    def expert_weights(self) -> int:
        """The number of weights in one expert."""
        return (3 if self.gated else 2) * self.hidden * self.inner

    @property
    def expert_bytes(self) -> int:
        """The codes and block scales of one expert."""
        return self.expert_weights // 2 + self.expert_weights // format_named(self.format).block

    @property
    def layer_bytes(self) -> int:
        return self.experts * self.expert_bytes

    def __str__(self) -> str:
        traits = [self.format, self.activation] + ["no gate"] * (not self.gated) + ["biases"] * self.biases
        sizes = f"hidden {self.hidden}, inner {self.inner}, {self.experts} experts, top-{self.top_k}"
        return ", ".join([sizes, *traits])


SHAPES = {
    "qwen3.5-35b": Shape(2048, 512, 256, 8),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "deepseek-v4-pro": Shape(7168, 3072, 48, 6),  # one rank's share of 384 experts
    "gpt-oss-120b": Shape(2880, 2880, 128, 4, "mxfp4", "swiglu_oai", biases=True),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "glm-4.5-air": Shape(4096, 1408, 128, 8),
    "qwen3-next-80b": Shape(2048, 512, 512, 10),
    "granite-3.1-1b": Shape(1024, 512, 32, 8),
}

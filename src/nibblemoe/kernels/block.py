"""What the kernels of a decoding step must know about a decoder block, and the tensors that they read it from."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from nibblemoe.formats.activation import Curve
from nibblemoe.kernels.spec import LinearSpec, Packed


class Dense(NamedTuple):
    """A linear layer's weights in FP8 or wider, contiguous from a multiple of 16 bytes, with K a multiple of 16."""

    weights: torch.Tensor  # [N, K]; FP8 as its bytes
    scales: torch.Tensor | None = None  # for FP8, float32, one for each block
    bias: torch.Tensor | None = None
    block: tuple[int, int] = (1, 1)  # its columns are a multiple of 32, or all of them


class Fp4Dense(NamedTuple):
    """The same in FP4; on a GPU, for w4a16 only."""

    spec: LinearSpec
    packed: Packed


class Norm(NamedTuple):
    """x * rsqrt(mean(x^2) + eps) * (offset + gain)."""

    gain: torch.Tensor
    eps: float
    offset: float = 0.0


class Input(NamedTuple):
    """Rows [T, K] that the kernel which reads them has yet to finish.

    In the residual stream they are norm(x + multiplier * (delta + sigmoid(shared_gate) * shared)), and inside a gated
    MLP, activation(x) * delta.
    """

    x: torch.Tensor
    delta: torch.Tensor | None = None
    shared: torch.Tensor | None = None
    shared_gate: torch.Tensor | None = None  # [T, 1]
    multiplier: float = 1.0
    norm: Norm | None = None
    activation: Curve | None = None

    @property
    def unfinished(self) -> bool:
        return self.delta is not None or self.norm is not None


@dataclass(frozen=True)
class Heads:
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    size: int
    rotary: int  # the leading columns of a head that RoPE turns, each with the one half as many further on
    scale: float
    window: int = 0  # the keys that a query sees, its own included; 0 for all
    norm: str = ""  # of q and k: over each "head", or over "all" of them
    eps: float = 0.0
    offset: float = 0.0
    gated: bool = False  # each head of q is followed by a gate, whose sigmoid multiplies that head's output

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def q_stride(self) -> int:
        return self.size * (1 + self.gated)

    @property
    def padded(self) -> int:
        return max(16, 1 << (self.size - 1).bit_length())


@dataclass(frozen=True)
class DeltaHeads:
    """A gated DeltaNet. Its channels are q, k and v in turn, and both sizes are powers of two."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the causal convolution
    eps: float

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class Draw:
    """transformers' four usual warpers, in its order. `top_p` and `min_p` need a `top_k`."""

    MOST_TOP_K: ClassVar[int] = 64
    MOST_TOKENS: ClassVar[int] = 1 << 18  # in a vocabulary from which the top k are taken

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


# The columns of a batch's progress, int32 [B, 4]. A slot is a token's place in the cache, padding included.
POSITION, LENGTH, START = range(3)  # of the next token; the slots that are taken; the first that is not padding

# The columns of a layer's row in the table of caches, int64 [layers, 4], through which a graph finds their memory.
ADDRESS, ROOM, BASE = range(3)  # of keys and values [2, B, KV, room, D]; and the slot of their first row
STATE, HISTORY = range(2)  # of a DeltaNet's float32 [B, heads, key size, value size]; its inputs [B, taps, channels]

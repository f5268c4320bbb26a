"""The custom op `nibblemoe::row_linear`: a bfloat16 linear layer on one token, on the CPU.

On a processor with AVX-512, PyTorch sends this to oneDNN's matrix product, which reads the weights at under half of
the memory's speed. Beside FP4 experts that would be the largest part of a decoding step.
"""

import torch

from nibblemoe.kernels import cpu
from nibblemoe.ops.library import define


def fits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (
        x.is_cpu and x.dtype == weight.dtype == torch.bfloat16 and weight.is_cpu
        and weight.ndim == 2 and x.shape[-1:] == (x.numel(),) == weight.shape[1:]
        and (bias is None or (bias.is_cpu and bias.dtype == x.dtype and bias.shape == weight.shape[:1]))
    )  # fmt: skip


def _check(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if not fits(x, weight, bias):
        given = (f"{each.dtype} {tuple(each.shape)} on {each.device}" for each in (x, weight, bias) if each is not None)
        raise ValueError(
            f"x, weight and bias must be bfloat16 [1, K], [N, K] and [N] on the CPU, got {', '.join(given)}"
        )


def _run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    _check(x, weight, bias)
    return cpu.run_row(x, weight, bias)


def _fake(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    _check(x, weight, bias)
    return x.new_empty((*x.shape[:-1], len(weight)))


row_linear = define("row_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _run, _fake)

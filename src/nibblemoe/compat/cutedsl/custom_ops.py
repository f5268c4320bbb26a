"""The op `nvfp4::moe_gemm`, which finds its weights by a runner's number. `Fp4Experts` compiles without one."""

import torch

from nibblemoe.compat.cutedsl.runner import CuTeDSLMoERunner
from nibblemoe.compat.errors import check_equal

__all__ = ["nvfp4_moe_gemm", "register_runner"]

_runners: list[CuTeDSLMoERunner] = []


def register_runner(runner: CuTeDSLMoERunner) -> int:
    """The number by which the op finds `runner`. Callers may keep only that, so a runner is never freed."""
    if not isinstance(runner, CuTeDSLMoERunner):
        raise TypeError(f"runner must be a CuTeDSLMoERunner, got {type(runner).__name__}")
    _runners.append(runner)
    return len(_runners) - 1


@torch.library.custom_op("nvfp4::moe_gemm", mutates_args=())
def nvfp4_moe_gemm(
    hidden_states: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, runner_id: int, hidden_size: int
) -> torch.Tensor:
    """`runner.run(hidden_states, topk_weights, topk_ids)`."""
    if not 0 <= runner_id < len(_runners):
        raise ValueError(f"runner_id must be a number from register_runner, below {len(_runners)}, got {runner_id}")
    check_equal("hidden_size", hidden_size, _runners[runner_id].hidden_size, "that of the runner")
    return _runners[runner_id].run(hidden_states, topk_weights, topk_ids)


@nvfp4_moe_gemm.register_fake
def _fake(
    hidden_states: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, runner_id: int, hidden_size: int
) -> torch.Tensor:
    return hidden_states.new_empty(hidden_states.shape)

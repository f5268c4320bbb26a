"""Bindings to model and serving frameworks. A framework is imported only when its binding is used."""

from typing import Any

from nibblemoe.integrations.transformers import load_model, prepare_lora, register

__all__ = ["decoding_path", "load_model", "prepare_lora", "register"]


def decoding_path(model: Any) -> Any:
    """How a plain `model.generate` runs its steps, as a pair `name`, `reason`.

    The name is "fused" (our kernels), "graph" (the family's own code in a CUDA graph) or "eager" (transformers' loop).
    The reason says why it is no faster one. On a GPU this compiles and checks what the first `generate` would.
    """
    from nibblemoe.integrations.transformers import paths

    return paths.decoding_path(model)

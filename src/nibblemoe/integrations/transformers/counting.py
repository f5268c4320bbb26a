"""`num_parameters` for a model whose packed weights are not parameters to PyTorch."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedModel

from nibblemoe.integrations.transformers.linears import Fp8Embedding, Fp8Layer
from nibblemoe.layers.store import WeightStore
from nibblemoe.layers.unpacked import UnpackedExperts


def num_parameters(model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """As in transformers: the weights and biases, but no scales. Of sharded experts, those that this rank holds."""
    plain = PreTrainedModel.num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return plain
    counted = (module for module in model.modules() if not (exclude_embeddings and isinstance(module, Fp8Embedding)))
    return plain + sum(map(_packed, counted))


def _packed(module: nn.Module) -> int:
    """Those that the module holds itself."""
    if isinstance(module, WeightStore):
        sizes = module.geometry
        return sum(sizes.experts * sizes.rows * (sizes.columns + biased) for biased in module.biased.values())
    if isinstance(module, Fp8Layer):
        return module.out_features * (module.in_features + (module.bias is not None))
    if isinstance(module, UnpackedExperts):
        return sum(each.numel() for name, each in module.named_buffers() if name.endswith(("_weights", "_bias")))
    return 0

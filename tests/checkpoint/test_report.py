import pytest

from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.builders import copy_model, editing_tensors


@pytest.mark.parametrize(
    ("model", "gone", "problem"),
    [
        ("modelopt_nvfp4_mixtral", "layers.1.", "layer 1 has no tensors; config.json has num_hidden_layers=2"),
        ("modelopt_mixed_deepseek_v3", "layers.0.", "layer 0 has no tensors"),
        ("ct_nvfp4_granitemoe", "layers.0.block_sparse_moe.experts", "layer 0 has a router, and all of its experts"),
    ],
)
def test_an_absent_layer_is_a_problem(model, gone, problem, tmp_path):
    folder = copy_model(model, tmp_path)
    assert inspect_checkpoint(folder).problems == []
    with editing_tensors(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if gone in name]:
            del tensors[name]
    (found,) = inspect_checkpoint(folder).problems
    assert problem in found

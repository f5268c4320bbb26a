"""`num_parameters` against that of transformers' own model of the same config."""

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS

pytest.importorskip("transformers")

from transformers import AutoModelForCausalLM

from tests.integrations.transformers.builders import MIXED
from tests.integrations.transformers.test_mixed import with_one_layer_expanded


def unquantized(model):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(model.config)


@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4", "modelopt_nvfp4_nemotron_h", "ct_nvfp4_granitemoe"])
def test_packed_weights_and_their_biases_count(name):
    model = nm.load_model(MODELS / name)
    for bare in False, True:
        wanted = unquantized(model).num_parameters(exclude_embeddings=bare)
        assert model.num_parameters(exclude_embeddings=bare) == wanted
    assert model.num_parameters(only_trainable=True) == 0


@pytest.mark.parametrize("fp8", [False, True])
def test_experts_that_are_not_fp4_count(fp8, tmp_path):
    with_one_layer_expanded("gptoss_mxfp4", tmp_path, fp8)
    model = nm.load_model(tmp_path)
    assert model.num_parameters() == unquantized(model).num_parameters()


@pytest.mark.parametrize("cut", ["expert", "tensor"])
def test_the_ranks_hold_each_expert_weight_once(cut):
    ranks = [nm.load_model(MODELS / "gptoss_mxfp4", shard=(cut, rank, 3)) for rank in range(3)]
    sizes = {name: each.numel() for name, each in unquantized(ranks[0]).named_parameters()}
    wanted = sum(size * (1 if ".experts." in name else 3) for name, size in sizes.items())
    assert sum(model.num_parameters() for model in ranks) == wanted

import json

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import FIXTURES, MIXED, logits, tensors_of


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", FIXTURES)
def test_a_saved_model_gives_the_same_bits(name, tmp_path):
    precision = "w4a4" if name.startswith("ct_nvfp4_") else "w4a16"  # which needs the input scales too
    model = nm.load_model(MODELS / name, precision=precision)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    assert torch.equal(logits(nm.load_model(tmp_path, precision=precision)), logits(model))

    if name.startswith(("modelopt", "gptoss")) and "llama4" not in name:  # whose experts the exporter fuses
        saved, original = tensors_of(tmp_path), tensors_of(MODELS / name)
        assert saved.keys() == original.keys()
        for key, tensor in original.items():
            assert saved[key].shape == tensor.shape
            assert torch.equal(saved[key].float(), tensor.float())
        for key in "quant_method", "quant_algo", "group_size", "quantized_layers":
            assert settings(tmp_path).get(key) == settings(MODELS / name).get(key)


def test_one_file_saved_over_shards_is_what_loads(tmp_path):
    model = nm.load_model(MODELS / MIXED)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    model.lm_head.weight.neg_()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nm.load_model(tmp_path)), logits(model))


def test_a_ranks_share_neither_runs_alone_nor_is_saved(tmp_path):
    model = nm.load_model(MODELS / MIXED, shard=("expert", 0, 2))
    with pytest.raises(RuntimeError, match="expert_parallel"):
        logits(model)
    with pytest.raises(ValueError, match="only a whole model can be saved"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())

import pytest
import torch

import nibblemoe as nm
from nibblemoe.integrations.transformers.decode import stream_tokens
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import MIXED, TOKENS, assert_resembles, expected, logits, tensors_of

QWEN = "modelopt_nvfp4_qwen3_moe"


def homes(model):
    layers = (module for module in model.modules() if isinstance(module, nm.Fp4Experts))
    return ["pinned" if getattr(layer, "cache", None) else layer.device.type for layer in layers]


def assert_works(model, name):
    tokens, recorded = expected(name)
    assert_resembles(logits(model, tokens), recorded)
    assert model.generate(tokens.to(model.device), min_new_tokens=2, max_new_tokens=2).shape == (2, 18)
    assert len(list(stream_tokens(model, TOKENS[0].tolist(), max_new_tokens=3, stop=[]))) == 3


def test_auto_counts_the_packed_sizes():
    size = sum(tensor.nbytes for tensor in tensors_of(MODELS / QWEN).values())
    model = nm.load_model(MODELS / QWEN, device_map="auto", max_memory={"cpu": int(1.6 * size)})
    assert_works(model, QWEN)
    with pytest.raises(ValueError, match="on disk"):
        nm.load_model(MODELS / QWEN, device_map="auto", max_memory={"cpu": int(0.8 * size)})


def test_offloaded_experts_stay_behind_when_the_model_moves():
    model = nm.load_model(MODELS / QWEN, experts_device="cpu")
    assert_works(model, QWEN)
    assert model.to("meta").device.type == "meta"
    assert homes(model) == ["cpu", "cpu"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [MIXED, "modelopt_nvfp4_llama4"])
def test_offload_keeps_only_the_experts_in_host_memory(name):
    model = nm.load_model(MODELS / name, "cuda", experts_device="cpu")
    assert set(homes(model)) == {"pinned"}
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_works(model, name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device_map", "where"),
    [
        ("auto", ["cuda", "cuda"]),
        ({"": 0, "model.layers.1.mlp.experts": "cpu"}, ["cuda", "pinned"]),
        (
            {
                "model.embed_tokens": 0,
                "model.layers.0": 0,
                "model.layers.1": "cpu",
                "model.norm": "cpu",
                "model.rotary_emb": 0,
                "lm_head": "cpu",
            },
            ["cuda", "cpu"],
        ),
    ],
)
def test_a_device_map(device_map, where, tmp_path):
    model = nm.load_model(MODELS / QWEN, device_map=device_map)
    assert homes(model) == where
    assert_works(model, QWEN)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nm.load_model(tmp_path)), logits(nm.load_model(MODELS / QWEN)))


@pytest.mark.gpu
def test_a_model_moves_to_the_gpu_and_back():
    model = nm.load_model(MODELS / MIXED)
    before = logits(model)
    assert torch.equal(logits(model.to("cuda")), logits(nm.load_model(MODELS / MIXED, "cuda")))
    assert torch.equal(logits(model.to("cpu")), before)
    with pytest.raises(TypeError, match="float32 on the CPU"):
        nm.load_model(MODELS / MIXED, "cuda", torch.float32)

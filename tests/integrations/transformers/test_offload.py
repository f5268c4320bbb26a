"""`experts_device="cpu"` beside a GPU, and `expert_cache`."""

import copy
import logging

import pytest
import torch

import nibblemoe as nm
from nibblemoe.integrations.transformers import offload
from nibblemoe.layers.offloaded import caches_in
from nibblemoe.ops import pinned
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import (
    MIXED,
    assert_resembles,
    expected,
    logits,
    small_model,
    tensors_of,
)
from tests.integrations.transformers.lora.builders import ADAPTER, RECORDED, qwen

QWEN = "modelopt_nvfp4_qwen3_moe"
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("8GiB", 8 << 30), (" 1.5 gb", 1_500_000_000), ("500M", 500_000_000), ("2Mi", 2 << 20), (0, 0), ("0", 0),
        (1 << 20, 1 << 20), ("1048576", 1 << 20), ("Auto", "auto"), (None, None),
    ],
)  # fmt: skip
def test_sizes(given, size):
    assert offload.cache_size(given) == size


@pytest.mark.parametrize("given", ["", "big", "-1GiB", -1, 8, "8", 0.5, True, "50%", "1,5GB", "8 gigs", [1]])
def test_a_bad_size_is_refused_before_the_checkpoint_is_opened(given):
    with pytest.raises(ValueError, match='expert_cache must be a size such as "8GiB"'):
        nm.load_model("no/such/folder", expert_cache=given)


def test_a_size_needs_experts_to_hold():
    with pytest.raises(ValueError, match="expert_cache is for FP4 experts that"):
        nm.load_model(MODELS / QWEN, experts_device="cpu", expert_cache="1GiB")
    assert offload.cache_counts(nm.load_model(MODELS / QWEN, experts_device="cpu", expert_cache="auto")) is None


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    small_model("qwen3_moe", num_hidden_layers=6).save_pretrained(folder)
    return lambda **keywords: nm.load_model(folder, "cuda", quantize="nvfp4", **keywords)


def answer(model, batch, length):
    tokens = torch.randint(90, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()
    return torch.stack(model.generate(tokens, attention_mask=torch.ones_like(tokens), **GREEDY).logits)


@pytest.mark.gpu
def test_two_models_with_other_caches_give_the_bits_of_one_on_the_card(deep):
    whole, models = deep(), [deep(experts_device="cpu", expert_cache=size) for size in (None, "auto")]
    assert [nm.decoding_path(model).name for model in models] == ["fused"] * 2
    for batch, length in (1, 5), (4, 64), (1, 5):
        wanted = answer(whole, batch, length)
        assert all(torch.equal(answer(model, batch, length), wanted) for model in models)
    few, every = map(offload.cache_counts, models)
    assert (few.absent > 0, every.pairs > 0, every.absent) == (True, True, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [MIXED, "modelopt_nvfp4_llama4", "gptoss_mxfp4"])
def test_any_family_decodes_as_it_does_on_the_card(name):
    whole, model = (nm.load_model(MODELS / name, "cuda", experts_device=where) for where in (None, "cpu"))
    assert caches_in(model.modules())
    assert nm.decoding_path(model) == nm.decoding_path(whole)
    assert torch.equal(answer(model, 1, 5), answer(whole, 1, 5))


def refuse_after(calls, monkeypatch):
    real, left = pinned._call, iter(range(calls))

    def call(name, address, *rest):
        """The driver itself refuses to pin at address 0."""
        refused = name.startswith("cuMemHostRegister") and next(left, None) is None
        real(name, None if refused else address, *rest)

    monkeypatch.setattr(pinned, "_call", call)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [None, "auto", "1MiB"])
@pytest.mark.parametrize("cause", ["cannot be pinned", "their cache needs"])
def test_without_pinned_memory_or_room(cause, size, monkeypatch, caplog):
    if cause == "cannot be pinned":
        refuse_after(3, monkeypatch)
    else:
        monkeypatch.setattr(offload, "free_bytes", lambda device: 1000)
    if size == "1MiB":
        with pytest.raises(RuntimeError, match=cause):
            nm.load_model(MODELS / QWEN, "cuda", experts_device="cpu", expert_cache=size)
        return
    with caplog.at_level(logging.WARNING, "nibblemoe"):
        model = nm.load_model(MODELS / QWEN, "cuda", experts_device="cpu", expert_cache=size)
    assert [cause in message for message in caplog.messages if "run on the CPU" in message] == [True]
    assert {layer.mlp.experts.packed.device.type for layer in model.model.layers} == {"cpu"}
    tokens, wanted = expected(QWEN)
    assert_resembles(logits(model, tokens), wanted)


@pytest.mark.gpu
def test_what_only_the_cpu_can_run_stays_there():
    tokens, wanted = expected("gptoss_mxfp4")
    for keywords in {"dtype": torch.float32}, {"precision": "w4i8"}:
        model = nm.load_model(MODELS / "gptoss_mxfp4", "cuda", experts_device="cpu", **keywords)
        assert not caches_in(model.modules())
        assert_resembles(logits(model, tokens), wanted)
    for change in copy.deepcopy, torch.nn.Module.float, torch.nn.Module.cpu:
        model = change(nm.load_model(MODELS / "gptoss_mxfp4", "cuda", experts_device="cpu"))
        assert model.model.layers[0].mlp.experts.packed.device.type == "cpu"
        assert_resembles(logits(model, tokens), wanted)


@pytest.mark.gpu
def test_it_saves_the_same_files(tmp_path):
    for name, where in ("whole", None), ("offloaded", "cpu"):
        nm.load_model(MODELS / QWEN, "cuda", experts_device=where).save_pretrained(tmp_path / name)
    whole, offloaded = (tensors_of(tmp_path / name) for name in ("whole", "offloaded"))
    assert whole.keys() == offloaded.keys()
    assert all(torch.equal(*(each[key].flatten().view(torch.uint8) for each in (whole, offloaded))) for key in whole)


@pytest.mark.gpu
def test_with_an_adapter():
    model, whole = (qwen(device="cuda", dtype=torch.bfloat16, adapter=ADAPTER, experts_device=e) for e in ("cpu", None))
    assert_resembles(logits(model, RECORDED["input_ids"]), RECORDED["logits"])
    assert torch.equal(answer(model, 1, 5), answer(whole, 1, 5))

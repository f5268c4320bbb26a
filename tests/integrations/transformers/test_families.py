"""Small models of our own making against transformers' own results. NIBBLEMOE_FAMILIES=all tries every family."""

import os

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.config import read_config
from nibblemoe.checkpoint.source import open_source
from nibblemoe.checkpoint.write import quantize_checkpoint
from nibblemoe.integrations.transformers.decode import stream_tokens
from tests.integrations.transformers.builders import TOKENS, assert_close, families, logits, small_model

# Each is unlike the fixtures in some way: native names, a wrapper with fused experts, converted dense weights.
FEW = ["deepseek_v4", "qwen3_vl_moe", "minimax_m3_vl"]
UNKNOWN_ACTIVATION = {"inkling2", "inkling2_loop"}
CHOSEN = families() if os.environ.get("NIBBLEMOE_FAMILIES") == "all" else FEW


@pytest.fixture(scope="module", params=[family for family in CHOSEN if family not in UNKNOWN_ACTIVATION])
def original(request, tmp_path_factory):
    model, folder = small_model(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return folder, logits(model)


@pytest.fixture(scope="module")
def model(original):
    return nm.load_model(original[0], dtype=torch.float32, quantize="mxfp4")


def test_it_gives_transformers_logits_and_they_depend_on_the_experts(original, model):
    assert_close(logits(model), original[1])
    layers = [module for module in model.modules() if isinstance(module, nm.Fp4Experts)]
    hooks = [layer.register_forward_hook(lambda module, inputs, y: y.roll(1, 1)) for layer in layers]
    spoilt = logits(model)
    for hook in hooks:
        hook.remove()
    assert (spoilt - original[1]).abs().max() > 1e-3 * original[1].abs().max()


def test_it_is_saved_and_loaded_again_in_bfloat16(original, tmp_path):
    model = nm.load_model(original[0], quantize="nvfp4")
    model.save_pretrained(tmp_path)
    again = nm.load_model(tmp_path)
    assert not again.skipped_tensors
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_it_loads_with_quantised_attention_and_shared_experts(original, dialect, tmp_path):
    try:
        read_config(open_source(original[0]))
    except nm.CheckpointError:
        pytest.skip("the writer does not know this family")
    quantize_checkpoint(original[0], tmp_path / "fp4", "mxfp4", dialect=dialect, attention=True, shared_experts=True)
    model = nm.load_model(tmp_path / "fp4", dtype=torch.float32)
    assert_close(logits(model), original[1])
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(model))


def test_its_stream_is_what_generate_gives(model, traced_graphs):
    if not model.can_generate() or model.config.model_type == "diffusion_gemma":
        pytest.skip("does not write token by token")
    expected = model.generate(TOKENS[:1, :5], max_new_tokens=10, do_sample=False, eos_token_id=None)[0, 5:]
    assert list(stream_tokens(model, TOKENS[0, :5].tolist(), max_new_tokens=10, stop=[])) == expected.tolist()


@pytest.mark.parametrize("family", sorted(UNKNOWN_ACTIVATION & set(families()) & set(CHOSEN)))
def test_an_activation_that_we_lack_is_refused(family, tmp_path):
    small_model(family).save_pretrained(tmp_path)
    with pytest.raises(nm.CheckpointError, match=r"config\.json: the activation of \w+ is none of those"):
        nm.load_model(tmp_path, quantize="mxfp4")

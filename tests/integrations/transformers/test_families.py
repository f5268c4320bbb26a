"""Small models of our own making against transformers' own results. NIBBLEMOE_FAMILIES=all tries every family."""

import json
import math
import os
import re

import pytest
import torch
import transformers

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.integrations.transformers.decode import stream_tokens
from nibblemoe.integrations.transformers.linears import Fp8Linear
from tests.checkpoint.builders import ENCODINGS, write
from tests.fixtures.record_families import NORMED, RECORD
from tests.integrations.transformers.builders import TOKENS, assert_close, families, logits, small_model, tensors_of

# Each is unlike the fixtures in some way: native names, a wrapper with fused experts, converted dense weights.
FEW = ["deepseek_v4", "qwen3_vl_moe", "minimax_m3_vl"]
FAULTY = ["hy_v4", "inkling"]
CHOSEN = families() if os.environ.get("NIBBLEMOE_FAMILIES") == "all" else FEW


@pytest.fixture(scope="module", params=CHOSEN)
def original(request, tmp_path_factory):
    model, folder = small_model(request.param), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    if request.param in FAULTY and transformers.__version__.startswith("5.17."):
        pytest.skip("is refused, since this transformers computes it wrongly")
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


def test_it_agrees_with_the_table_and_is_saved_and_loaded_again_in_bfloat16(original, tmp_path, caplog):
    model = nm.load_model(original[0], quantize="nvfp4")
    assert "transformers' " not in caplog.text
    model.save_pretrained(tmp_path)
    again = nm.load_model(tmp_path)
    assert not again.skipped_tensors
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_it_loads_with_quantised_attention_and_shared_experts(original, dialect, tmp_path):
    quantize_checkpoint(original[0], tmp_path / "fp4", "mxfp4", dialect=dialect, attention=True, shared_experts=True)
    model = nm.load_model(tmp_path / "fp4", dtype=torch.float32)
    assert_close(logits(model), original[1])
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(model))


def test_its_stream_is_what_generate_gives(model, traced_graphs):
    if model.config.model_type in ("diffusion_gemma", "openai_privacy_filter"):
        with pytest.raises(ValueError, match="does not write text token by token"):
            stream_tokens(model, [1])
        return
    expected = model.generate(TOKENS[:1, :5], max_new_tokens=10, do_sample=False, eos_token_id=None)[0, 5:]
    assert list(stream_tokens(model, TOKENS[0, :5].tolist(), max_new_tokens=10, stop=[])) == expected.tolist()


def test_the_table_is_checked_against_a_record_of_every_family():
    """A family that this transformers has added needs an entry in the table, and a new record."""
    assert set(families()) <= json.loads(RECORD.read_text()).keys() | NORMED


@pytest.mark.parametrize("family", sorted(NORMED & set(families())))
def test_experts_that_end_in_a_norm_are_not_given_without_it(family, tmp_path):
    small_model(family).save_pretrained(tmp_path)
    with pytest.raises(nm.CheckpointError, match="norm"):
        nm.load_experts(tmp_path, 3, quantize="mxfp4")


@pytest.mark.parametrize("converted", [False, True])
def test_deepseek_v4_in_its_native_form_and_converted_to_nvfp4(converted, tmp_path):
    """No "model." in the names, int8 experts, block FP8 under power-of-two scales, and a draft layer."""
    model = small_model("deepseek_v4")
    model.save_pretrained(tmp_path)
    tensors = {"mtp.0.attn.wq_a.weight": torch.zeros(2, 2, dtype=torch.float8_e4m3fn)}
    for key, tensor in tensors_of(tmp_path).items():
        name = key.removeprefix("model.")
        scale = name.replace(".weight", ".scale")
        if ".experts." in name:
            weight = nm.quantize(tensor, "mxfp4")
            if converted:  # each block becomes two, with the same values
                scales = (weight.scales.float() * 2**8).repeat_interleave(2, 1).to(torch.float8_e4m3fn)
                weight = nm.Fp4Tensor(weight.codes, scales, 2**-8)
            fields = ENCODINGS["modelopt_nvfp4" if converted else "deepseek_mxfp4"](weight)
            tensors |= {name.replace(".weight", f".{field}"): values for field, values in fields.items()}
        elif re.search(r"attn\.w(q_a|q_b|kv|o_a|o_b)\.weight|shared_experts", name):
            grid = [math.ceil(size / 128) for size in tensor.shape]
            tensors[name] = (tensor * 2**7).to(torch.float8_e4m3fn)  # which holds these MXFP4 values exactly
            tensors[scale] = torch.full(grid, 2**-7).to(torch.float8_e8m0fnu)
        else:
            tensors[name] = tensor
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": settings}
    loaded = nm.load_model(write(tmp_path / "native", tensors, config, shards=2), dtype=torch.float32)
    assert sum(isinstance(module, Fp8Linear) for module in loaded.modules()) == 7 * model.config.num_hidden_layers
    assert list(loaded.skipped_tensors) == ["mtp.0.attn.wq_a.weight"]
    assert_close(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nm.load_model(tmp_path / "saved", dtype=torch.float32)), logits(loaded))

"""The exporters' checkpoints, and what a user does with the model."""

import copy
import pickle
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.initialization import no_init_weights

import nibblemoe as nm
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import (
    FIXTURES,
    MIXED,
    TOKENS,
    assert_close,
    assert_reproduces,
    assert_resembles,
    changed,
    expected,
    logits,
    small_model,
    tensors_of,
)
from tests.memory import peak_growth


def load(folder, **keywords):
    return nm.load_model(folder, dtype=torch.float32, **keywords)


def layers(model, kind=nm.Fp4Experts):
    return [module for module in model.modules() if isinstance(module, kind)]


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_reproduces_its_logits(name):
    model = load(MODELS / name)
    assert_reproduces(model, name)
    assert layers(model)
    assert not model.skipped_tensors
    assert not model.training


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_runs_in_bfloat16(name, device):
    tokens, recorded = expected(name)
    model = nm.load_model(MODELS / name, device)
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    assert_resembles(logits(model, tokens), recorded)
    assert model.generate(tokens.to(device), min_new_tokens=2, max_new_tokens=2).shape == (2, 18)


def test_quantised_weights_stay_packed_and_a_routers_bias_stays_in_float32():
    model = nm.load_model(MODELS / MIXED)
    assert len(layers(model, nm.Fp4Linear)) == 6
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert held < 1.05 * sum(tensor.nbytes for tensor in tensors_of(MODELS / MIXED).values())
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32


def test_a_padded_batch_gives_each_prompt_its_own_text():
    model, options = load(MODELS / MIXED), {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    mask = torch.ones_like(TOKENS)
    mask[1, :5] = 0
    together = model.generate(TOKENS * mask, attention_mask=mask, pad_token_id=0, **options)[:, -4:]
    alone = [model.generate(prompt[None], **options)[0, -4:] for prompt in (TOKENS[0], TOKENS[1, 5:])]
    assert torch.equal(together, torch.stack(alone))


def test_a_pipeline_writes_what_generate_does():
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model, options = load(MODELS / MIXED), {"max_new_tokens": 3, "do_sample": False}
    (result,) = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")(
        "w5 w6", return_full_text=False, **options
    )
    tokens = model.generate(torch.tensor([[5, 6]]), **options)[0, 2:]
    assert result["generated_text"].split() == [f"w{token}" for token in tokens]


def test_casts_copies_and_state_dicts_keep_every_quantised_weight():
    model = load(MODELS / MIXED)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_reproduces(other, MIXED)
    cast = copy.deepcopy(model).to(torch.bfloat16)
    assert cast.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert_resembles(logits(cast), logits(model))
    cast.float().load_state_dict(model.state_dict())
    cast.model.rotary_emb = model.model.rotary_emb  # which transformers rounded with the rest
    assert_reproduces(cast, MIXED)


@pytest.mark.parametrize(("precision", "dense"), [("w4a4", "w4a4"), ("w4a8", "w4a16")])
def test_precision_reaches_the_layers_with_the_files_input_scales(precision, dense):
    model, stored = nm.load_model(MODELS / MIXED, precision=precision), tensors_of(MODELS / MIXED)
    assert {layer.precision for layer in layers(model)} == {precision}
    assert {layer.precision for layer in layers(model, nm.Fp4Linear)} == {dense}
    assert model.model.layers[0].mlp.up_proj.input_scale == stored["model.layers.0.mlp.up_proj.input_scale"]
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("method", ["nearest", "search"])
def test_quantize_rounds_each_expert_as_asked_and_embeddings_stay_tied(method, tmp_path):
    original = small_model("granitemoe", tie_word_embeddings=True, num_hidden_layers=1)
    original.save_pretrained(tmp_path)
    experts = original.model.layers[0].block_sparse_moe.experts
    for stack in *experts.gate_up_proj.chunk(2, 1), experts.down_proj:
        stack.copy_(nm.quantize(stack, method=method).dequantize())
    model = load(tmp_path, quantize="nvfp4", method=method)
    assert_close(logits(model), logits(original))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(nm.CheckpointError, match=r'no layer has FP4 experts.*pass quantize="nvfp4"'):
        load(tmp_path)


def test_parts_that_do_not_run_are_listed(tmp_path, caplog):
    extra = {
        "model.layers.2.eh_proj.weight": "draft layer",
        "model.layers.2.mlp.experts.0.up_proj.weight_scale": "draft layer",
        "mtp.layers.0.mlp.experts.0.up_proj.weight": "draft layer",
        "model.visual.blocks.0.attn.qkv.weight": "not for text",
        "model.layers.0.self_attn.k_proj.k_scale": "KV-cache scale",
        "model.layers.1.self_attn.v_scale": "KV-cache scale",
    }
    with changed(MIXED, tmp_path) as (tensors, _):
        tensors |= {name: torch.ones(2) for name in extra}
    model = load(tmp_path)
    assert model.skipped_tensors == extra
    assert "draft layer: 3" in caplog.text
    assert_reproduces(model, MIXED)


def test_a_multimodal_checkpoint_gives_its_language_model(tmp_path):
    name = "modelopt_nvfp4_llama4"
    with changed(name, tmp_path) as (tensors, config):
        for key in list(tensors):
            tensors[f"language_model.{key}"] = tensors.pop(key)
        tensors["vision_model.class_embedding"] = torch.ones(3)
        text = {key: config.pop(key) for key in list(config) if key != "quantization_config"}
        config |= {"model_type": "llama4", "text_config": text}
    model = load(tmp_path)
    assert isinstance(model, transformers.Llama4ForCausalLM)
    assert list(model.skipped_tensors) == ["vision_model.class_embedding"]
    assert_reproduces(model, name)


def test_kimi_k2_runs_as_deepseek_v3_and_its_own_code_does_not(tmp_path):
    with changed(MIXED, tmp_path) as (_, config):
        config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert_reproduces(load(tmp_path), MIXED)


def test_a_missing_transformers_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"needs transformers 5\.17.*pip install --upgrade transformers accelerate"):
        nm.load_model(MODELS / MIXED)


def test_quantising_on_load_takes_little_more_memory_than_the_packed_model(tmp_path):
    """The model is large enough for the quantiser's fixed 8 MB of scratch not to decide it."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 64, "num_hidden_layers": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=96, num_attention_heads=4, **sizes)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.fill_(1)
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes * (9 / 32 if weight.ndim == 3 else 1) for weight in model.parameters())
    setup = f"nibblemoe.load_model({str(MODELS / 'ct_nvfp4_qwen3_moe')!r})"
    assert peak_growth(setup, f"nibblemoe.load_model({str(tmp_path)!r}, quantize='nvfp4')") < 1.3 * size

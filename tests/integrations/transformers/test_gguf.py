"""Whole models and tokenizers from GGUF files, against the tokens and logits that llama.cpp made of the same files."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source
from nibblemoe.checkpoint.report import inspect_checkpoint
from tests.checkpoint.gguf_files import FILES, NAMES, TYPES, editing, gguf, path_of, retype
from tests.cli.test_main import run

pytest.importorskip("transformers")

from nibblemoe.integrations.transformers.tokenizer import load_tokenizer
from tests.fixtures.record_gguf import PROMPT

EXPECTED = load_file(FILES / "expected.safetensors")
EXACTLY = "--device", "cpu", "--dtype", "fp32"


def assert_reproduces(checkpoint, name):
    model = nm.load_model(checkpoint, "cpu", torch.float32)
    logits = model(EXPECTED[f"{name}.tokens"][None]).logits[0]
    torch.testing.assert_close(logits, EXPECTED[f"{name}.logits"], rtol=0, atol=5e-5)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_the_tokens_and_logits_are_llama_cpps(name, tmp_path):
    assert load_tokenizer(open_source(path_of(name))).encode(PROMPT) == EXPECTED[f"{name}.tokens"].tolist()
    report = inspect_checkpoint(path_of(name))
    assert report.problems == []
    assert {(layer.dialect, layer.format) for layer in report.layers} == {
        ("GGUF", "nvfp4" if "nvfp4" in name else "mxfp4")
    }
    assert_reproduces(path_of(name), name).save_pretrained(tmp_path)
    assert_reproduces(tmp_path, name)


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe"])
def test_fused_projections(name, tmp_path):
    fusions = {
        "ffn_gate_up_exps": (["ffn_gate_exps", "ffn_up_exps"], 1),
        "attn_qkv": (["attn_q", "attn_k", "attn_v"], 0),
    }
    with editing(name, tmp_path) as copy:
        for fused, (modules, axis) in fusions.items():
            for part in "weight", "bias":
                if f"blk.0.{modules[0]}.{part}" in copy.tensors:
                    arrays, kinds = zip(*(copy.tensors.pop(f"blk.0.{each}.{part}") for each in modules), strict=True)
                    copy.tensors[f"blk.0.{fused}.{part}"] = np.concatenate(arrays, axis), kinds[0]
    assert_reproduces(copy.path, name)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe_nvfp4"])
def test_a_layer_with_experts_of_another_type_is_dequantised(name, tmp_path, caplog):
    with editing(name, tmp_path) as copy:
        retype(copy, ["blk.0.ffn_down_exps.weight"], TYPES.F32)
    assert_reproduces(copy.path, name)
    assert "the experts of layer 0 are F32" in caplog.text


def test_16_bit_experts_are_quantised_on_request(tmp_path):
    with editing("gpt_oss", tmp_path) as copy:
        retype(copy, [name for name in copy.tensors if name.endswith("exps.weight")], TYPES.BF16)
    with pytest.raises(nm.CheckpointError, match="unquantised BF16"):
        nm.load_model(copy.path)
    logits = nm.load_model(copy.path, "cpu", torch.float32, quantize="mxfp4")(EXPECTED["gpt_oss.tokens"][None]).logits
    torch.testing.assert_close(logits[0], EXPECTED["gpt_oss.logits"], rtol=0, atol=5e-5)  # they were MXFP4 before


def test_a_dense_scale_a_draft_layer_and_cache_scales(tmp_path):
    with editing("glm4_moe", tmp_path) as copy:
        copy.metadata |= {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
        half, weight = (np.full(1, 0.5, np.float32), TYPES.F32), gguf.dequantize(*copy.tensors["blk.0.attn_v.weight"])
        copy.tensors |= {"blk.0.attn_v.weight": (weight * 2, TYPES.F32), "blk.0.attn_v.scale": half}
        copy.tensors |= {"blk.2.nextn.enorm.weight": half, "blk.0.attn_k.k_scale": half}
    assert sorted(assert_reproduces(copy.path, "glm4_moe").skipped_tensors.values()) == [
        "KV-cache scale",
        "draft layer",
    ]


def test_a_missing_tensor(tmp_path):
    with editing("gpt_oss", tmp_path) as copy:
        del copy.tensors["blk.1.attn_sinks.weight"]
    with pytest.raises(nm.CheckpointError, match=r"model\.gguf: model\.layers\.1\.self_attn\.sinks: is missing"):
        nm.load_model(copy.path)


def test_generate_and_eval(capsys, tmp_path):
    path, tokens, logits = str(path_of("qwen3_moe")), EXPECTED["qwen3_moe.tokens"], EXPECTED["qwen3_moe.logits"]
    words = load_tokenizer(open_source(path))
    status, out, err = run(capsys, "generate", path, PROMPT, "--raw", "--max-new-tokens", "1", *EXACTLY)
    assert (status, out) == (0, words.decode(logits[-1].argmax()) + "\n"), err
    status, out, err = run(capsys, "generate", path, PROMPT, "--max-new-tokens", "1", *EXACTLY)
    assert f"a prompt of {len(tokens) + 3}" in err  # the template's three marks
    (tmp_path / "text").write_text(PROMPT)
    status, out, err = run(capsys, "eval", path, "--text", str(tmp_path / "text"), "--json", *EXACTLY)
    assert status == 0, err
    (result,) = json.loads(out)["rows"]
    loss = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:])
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_the_tokens_that_end_an_answer():
    ends = nm.load_model(path_of("qwen3_moe")).generation_config.eos_token_id
    assert load_tokenizer(open_source(path_of("qwen3_moe"))).decode(ends) == "<|im_end|><|endoftext|>"


def test_a_sentencepiece_vocabulary(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "▁a", "ab"]
    with editing("mixtral", tmp_path) as copy:
        own = {"model": "llama", "tokens": tokens, "scores": [0.0] * 7 + [-2.0, -1.0], "bos_token_id": 1}
        own |= {"token_type": [2, 3, 3, 6, 1, 1, 1, 1, 1]}
        copy.metadata = {key: value for key, value in copy.metadata.items() if not key.startswith("tokenizer.")}
        copy.metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    words = load_tokenizer(open_source(copy.path))
    ids = words.encode(" ab a!")
    assert [tokens[index] for index in ids] == ["<s>", "▁", "▁", "ab", "▁a", "<0x21>"]
    assert words.decode(ids, skip_special_tokens=True) == " ab a!"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("pre", "kimi-k2", "tokenizer.ggml.pre 'kimi-k2' is not a known way"),
        ("model", "t5", "tokenizer.ggml.model 't5' is not"),
        ("model", "none", "has no tokenizer"),
        ("merges", ["no such"], "its tokenizer cannot be loaded"),
    ],
)
def test_a_tokenizer_that_would_be_guessed_is_refused(key, value, cause, tmp_path):
    with editing("qwen3_moe", tmp_path) as copy:
        copy.metadata[f"tokenizer.ggml.{key}"] = value
    with pytest.raises(nm.CheckpointError, match=cause):
        load_tokenizer(open_source(copy.path))

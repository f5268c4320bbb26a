import json

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS, write
from tests.integrations.transformers.builders import FIXTURES, MIXED, changed, logits, small_model, tensors_of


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


def saved_again(folder, **options):
    """The tensors that a model from `folder` saves, once they are seen to give its logits."""
    model = nm.load_model(folder, dtype=torch.float32, **options)
    model.save_pretrained(folder / "saved")
    assert torch.equal(logits(nm.load_model(folder / "saved", dtype=torch.float32)), logits(model))
    return tensors_of(folder / "saved")


def test_a_towers_renaming_does_not_reach_the_language_model(tmp_path):
    text = json.loads((MODELS / MIXED / "config.json").read_text())
    config = {"model_type": "kimi_k25", "quantization_config": text.pop("quantization_config"), "text_config": text}
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors_of(MODELS / MIXED).items()}
    tower = {"vision_tower.encoder.blocks.0.wo.weight": torch.ones(8, 8)}
    assert (
        saved_again(write(tmp_path, tensors | tower, config | {"tie_word_embeddings": False})).keys() == tensors.keys()
    )


@pytest.mark.parametrize("family", ["minimax_m2", "phimoe"])
def test_fused_experts_are_saved_under_the_published_names(family, tmp_path):
    model = small_model(family, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    saved = saved_again(tmp_path / "fused", quantize="mxfp4")
    assert {name.removesuffix("_scale") for name in saved} == tensors_of(tmp_path / "published").keys()


def test_a_tied_head_is_declared_unquantised(tmp_path):
    small_model("granitemoe", tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(tmp_path)
    assert "lm_head.weight" not in saved_again(tmp_path, quantize="nvfp4")
    assert "lm_head" in settings(tmp_path / "saved")["ignore"]


@pytest.mark.parametrize("pieces", [0, 3])
def test_an_fp8_table_is_saved_as_it_was_stored(pieces, tmp_path):
    with changed(MIXED, tmp_path) as (tensors, _):
        codes = (tensors.pop("model.embed_tokens.weight") * 64).to(torch.float8_e4m3fn)
        table = (
            {f"shard_{n}.weight": each for n, each in enumerate(codes.chunk(pieces))} if pieces else {"weight": codes}
        )
        table["weight_scale"] = torch.full((1,) if pieces else (), 0.013)
        tensors |= (table := {f"model.embed_tokens.{field}": tensor for field, tensor in table.items()})
    saved = saved_again(tmp_path)
    torch.testing.assert_close({name: saved[name] for name in saved if "embed" in name}, table, rtol=0, atol=0)


def test_fp8_experts_whose_blocks_straddle_gate_and_up_keep_their_values(tmp_path):
    """Up then begins inside a block, so its scales cover fewer rows than those of down, in a grid of the same shape."""
    small_model("qwen3_moe", num_hidden_layers=2, hidden_size=192, moe_intermediate_size=192).save_pretrained(
        tmp_path, save_original_format=False
    )
    with changed(tmp_path, tmp_path / "mixed") as (tensors, config):
        for stem in "gate_up_proj", "down_proj":
            weight = nm.quantize(tensors[name := f"model.layers.0.mlp.experts.{stem}"], "mxfp4")
            tensors |= {name: weight.codes, f"{name}_weight_scale": weight.scales}
            values = tensors[name := f"model.layers.1.mlp.experts.{stem}"]
            scales = torch.rand(4, -(-values.shape[1] // 128), 2) / 64
            tensors |= {name: (values * 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    saved = saved_again(tmp_path / "mixed")
    assert saved["model.layers.1.mlp.experts.0.up_proj.weight"].dtype == torch.float8_e4m3fn

"""`load_model(adapter=...)` on one adapter in each way that it might have been saved, and with each fault."""

import json
import logging
import random
import shutil

import pytest
import torch

import nibblemoe as nm
from tests.integrations.transformers.builders import assert_close, logits
from tests.integrations.transformers.lora.builders import (
    ADAPTER,
    LAYER,
    RECORDED,
    assert_recorded,
    edited,
    qwen,
    write_adapter,
)

EXPERTS, QUERY = f"{LAYER.format(1)}.mlp.experts", f"{LAYER.format(1)}.self_attn.q_proj"
RANK = 4


def stacks(tensors):
    """Each stacked pair's module, and its number of experts."""
    names = [name for name in tensors if ".experts." in name and "lora_A" in name]
    return [(name.removesuffix(".lora_A.weight"), len(tensors[name]) // RANK) for name in names]


def as_it_is(tensors, config):
    pass


def per_expert(tensors, config):
    for module, count in stacks(tensors):
        a, b = (tensors.pop(f"{module}.lora_{factor}.weight") for factor in "AB")
        names = ["gate_proj", "up_proj"] if module.endswith("base_layer") else ["down_proj"]
        for expert in range(count):
            for name, rows in zip(names, b[:, expert::count].chunk(len(names)), strict=True):
                own = f"{module.removesuffix('.base_layer')}.{expert}.{name}"
                tensors[f"{own}.lora_A.weight"] = a[expert * RANK : (expert + 1) * RANK]
                tensors[f"{own}.lora_B.weight"] = rows
    config["target_modules"] += ["gate_proj", "up_proj", "down_proj"]
    config["target_parameters"] = None


def as_mixtral_names_them(tensors, config):
    per_expert(tensors, config)
    for old, new in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", ".mlp.": ".block_sparse_moe."}.items():
        tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors)}
    config["target_modules"] = ["q_proj", "v_proj", "w1", "w2", "w3"]


def before_0_19(tensors, config):
    for module, count in stacks(tensors):
        a, b = (tensors[f"{module}.lora_{factor}.weight"] for factor in "AB")
        tensors[f"{module}.lora_A.weight"] = torch.cat([b[:, expert::count].T for expert in range(count)])
        tensors[f"{module}.lora_B.weight"] = torch.stack([rows.T for rows in a.chunk(count)], 2).flatten(1)
    config["peft_version"] = "0.18.1"


def early_unsloth(tensors, config):
    for module, count in stacks(tensors):
        b = tensors[f"{module}.lora_B.weight"]
        tensors[f"{module}.lora_B.weight"] = torch.cat([b[:, expert::count] for expert in range(count)], 1)
    config |= {"unsloth_fixed": True, "lora_B_layout": "grouped_by_expert"}


def other_names(tensors, config):
    for name in list(tensors):
        renamed = name.replace("base_model.model.", "_orig_mod.").replace(".weight", ".default.weight")
        tensors[renamed] = tensors.pop(name)


def other_scales(tensors, config):
    config |= {"use_rslora": True, "lora_alpha": 3, "alpha_pattern": {"1.mlp.experts.down_proj": 6, "1.*q_proj": 1.5}}
    tensors[f"{EXPERTS}.lora_B.weight"] /= 2
    tensors[f"{QUERY}.lora_A.weight"] *= 2


@pytest.mark.parametrize(
    "form", [as_it_is, per_expert, as_mixtral_names_them, before_0_19, early_unsloth, other_names, other_scales]
)
def test_every_layout_gives_the_logits_that_peft_recorded(form, tmp_path):
    with edited(tmp_path) as parts:
        form(*parts)
    before = torch.get_rng_state()
    model = qwen(adapter=tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert_recorded(model)
    assert not any(each.requires_grad for each in model.parameters())


@pytest.mark.parametrize("seed", range(3))
def test_any_choice_of_experts_projections_and_ranks_adds_its_products(seed, tmp_path):
    draw, generator, base = random.Random(seed), torch.Generator().manual_seed(seed), qwen()
    layer = base.model.layers[1].mlp.experts.packed
    given, tensors, config = layer._arguments(), {}, {"peft_type": "LORA", "lora_alpha": 3, "rank_pattern": {}}
    dense = {role: given[role].dequantize() for role in ("gate", "up", "down")}
    for role in draw.sample(sorted(dense), seed + 1):
        for expert in draw.sample(range(layer.num_experts), draw.randint(1, layer.num_experts)):
            rank = config["rank_pattern"][f"{expert}.{role}_proj"] = draw.randint(1, 5)
            rows, columns = dense[role].shape[1:]
            a, b = (torch.randn(shape, generator=generator) / 8 for shape in ((rank, columns), (rows, rank)))
            tensors |= {
                f"{EXPERTS}.{expert}.{role}_proj.lora_{name}.weight": each for name, each in (("A", a), ("B", b))
            }
            dense[role][expert] += 3 / rank * b @ a
    adapted = qwen(adapter=write_adapter(tmp_path, tensors, config)).model.layers[1].mlp.experts
    for tokens in 1, 30:
        x, weights = (
            torch.randn(tokens, layer.hidden_size, generator=generator),
            torch.rand(tokens, 2, generator=generator),
        )
        ids = torch.randint(-1, layer.num_experts, (tokens, 2), generator=generator)
        expected = nm.reference.dense_experts(
            x, ids, weights, torch.cat([dense["gate"], dense["up"]], 1), dense["down"]
        )
        assert_close(adapted(x, ids, weights), expected, 1e-5)


def test_a_config_as_windows_saves_it(tmp_path):
    folder = shutil.copytree(ADAPTER, tmp_path / "my adapter")
    text = json.dumps(json.loads((ADAPTER / "adapter_config.json").read_text()), indent=2).replace("\n", "\r\n")
    (folder / "adapter_config.json").write_text(text, "utf-16")
    assert_recorded(qwen(adapter=f"{folder}/"))


def test_tensors_of_a_tower_are_listed(tmp_path, caplog):
    names = [f"base_model.model.model.visual.blocks.0.qkv.lora_{factor}.weight" for factor in "AB"]
    with edited(tmp_path) as (tensors, _):
        tensors |= dict.fromkeys(names, torch.ones(4, 4))
    with caplog.at_level(logging.WARNING, "nibblemoe"):
        model = qwen(adapter=tmp_path)
    assert all(model.skipped_tensors[name] == "not for text" for name in names)
    assert "skipped 2 tensors" in caplog.text


def without(*parts):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(parts)]


def moved(old, new):
    return lambda tensors: tensors.update({name.replace(old, new): tensors[name] for name in tensors if old in name})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "changes the base weights too"),
        ({"alora_invocation_tokens": [1], "new_thing": 2}, "sets alora_invocation_tokens, new_thing"),
        ({"r": 8}, r"q_proj.lora_A.weight: is \[4, \d+\], and must be \[8,"),
        ({"rank_pattern": {"down_proj": 2}}, "experts.down_proj, with .* experts and rank 2"),
        ({"r": "4"}, "rank of .* must be a positive whole number"),
        ({"lora_alpha": None}, "lora_alpha of .* must be a finite number"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json: alpha_pattern"),
        ({"unsloth_fixed": True}, 'has no "lora_B_layout"'),
        ({"unsloth_fused_expert_lora": {"parameters": {"a": {"lora_B_layout": "new"}}}}, "lora_B_layout must be"),
        ({"use_dora": True}, "adapter_config.json: .*use_dora"),
        ({"modules_to_save": ["lm_head"]}, "has no lm_head.weight, which its config calls for"),
        (without(f"{QUERY}.lora_B"), "has no lora_B to go with it"),
        (without(QUERY), "targets model.layers.1.self_attn.q_proj, for which the adapter has no tensors"),
        (without(EXPERTS), "targets model.layers.1.mlp.experts.gate_up_proj, for which"),
        (without(""), "holds no tensors"),
        (moved("q_proj", "x_proj"), "x_proj, and the model has no such module"),
        (moved("1.mlp", "7.mlp"), "experts of layer 7, where the model has no"),
        (moved(".weight", ".other.weight"), "is for the same weights as"),
        (moved("experts.base_layer", "experts.0.up_proj"), "not for one expert's projection"),
        (moved("experts.base_layer", "experts.base_layer.base_layer"), "in a layout that is not known"),
        (moved("q_proj.lora_A.weight", "q_proj.lora_magnitude_vector"), "lora_magnitude_vector: has no place"),
        (lambda tensors: tensors[f"{EXPERTS}.lora_A.weight"][3].fill_(torch.nan), "lora_A.weight: holds NaN"),
    ],
)
def test_a_fault_is_named(change, message, tmp_path):
    with edited(tmp_path) as (tensors, config):
        config.update(change) if isinstance(change, dict) else change(tensors)
    with pytest.raises(nm.CheckpointError, match=message):
        qwen(adapter=tmp_path)


def test_a_folder_that_is_no_adapter(tmp_path):
    folder = shutil.copytree(ADAPTER, tmp_path / "checkpoint-5")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    cases = {
        tmp_path: "folders checkpoint-5",
        tmp_path / "a": "no such folder",
        weights: "is a file",
        folder: "truncated",
    }
    for path, message in cases.items():
        with pytest.raises(nm.CheckpointError, match=message):
            qwen(adapter=path)
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(nm.CheckpointError, match="pickled weights"):
        qwen(adapter=folder)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "w4a4"}, "needs precision 'w4a16'"),
        ({"batch_invariant": True}, "batch_invariant"),
        ({"shard": ("expert", 0, 2)}, "shared among ranks"),
    ],
)
def test_what_an_adapter_on_experts_cannot_go_with(keywords, message):
    with pytest.raises(ValueError, match=message):
        qwen(adapter=ADAPTER, **keywords)


def test_it_can_be_switched_off_and_saved_alone(tmp_path):
    model, tokens = qwen(adapter=ADAPTER), RECORDED["input_ids"]
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert_recorded(qwen(adapter=tmp_path))
    model.disable_adapters()
    assert torch.equal(logits(model, tokens), logits(qwen(), tokens))

"""PEFT on our models, against PEFT on transformers' own. NIBBLEMOE_ADAPTERS=all tries every family."""

import copy
import os
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel

import nibblemoe as nm
from nibblemoe.integrations.transformers.experts import find_experts
from nibblemoe.integrations.transformers.linears import QuantizedLinear
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import (
    MIXED,
    TOKENS,
    assert_close,
    assert_resembles,
    families,
    logits,
    small_model,
)
from tests.integrations.transformers.lora.builders import (
    ADAPTER,
    BOTH,
    RECORDED,
    adapter_gradients,
    assert_recorded,
    drawn,
    edited,
    qwen,
)
from tests.integrations.transformers.lora.test_files import before_0_19, per_expert
from tests.integrations.transformers.test_families import FAULTY

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:peft", "ignore:`gradient_checkpointing")

# Interleaved and transposed, with biases; transposed without saying so; no gate.
FEW = ["gpt_oss", "llama4_text", "nemotron_h"]
# The first has two sets of experts on one set of weights. PEFT misnames its own tensors for the others.
REFUSED = {"diffusion_gemma": "is for the same weights"}
REFUSED |= dict.fromkeys(["deepseek_ocr2", "mistral_large4", "unlimited_ocr"], "the model has no place for")
CHOSEN = families() if os.environ.get("NIBBLEMOE_ADAPTERS") == "all" else FEW


def trainable(model, folder):
    config = nm.prepare_lora(model, LoraConfig.from_pretrained(folder))
    return PeftModel.from_pretrained(model, folder, config=config, is_trainable=True).eval()


def assert_same_training(ours, theirs):
    assert_close(logits(ours), logits(theirs))
    found, expected = adapter_gradients(ours), adapter_gradients(theirs)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert found[name] is gradient or (found[name] - gradient).norm() <= 1e-3 * gradient.norm(), name


def round_trip(plain, config, load, folder):
    """From plain PEFT to `load_model` and to PEFT on our model, and from there back."""
    before, theirs = logits(plain), drawn(copy.deepcopy(plain), config)
    theirs.save_pretrained(folder / "theirs")
    assert (logits(theirs) - before).abs().max() > 0.01
    assert_close(logits(load(adapter=folder / "theirs")), logits(theirs))
    assert_same_training(ours := trainable(load(), folder / "theirs"), theirs)
    ours.save_pretrained(folder / "ours")
    assert torch.equal(logits(PeftModel.from_pretrained(plain, folder / "ours")), logits(theirs))


@pytest.mark.parametrize("family", CHOSEN)
def test_a_familys_experts(family, tmp_path):
    if family in FAULTY and transformers.__version__.startswith("5.17."):
        pytest.skip("is refused, since this transformers computes it wrongly")
    plain = small_model(family, **{"num_hidden_layers": 2} if family in FEW[:2] else {})
    plain.save_pretrained(tmp_path / "model")

    def load(**keywords):
        return nm.load_model(tmp_path / "model", dtype=torch.float32, quantize="mxfp4", **keywords)

    if type(load()).__name__ != type(plain).__name__:
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", experts_implementation="eager")
    names = [f"{path}.{name}" for path, each in find_experts(plain).items() for name, _ in each.named_parameters()]
    names = [name for name in names if name.endswith("_proj") and "vision" not in name]
    routers = [name for name, _ in plain.named_parameters() if name.endswith(".router.weight")]
    for targets in names + routers * (family == "llama4_text"), names[-2:-1]:  # its router is an nn.Linear
        config = LoraConfig(r=3, target_modules=[], target_parameters=targets)
        try:
            round_trip(copy.deepcopy(plain), config, load, tmp_path)
        except (RuntimeError, ValueError) as error:
            if family not in REFUSED or REFUSED[family] not in str(error):
                raise
            pytest.skip(f"is refused: {REFUSED[family]}")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its gate and up together are square."""
    plain, folder = (
        small_model("granitemoe", num_hidden_layers=1, intermediate_size=32),
        tmp_path_factory.mktemp("model"),
    )
    plain.save_pretrained(folder)
    return plain, lambda **keywords: nm.load_model(folder, dtype=torch.float32, quantize="mxfp4", **keywords)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm", "lm_head"], "use_dora": True},
        {"target_modules": "all-linear", "target_parameters": [*BOTH, "router.weight"], "use_rslora": True},
    ],
)
def test_the_rest_of_pefts_settings(granite, settings, tmp_path):
    round_trip(copy.deepcopy(granite[0]), LoraConfig(r=4, **settings), granite[1], tmp_path)


@pytest.mark.parametrize("targets", [BOTH[:1], BOTH])
def test_square_matrices_of_an_older_release(granite, targets, tmp_path):
    theirs = drawn(copy.deepcopy(granite[0]), LoraConfig(r=4, target_modules=[], target_parameters=targets))
    theirs.save_pretrained(tmp_path / "new")
    with edited(tmp_path / "old", tmp_path / "new") as (tensors, config):
        before_0_19(tensors, config)
        config |= {"peft_version": "0.22.0"} if targets == BOTH else {}  # as when a later one saves the config again
    assert_close(logits(granite[1](adapter=tmp_path / "old")), logits(theirs))


def test_fp4_and_fp8_dense_layers_against_their_values(tmp_path):
    def load(**keywords):
        return nm.load_model(MODELS / MIXED, dtype=torch.float32, **keywords)

    plain = load()
    quantized = {path: module for path, module in plain.named_modules() if isinstance(module, QuantizedLinear)}
    assert {type(module).__name__ for module in quantized.values()} == {"Fp4ModelLinear", "Fp8Linear"}
    for path, module in quantized.items():
        plain.set_submodule(path, torch.nn.Linear(module.in_features, module.out_features, bias=False))
        plain.get_submodule(path).weight.data = module.weight.clone()
    theirs = drawn(plain, nm.prepare_lora(plain, LoraConfig(r=2, target_modules="all-linear")))
    theirs.save_pretrained(tmp_path)
    assert {f"base_model.model.{path}.lora_A.default.weight" for path in quantized} < adapter_gradients(theirs).keys()
    assert_close(logits(load(adapter=tmp_path)), logits(theirs))
    assert_same_training(trainable(load(), tmp_path), theirs)


@pytest.mark.parametrize("form", [None, per_expert])
def test_from_pretrained_gives_the_same_logits_or_an_error(form, tmp_path):
    with edited(tmp_path) as parts:
        form and form(*parts)
    assert_recorded(trainable(qwen(), tmp_path))
    nm.prepare_lora(prepared := qwen(), LoraConfig())
    for model in qwen(), prepared:
        with pytest.raises(ValueError, match=r"experts.gate_up_proj, which is packed.*prepare_lora"):
            PeftModel.from_pretrained(model, tmp_path)


@pytest.mark.parametrize("dense", ["fp8", "nvfp4"])
def test_a_quantised_head_which_peft_saves_too(dense, tmp_path):
    trained = drawn(qwen(dense=dense), LoraConfig(target_modules=["lm_head"]))
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_close(logits(qwen(dense=dense, adapter=tmp_path)), logits(trained))
    with edited(tmp_path / "other", tmp_path) as (tensors, _):
        tensors["base_model.model.lm_head.base_layer.codes"][0, 0] ^= 1
    with pytest.raises(nm.CheckpointError, match="codes: has no place"):
        qwen(dense=dense, adapter=tmp_path / "other")


def test_peft_drops_no_tensor(tmp_path):
    with edited(tmp_path) as (_, config):
        config["target_parameters"] = None
    with pytest.raises(RuntimeError, match=r"no place for the adapter's model.layers.0.mlp.experts"):
        PeftModel.from_pretrained(qwen(), tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "lm_head is in modules_to_save"),
        ({"target_modules": ["experts"]}, "target_parameters"),
        ({"target_modules": ["o_proj"], "target_parameters": ["q_proj.weight"]}, "name it in target_modules"),
        ({"target_modules": ["q_proj"], "init_lora_weights": "olora"}, "changes the base weights"),
    ],
)
def test_what_cannot_be_trained(settings, message):
    model = qwen(dense="fp8")
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, nm.prepare_lora(model, LoraConfig(**settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"bias": "all"}, "would train the biases"), ({"target_parameters": ["down_proj_bias"]}, "stay frozen")],
)
def test_packed_biases_cannot_be_trained(settings, message):
    model = nm.load_model(MODELS / "gptoss_mxfp4")
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(model, nm.prepare_lora(model, LoraConfig(target_modules=["q_proj"], **settings)))


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("targets", [{"target_modules": ["q_proj"]}, {"target_modules": [], "target_parameters": BOTH}])
def test_merging_is_refused_and_unloading_gives_the_model_back(targets, safe, tmp_path):
    model = qwen(dense="nvfp4")
    before, adapted = logits(model), drawn(model, nm.prepare_lora(model, LoraConfig(**targets)))
    with pytest.raises(RuntimeError, match="quantize --adapter"):
        adapted.merge_and_unload(safe_merge=safe)
    with pytest.raises(ValueError, match="save the PeftModel"):
        model.save_pretrained(tmp_path / "whole")
    assert not list(tmp_path.rglob("*.*"))
    assert torch.equal(logits(adapted.unload()), before)


def test_checkpointing_compiling_and_copies_change_nothing():
    model = trainable(qwen(), ADAPTER)
    expected = adapter_gradients(model)
    assert_recorded(pickle.loads(pickle.dumps(model)))
    model.gradient_checkpointing_enable()
    found = adapter_gradients(model.train())
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    model.gradient_checkpointing_disable()
    model.base_model.model.model.layers[0].mlp.experts.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(adapter_gradients(model), expected)


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = torch.cat([tokens, logits(model, tokens)[:, -1:].argmax(-1)], 1)
    return tokens


def test_decoding_never_leaves_the_adapter_out():
    model, prompt = qwen(), TOKENS[:1, :4]
    assert nm.decoding_path(model).name == "fused"
    plain = model.generate(prompt, max_new_tokens=6, do_sample=False)
    for adapted in trainable(model, ADAPTER), qwen(adapter=ADAPTER):
        tokens = adapted.generate(input_ids=prompt, max_new_tokens=6, do_sample=False)
        assert torch.equal(tokens, greedy(adapted, prompt, 6))
        assert not torch.equal(tokens, plain)
    assert nm.decoding_path(model) == nm.decoding_path(adapted) == ("eager", "it has an adapter")


def test_a_recorded_step_follows_a_change_of_adapter(traced_graphs, monkeypatch):
    monkeypatch.setattr("nibblemoe.integrations.transformers.paths.may_be_fast", lambda model: True)
    base, prompt, seen = qwen(), TOKENS[:1, :4], set()
    model = trainable(base, ADAPTER)
    model.add_adapter("blank", nm.prepare_lora(base, LoraConfig(target_modules=["q_proj"])))
    for name in "default", "blank":
        model.eval().set_adapter(name)
        assert nm.decoding_path(base) == ("graph", "it has an adapter")
        tokens = model.generate(input_ids=prompt, max_new_tokens=6, do_sample=False)
        assert torch.equal(tokens, greedy(model, prompt, 6))
        seen.add(str(tokens))
    assert len(seen) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16(device):
    model, tokens = qwen(device=device, dtype=torch.bfloat16, adapter=ADAPTER), RECORDED["input_ids"]
    assert_resembles(logits(model, tokens), RECORDED["logits"])
    assert all(each.is_cpu for name, each in model.state_dict().items() if ".packed." in name)
    assert nm.decoding_path(model) == (("fused", "") if device == "cuda" else ("eager", "it has an adapter"))
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(tokens[:1, :4].to(device), **options)
    assert_resembles(torch.cat(out.logits).cpu(), logits(qwen(adapter=ADAPTER), out.sequences.cpu())[0, 3:-1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dense", "batch"), [("gpt_oss", None, 1), ("qwen3_5_moe_text", None, 3), ("qwen2_moe", "nvfp4", 1)]
)
def test_the_fused_step_follows_an_adapter_on_every_linear_layer(family, dense, batch, tmp_path):
    small_model(family, num_experts_per_tok=4).save_pretrained(tmp_path)  # all of them, so that no near-tie can matter
    base, prompt = (
        nm.load_model(tmp_path, "cuda", quantize="nvfp4", dense=dense),
        TOKENS[:1, :4].repeat(batch, 1).cuda(),
    )
    targets = r".*(_proj|in_proj_\w+|shared_expert_gate)"
    config = LoraConfig(r=5, target_modules=targets, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model, seen = drawn(base, nm.prepare_lora(base, config)).eval(), []
    for state in nullcontext, model.disable_adapter:
        with state():
            assert nm.decoding_path(base) == ("fused", "")
            options = {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
            out = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
            seen.append(torch.stack(out.logits, 1).cpu())
            assert_resembles(seen[-1], logits(model, out.sequences)[:, 3:-1])
    assert (seen[0] - seen[1])[:, 0].norm() > 0.1 * seen[1][:, 0].norm()

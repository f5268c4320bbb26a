"""`from_pretrained` and `pipeline` after `register`."""

import json
import shutil
import warnings

import pytest
import torch

import nibblemoe as nm
from tests.checkpoint.builders import MODELS, editing_json, write
from tests.checkpoint.gguf_files import path_of
from tests.checkpoint.io.test_hub import MODEL, REPO, hub  # noqa: F401
from tests.cli.conftest import tiny  # noqa: F401
from tests.cli.recipes import recipe

pytest.importorskip("transformers")

import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

from nibblemoe.integrations.transformers import hook
from tests.integrations.transformers import test_gguf, test_mlx
from tests.integrations.transformers.builders import (
    FIXTURES,
    assert_close,
    assert_reproduces,
    changed,
    logits,
    small_model,
)

FOLDER = MODELS / MODEL


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """Until the test ends."""
    for owner in hook.owners():
        monkeypatch.setattr(owner, "from_pretrained", vars(owner)["from_pretrained"])
    monkeypatch.setattr(AutoQuantizationConfig, "from_dict", vars(AutoQuantizationConfig)["from_dict"])
    nm.register()
    yield
    hook.install.cache_clear()


def is_packed(model):
    return any(isinstance(module, nm.Fp4Experts) for module in model.modules())


@pytest.mark.parametrize("name", FIXTURES)
def test_every_dialect_as_lm_eval_asks_for_it(name):
    declared = AutoConfig.from_pretrained(MODELS / name).quantization_config
    with warnings.catch_warnings(action="ignore"):
        settings = AutoQuantizationConfig.from_dict(declared)
        model = AutoModelForCausalLM.from_pretrained(
            str(MODELS / name),
            **{"revision": "main", "subfolder": "", "gguf_file": None, "trust_remote_code": False},
            **{"dtype": "float32", "device_map": {"": "cpu"}, "max_memory": None, "quantization_config": settings},
        )
    assert is_packed(model)
    assert_reproduces(model, name)


def test_it_is_the_model_of_load_model_by_any_way_of_asking(tmp_path):
    wanted = nm.load_model(FOLDER)
    nm.register()
    for kind in AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM, type(wanted):
        model, info = kind.from_pretrained(pretrained_model_name_or_path=FOLDER, output_loading_info=True)
        assert type(model) is type(wanted)
        assert logits(model).equal(logits(wanted))
        assert not any(info.values())
    model.save_pretrained(tmp_path)
    assert logits(AutoModelForCausalLM.from_pretrained(tmp_path)).equal(logits(wanted))


def test_mlx_and_gguf_and_settings_that_are_not_in_the_config(tmp_path):
    original = small_model("qwen3_moe")
    write(tmp_path / "mlx", *test_mlx.as_mlx(original))
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "mlx", dtype="float32")), logits(original))
    with changed(MODEL, tmp_path / "bare") as (_, config):
        del config["quantization_config"]
    assert_reproduces(AutoModelForCausalLM.from_pretrained(tmp_path / "bare", torch_dtype=torch.float32), MODEL)
    file, recorded = path_of("mixtral"), test_gguf.EXPECTED
    for path, more in (file, {}), (file.parent, {"gguf_file": file.name}):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **more)
        assert_close(logits(model, recorded["mixtral.tokens"][None])[0], recorded["mixtral.logits"])


def test_a_hub_id(hub, tmp_path):  # noqa: F811
    model = AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32, cache_dir=tmp_path / "own")
    assert_reproduces(model, MODEL)
    assert not (tmp_path / "cache").exists()


def test_the_recipe_of_pipeline(tiny, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny.quantized, "granite-nvfp4")
    exec(recipe("python", "pipeline(", "tools.md"), names := {})
    assert is_packed(names["model"])
    assert type(names["writer"].model) is type(names["model"])
    assert logits(names["writer"].model).equal(
        logits(nm.load_model("granite-nvfp4", dtype="auto").to(names["writer"].device))
    )
    assert " w" in capsys.readouterr().out


def test_changes_to_the_config_arrive_by_keyword_or_by_object(tmp_path):
    with changed(MODEL, tmp_path) as (_, config):
        config["num_experts_per_tok"] = 1
    wanted = logits(nm.load_model(tmp_path, dtype=torch.float32))
    config = AutoConfig.from_pretrained(FOLDER, num_experts_per_tok=1, dtype="float32", attn_implementation="eager")
    for keywords in {"config": config}, {"num_experts_per_tok": 1, "dtype": "float32", "attn_implementation": "eager"}:
        model = AutoModelForCausalLM.from_pretrained(FOLDER, **keywords)
        assert model.config._attn_implementation == "eager"
        assert_close(logits(model), wanted)


def test_the_keywords_of_load_model_and_a_generation_config(tiny):  # noqa: F811
    settings = transformers.GenerationConfig(max_new_tokens=3)
    model = AutoModelForCausalLM.from_pretrained(
        tiny.original, quantize="mxfp4", precision="w4a4", generation_config=settings
    )
    packed = model.model.layers[0].mlp.experts.packed
    assert (packed.format, packed.precision, model.generation_config.max_new_tokens) == ("mxfp4", "w4a4", 3)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"variant": "fp16"}, "cannot honour variant"),
        ({"tp_plan": "auto", "force_download": True}, "cannot honour tp_plan, force_download"),
        ({"use_safetensors": False}, "cannot honour use_safetensors"),
        ({"adapter_kwargs": {"_adapter_model_path": "a"}}, "cannot honour adapter_kwargs"),
        ({"quantization_config": transformers.Mxfp4Config(dequantize=True)}, "not its own"),
        ({"config": transformers.LlamaConfig()}, "config must be a GptOssConfig"),
        ({"devce_map": "auto"}, "did you mean 'device_map'"),
        ({"device_map": "disk"}, "disk"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        AutoModelForCausalLM.from_pretrained(MODELS / "gptoss_mxfp4", **keywords)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification", "MixtralForCausalLM"])
def test_another_class_is_an_error(kind):
    with pytest.raises(TypeError, match="as a Qwen3MoeForCausalLM, and not as a"):
        getattr(transformers, kind).from_pretrained(FOLDER)


def test_a_multimodal_class_runs_on_text_and_refuses_images(tmp_path):
    original = small_model("qwen3_5_moe")
    original.save_pretrained(tmp_path)
    options = {"quantize": "mxfp4", "dtype": torch.float32}
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path, **options)).__name__ == "Qwen3_5MoeForCausalLM"
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, **options)
    assert isinstance(model, transformers.Qwen3_5MoeForConditionalGeneration)
    assert_close(logits(model), logits(original))
    with pytest.raises(RuntimeError, match="text only"):
        model.model.visual(torch.zeros(1))


def test_a_damaged_checkpoint_is_not_left_to_transformers(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "model")
    for file in folder.glob("model-*"):
        file.write_bytes(b"")
    with pytest.raises(nm.CheckpointError, match=r"model-0000\d"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("declared", [None, {"quant_method": "modelopt", "quant_algo": "FP8"}])
@pytest.mark.parametrize("model_type", ["mixtral", "llama"])
def test_other_checkpoints_load_as_before(model_type, declared, tmp_path):
    original = small_model(model_type)
    original.save_pretrained(tmp_path)
    with editing_json(tmp_path / "config.json") as config:
        config |= {"quantization_config": declared} if declared else {}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    assert type(model) is type(original)
    assert model.training is False
    assert_close(logits(model), logits(original))


def test_the_errors_of_transformers_stay_its_own(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_experts": 2})[:-1])
    with pytest.raises(OSError, match="not a valid JSON"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Unknown quantization type"):
        AutoQuantizationConfig.from_dict({"quant_method": "other"})

"""The fixtures' models, saved in 16 bits by transformers and then quantised, against the exporters' own files."""

import json
import re

import pytest
import torch

from nibblemoe.checkpoint.export import quantize_checkpoint
from nibblemoe.integrations import load_model
from tests.checkpoint.builders import MODELS, NUMBERED, PROJECTIONS, write
from tests.checkpoint.export.test_convert import dialects, formats, tensors_of

transformers = pytest.importorskip("transformers")

# Both formats hold these exactly, in any block and along either axis.
EXACT = torch.tensor([-6, -3, -1.5, 1.5, 3, 6]) / 64
TOKENS = torch.arange(3, 19)[None]


def original(fixture, folder):
    """Saves a bfloat16 model with the fixture's config, and returns it in float32."""
    config = json.loads((MODELS / fixture / "config.json").read_text())
    del config["quantization_config"]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(write(folder, {}, config)), dtype=torch.bfloat16
    )
    for name, parameter in model.requires_grad_(False).named_parameters():
        if "norm" not in name:
            parameter.data = EXACT[torch.randint(len(EXACT), parameter.shape)].bfloat16()
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):  # as published; not every release of transformers makes it so
            buffer.data = buffer.float()
    model.save_pretrained(folder, max_shard_size="200KB")
    return model.float().eval()


def without_activations(settings):
    """The exporters' settings, as they are for weights alone."""
    text = json.dumps(settings).replace('"NVFP4"', '"W4A16_NVFP4"')
    dropped = {"producer", "input_activations", "targets", "version", "global_compression_ratio", "transform_config"}

    def tidy(section):
        kept = {key: value for key, value in section.items() if key not in dropped and "sparsity" not in key}
        return {key: sorted(value) if isinstance(value, list) else value for key, value in kept.items()}

    return json.loads(text, object_hook=tidy)


@pytest.mark.parametrize("fixture", sorted(path.name for path in MODELS.iterdir() if "mixed" not in path.name))
def test_keys_dtypes_shapes_and_settings_are_the_exporters(fixture, tmp_path):
    original(fixture, tmp_path / "source")
    quantize_checkpoint(
        tmp_path / "source",
        tmp_path / "out",
        "mxfp4" if "mxfp4" in fixture else "nvfp4",
        dialect="compressed-tensors" if fixture.startswith("ct") else "modelopt",
        attention=fixture.endswith("nvfp4_qwen3_moe"),
    )
    # llm-compressor takes Mixtral's experts apart under names that not every engine knows.
    numbered = {f".{usual}.": f".{NUMBERED[role]}." for role, usual in PROJECTIONS.items() if "mixtral" in fixture}
    theirs = {
        re.sub(r"\.\w+_proj\.", lambda match: numbered.get(match[0], match[0]), name): (tensor.dtype, tensor.shape)
        for name, tensor in tensors_of(MODELS / fixture).items()
        if not name.endswith(("input_scale", "input_global_scale"))
    }
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in tensors_of(tmp_path / "out").items()} == theirs
    for file in (MODELS / fixture).glob("*config.json"):
        ours, expected = (json.loads(path.read_text()) for path in (tmp_path / "out" / file.name, file))
        key = "quantization_config" if file.name == "config.json" else "quantization"
        assert without_activations(ours[key]) == without_activations(expected[key])


@formats
@dialects
@pytest.mark.parametrize(
    ("fixture", "dense"),
    [
        ("gptoss_mxfp4", False),
        ("gptoss_mxfp4", True),
        ("modelopt_nvfp4_llama4", True),
        ("modelopt_mixed_deepseek_v3", True),
        ("modelopt_nvfp4_nemotron_h", True),
    ],
)
def test_a_model_of_exact_weights_keeps_its_logits(fixture, dense, format, dialect, tmp_path):
    model = original(fixture, tmp_path / "source")
    summary = quantize_checkpoint(
        tmp_path / "source", tmp_path / "out", format, dialect=dialect, attention=dense, shared_experts=dense
    )
    assert any(summary.dense_modules.values()) == dense
    with torch.no_grad():
        got = load_model(tmp_path / "out", dtype=torch.float32)(TOKENS).logits
        torch.testing.assert_close(got, model(TOKENS).logits, rtol=0, atol=1e-4)

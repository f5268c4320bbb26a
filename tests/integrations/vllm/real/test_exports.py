"""What `quantize` and `save_pretrained` write gives vLLM the source's weights, or else comes with a warning."""

import functools
import shutil

import pytest
import tokenizers
import transformers
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from tests.integrations.vllm.real import exports

pytestmark = pytest.mark.usefixtures("one_rank")
dialects = pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def make(family, **options):
        folder = tmp_path_factory.mktemp(family)
        return folder, exports.original(family, folder, **options)

    return make


def assert_loads_unless_warned(folder, model, warnings):
    if not warnings:
        return exports.assert_same_weights(exports.loaded(folder), model)
    assert "vLLM 0.35 does not load" in warnings[0]
    with pytest.raises((ValueError, KeyError, AssertionError, AttributeError, RuntimeError)):
        exports.loaded(folder)


def check(source, model, folder, format="nvfp4", **options):
    """Whether vLLM loads the result."""
    warnings = []
    quantize_checkpoint(source, folder, format, warn=warnings.append, **options)
    assert_loads_unless_warned(folder, model, warnings)
    return not warnings


@dialects
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", exports.FAMILIES)
def test_a_16_bit_source(family, format, dense, dialect, original, tmp_path):
    loads = check(*original(family), tmp_path / "out", format, dialect=dialect, attention=dense, shared_experts=dense)
    if family == "gpt_oss":
        assert loads == ((format, dialect, dense) == ("mxfp4", "modelopt", False))
    else:
        assert loads == (dialect != "modelopt" or (format == "nvfp4" and family != "llama4_text"))


@dialects
@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_calibrated_export(family, scales, dialect, original, tmp_path):
    """GPTQ leaves weights alone that FP4 holds exactly."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(at): at for at in range(100)}, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    (text := tmp_path / "text.txt").write_text(" ".join(str(at % 100) for at in range(600)))
    calibration, out = nm.Calibration(text, tokenizer=tokenizer, activation_scales=scales), tmp_path / "out"
    assert check(*original(family), out, dialect=dialect, attention=True, shared_experts=True, calibration=calibration)
    if scales:
        filled = [each for name, each in exports.loaded(out).named_parameters() if "input_" in name and "scale" in name]
        assert len(filled) >= 4
        assert all((each > 0).all() for each in filled)


@dialects
@pytest.mark.parametrize("family", ["mixtral", "minimax_m2", "phimoe"])
def test_a_source_under_transformers_own_names(family, dialect, original, tmp_path):
    assert check(*original(family, save_original_format=False), tmp_path / "out", dialect=dialect)


@dialects
@pytest.mark.parametrize(
    ("family", "block"),
    [(family, (128, 128)) for family in exports.FAMILIES if family not in ("gpt_oss", "llama4_text")]
    + [("qwen3_moe", block) for block in ((1, 0), (0, 0), (1, 32), (64, 64))],
)
def test_an_fp8_source(family, block, dialect, original, tmp_path):
    folder, model = original(family)
    exports.to_fp8(source := shutil.copytree(folder, tmp_path / "fp8"), block)
    loads = check(source, model, tmp_path / "out", dialect=dialect, shared_experts=dialect != "modelopt")
    assert loads == ((block, dialect) != ((64, 64), "modelopt"))


@dialects
@pytest.mark.parametrize(
    ("family", "block"),
    [(family, None) for family, own in exports.FAMILIES.items() if "num_hidden_layers" not in own]
    + [(family, (128, 128)) for family in ("qwen3_moe", "minimax_m2")],
)
def test_kept_layers(family, block, dialect, original, tmp_path):
    source, model = original(family, layers=2)
    if block:
        exports.to_fp8(source := shutil.copytree(source, tmp_path / "fp8"), block)
    format = "mxfp4" if family == "gpt_oss" else "nvfp4"
    keep, dense = ["*.layers.1.*.experts", "*.layers.0.self_attn.k_proj"], family != "gpt_oss"
    loads = check(source, model, tmp_path / "out", format, dialect=dialect, attention=dense, keep=keep)
    assert loads == (family != "gpt_oss" and (family, dialect) != ("llama4_text", "modelopt"))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("family", exports.FAMILIES)
def test_a_saved_model(family, format, original, tmp_path, caplog):
    source, model = original(family, save_original_format=family != "minimax_m2")
    nm.load_model(source, quantize=format).save_pretrained(tmp_path)
    exports.with_published_settings(tmp_path, family)
    warnings = [message for message in caplog.messages if "vLLM" in message]
    assert (not warnings) == (format == ("mxfp4" if family == "gpt_oss" else "nvfp4"))
    assert_loads_unless_warned(tmp_path, model, warnings)


@pytest.mark.parametrize("block", [None, (128, 128), (1, 0), (1, 32)])
def test_a_saved_model_with_a_layer_of_experts_that_is_not_fp4(block, original, tmp_path, caplog):
    folder, model = original("qwen3_moe", layers=2)
    source = shutil.copytree(folder, tmp_path / "source")
    if block:
        exports.to_fp8(source, block)
    quantize_checkpoint(source, mixed := tmp_path / "mixed")
    tensors = {
        name: tensor.clone()
        for each in (source, mixed)
        for name, tensor in load_file(each / "model.safetensors").items()
        if (".layers.1.mlp.experts." in name) == (each == source)
    }
    save_file(tensors, mixed / "model.safetensors")
    nm.load_model(mixed).save_pretrained(saved := tmp_path / "saved")
    assert_loads_unless_warned(saved, model, [message for message in caplog.messages if "vLLM" in message])

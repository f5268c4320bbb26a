"""Sound checkpoints load, in every dialect and family."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from nibblemoe.checkpoint.io import open_source, open_tensors
from tests.checkpoint.builders import (
    ENCODINGS,
    MODELS,
    NUMBERED,
    PROJECTIONS,
    assert_computes,
    assert_reproduces,
    config_for,
    copy_model,
    editing_tensors,
    noting_reads,
    per_expert,
    quantized,
    random_stacks,
    row_error,
    write,
)
from tests.fixtures import record_families
from tests.memory import peak_growth

MODEL_NAMES = sorted(path.name for path in MODELS.iterdir())
RECORDED = json.loads(record_families.RECORD.read_text())


def test_the_fixtures_cover_twelve_exports():
    assert len(MODEL_NAMES) == 12


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_exported_checkpoints_in_float32(model):
    assert_reproduces(MODELS / model, model)


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_exported_checkpoints_in_bfloat16(model, device):
    expected = load_file(MODELS / model / "expected.safetensors", device=device)
    layer = nm.load_experts(str(MODELS / model), int(expected["layer"]), device)
    y = layer(expected["moe_x"].bfloat16(), expected["moe_topk_ids"], expected["moe_topk_weights"])
    assert (y.dtype, y.device.type) == (torch.bfloat16, device)
    assert (y.float() - expected["moe_out"]).norm() / expected["moe_out"].norm() < 1e-2


@pytest.mark.parametrize("model_type", RECORDED)
def test_families_compute_what_transformers_does(model_type, tmp_path):
    record = RECORDED[model_type]
    write(tmp_path, record_families.patterned(record["shapes"]), record["config"])
    y = nm.load_experts(tmp_path, record["layer"], quantize="mxfp4")(
        *record_families.probe(record["config"]["hidden_size"])
    )
    assert row_error(y[0, :8], torch.tensor(record["y"])) < 1e-5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_sizes_names_and_sharding_round_trip(encoding, seed, tmp_path):
    pick = random.Random(f"{encoding}{seed}")
    format = encoding[-5:]
    block = 16 if format == "nvfp4" else 32
    sizes = pick.choice([1, 2, 12]), block * pick.randint(1, 5), block * pick.randint(1, 5)
    weights = quantized(random_stacks(*sizes, seed), format)
    layer = pick.choice([0, 1, 11])
    root = pick.choice(["", "model.", "model.language_model.", "language_model.model."])
    tensors = per_expert(
        weights, ENCODINGS[encoding], f"{root}layers.{layer}.mlp", pick.choice([PROJECTIONS, NUMBERED])
    )
    config = pick.choice([config_for(weights), {"model_type": "qwen3_moe"}])
    assert_computes(nm.load_experts(write(tmp_path, tensors, config, pick.randint(1, 4)), layer), weights)


def test_deepseek_v4_native(tmp_path):
    weights = quantized(random_stacks(), "mxfp4")
    tensors = per_expert(weights, ENCODINGS["deepseek_mxfp4"], "layers.0.ffn", NUMBERED)
    tensors["layers.0.ffn.shared_experts.w1.weight"] = torch.ones(32, 64).to(torch.float8_e4m3fn)
    tensors["layers.0.ffn.gate.tid2eid"] = torch.zeros(8, 2, dtype=torch.int64)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0"}
    config = config_for(weights, "deepseek_v4", expert_dtype="fp4", quantization_config=settings)
    assert_computes(nm.load_experts(write(tmp_path, tensors, config), 0), weights, limit=10)


@pytest.mark.parametrize(("prefix", "names"), [("model.layers.0.mlp", PROJECTIONS), ("layers.0.ffn", NUMBERED)])
def test_deepseek_v4_converted_to_nvfp4(prefix, names, tmp_path):
    weights, draft = quantized(random_stacks(), "nvfp4"), quantized(random_stacks(seed=1), "mxfp4")
    tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"], prefix, names)
    for draft_prefix in "mtp.0.ffn", "mtp.layers.0.mlp":
        tensors |= per_expert(draft, ENCODINGS["deepseek_mxfp4"], draft_prefix, NUMBERED)
    settings = {"quant_method": "fp8", "moe_quant_algo": "NVFP4", "quantized_layers": {f"{prefix}.experts": {}}}
    config = config_for(weights, "deepseek_v4", swiglu_limit=3, quantization_config=settings)
    assert_computes(nm.load_experts(write(tmp_path, tensors, config), 0), weights, limit=3)


def test_modelopts_global_scale_multiplies_and_compressed_tensors_divides(tmp_path):
    weights = {role: nm.Fp4Tensor(q.codes, q.scales, 0.25) for role, q in quantized(random_stacks(), "nvfp4").items()}
    for encoding, field, value in ("modelopt_nvfp4", "weight_scale_2", 0.25), ("ct_nvfp4", "weight_global_scale", [4]):
        tensors = per_expert(weights, ENCODINGS[encoding])
        assert tensors[f"model.layers.0.mlp.experts.0.up_proj.{field}"].tolist() == value
        assert_computes(nm.load_experts(write(tmp_path / encoding, tensors, config_for(weights)), 0), weights)


@pytest.mark.parametrize("value", [None, 0.0, 1e-42, torch.inf])
@pytest.mark.parametrize(
    ("model", "name"),
    [("modelopt_nvfp4_mixtral", "w2.input_scale"), ("ct_nvfp4_granitemoe", "down_proj.input_global_scale")],
)
def test_activation_scales_do_not_affect_weight_only_layers(model, name, value, tmp_path):
    folder = copy_model(model, tmp_path)
    with editing_tensors(folder / "model.safetensors") as tensors:
        scale = tensors.pop(key := f"model.layers.0.block_sparse_moe.experts.2.{name}")
        if value is not None:
            tensors[key] = scale.fill_(value)
    assert_reproduces(folder, model)


def test_gpt_oss_rows_and_biases_alternate(tmp_path):
    blocks = torch.zeros(1, 64, 1, 16, dtype=torch.uint8)
    blocks[0, 0, 0, 0], blocks[0, 1, 0, 0] = 0x21, 0x43
    scales = torch.full((1, 64, 1), 127, dtype=torch.uint8)
    parts = {"blocks": blocks, "scales": scales, "bias": torch.arange(64.0)[None].bfloat16()}
    tensors = {f"model.layers.0.mlp.experts.gate_up_proj_{field}": part for field, part in parts.items()}
    tensors |= {f"model.layers.0.mlp.experts.down_proj_{field}": part[:, :32] for field, part in parts.items()}
    state = nm.load_experts(write(tmp_path, tensors, {"model_type": "gpt_oss"}), 0).state_dict()
    for role, values, first in ("gate", [0.5, 1.0], 0), ("up", [1.5, 2.0], 1):
        weight = nm.Fp4Tensor(*(state[f"{role}.{field}"] for field in ("codes", "scales", "global_scale")))
        assert weight.dequantize()[0, 0, :2].tolist() == values
        assert state[f"{role}.bias"][0].tolist() == list(range(first, 64, 2))


@pytest.mark.parametrize("one_scale", [True, False])
def test_gpt_oss_from_modelopt_is_transposed_and_interleaved(one_scale, tmp_path):
    stacks = random_stacks()
    fused = {"gate_up": torch.stack([stacks["gate"], stacks["up"]], 2).flatten(1, 2), "down": stacks["down"]}
    tensors, weights, biases = {}, {}, {}
    for role, q in quantized(fused, "nvfp4").items():
        scale, bias = q.global_scale[0] if one_scale else q.global_scale, fused[role][..., 0]
        name = f"model.layers.0.mlp.experts.{role}_proj"
        tensors |= {name: q.codes.mT, f"{name}_weight_scale": q.scales.mT, f"{name}_weight_scale_2": scale}
        tensors[f"{name}_bias"] = bias
        for first, part in enumerate(parts := role.split("_")):
            rows = slice(first, None, len(parts))
            weights[part] = nm.Fp4Tensor(q.codes[:, rows], q.scales[:, rows], scale)
            biases[f"{part}_bias"] = bias[:, rows]
    config = config_for(stacks, "gpt_oss", "intermediate_size", hidden_act="silu", swiglu_limit=5.0)
    layer = nm.load_experts(write(tmp_path, tensors, config), 0)
    assert_computes(layer, weights, activation="swiglu_oai", limit=5, **biases)


def test_each_layer_is_read_in_its_own_format(tmp_path):
    stacks = random_stacks()
    weights = quantized(stacks, "nvfp4")
    tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"])
    tensors |= per_expert(stacks, lambda w: {"weight": w}, "model.layers.1.mlp")
    fp8 = {"weight_scale": torch.tensor(1.0), "input_scale": torch.tensor(1.0)}
    tensors |= per_expert(stacks, lambda w: {"weight": w.to(torch.float8_e4m3fn), **fp8}, "model.layers.2.mlp")
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "ignore": ["language_model.layers.1*"],
        "quantized_layers": {"model.layers.2.mlp.experts": {"quant_algo": "FP8"}},
    }
    write(tmp_path, tensors, config_for(stacks, quantization_config=settings))
    assert_computes(nm.load_experts(tmp_path, 0), weights)
    assert_computes(nm.load_experts(tmp_path, 1, quantize="nvfp4"), weights)
    assert [nm.load_experts(tmp_path, layer).format for layer in (1, 2)] == ["bf16", "fp8"]
    write(tmp_path, {name: each for name, each in tensors.items() if "layers.0" not in name}, config_for(stacks))
    for layer, kind in (1, "BF16"), (2, "FP8"):
        with pytest.raises(nm.CheckpointError, match=rf"layer {layer} has no FP4 experts.*{kind}.*quantize="):
            nm.load_experts(tmp_path, layer)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("form", ["per expert", "fused", "transposed", "granite"])
@pytest.mark.parametrize(("hidden", "inner", "dtype"), [(64, 32, torch.bfloat16), (32, 32, torch.float16)])
def test_unquantised_experts_are_rounded_on_load(form, format, hidden, inner, dtype, tmp_path):
    """With these sizes one of the two fused tensors is square, and only the other shows which way round they are."""
    stacks = {role: stack.to(dtype) for role, stack in random_stacks(3, hidden, inner).items()}
    gate_up, down = torch.cat([stacks["gate"], stacks["up"]], 1), stacks["down"]
    prefix, config = "model.layers.0.mlp.experts", config_for(stacks, "qwen3_vl_moe")
    tensors = {f"{prefix}.gate_up_proj": gate_up, f"{prefix}.down_proj": down}
    if form == "per expert":
        tensors = per_expert(stacks, lambda w: {"weight": w})
    elif form == "transposed":
        tensors = {name: tensor.mT for name, tensor in tensors.items()}
    elif form == "granite":
        prefix, config = "model.layers.0.block_sparse_moe", config_for(stacks, "granitemoeshared", "intermediate_size")
        tensors = {f"{prefix}.input_linear.weight": gate_up, f"{prefix}.output_linear.weight": down}
        tensors["model.layers.0.shared_mlp.input_linear.weight"] = gate_up[0]
    layer = nm.load_experts(write(tmp_path, tensors, config), 0, quantize=format)
    assert_computes(layer, quantized(stacks, format))


def test_quantize_leaves_fp4_experts_as_stored():
    model = "ct_nvfp4a16_mixtral_unfused"
    assert_reproduces(MODELS / model, model, quantize="nvfp4")
    with pytest.raises(nm.CheckpointError, match="layer 0 is already compressed-tensors NVFP4"):
        nm.load_experts(MODELS / model, 0, quantize="mxfp4")


def test_options_reach_the_layer():
    assert nm.load_experts(MODELS / "gptoss_mxfp4", 0, batch_invariant=True).batch_invariant
    with pytest.raises(ValueError, match="w2a2"):
        nm.load_experts(MODELS / "gptoss_mxfp4", 0, precision="w2a2")


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"layer": "0"}, TypeError, "layer must be an integer"),
        ({"layer": True}, TypeError, "layer must be an integer"),
        ({"checkpoint": None}, TypeError, "a folder or a hub id"),
        ({"quantize": "int4"}, ValueError, "quantize.*nvfp4, mxfp4, got 'int4'"),
        ({"revision": "main"}, ValueError, "revision applies to a hub id"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        nm.load_experts(**{"checkpoint": MODELS / "gptoss_mxfp4", "layer": 0, **keywords})


def test_only_the_layers_experts_are_read(monkeypatch):
    reads, files = noting_reads(monkeypatch), open_tensors(open_source(MODELS / "gptoss_mxfp4"))
    nm.load_experts(MODELS / "gptoss_mxfp4", 1)
    own = [files.entry(name) for name in files.file_of if name.startswith("model.layers.1.mlp.experts.")]
    read = sorted((file, at) for file, span in reads for at in span)
    assert read == sorted((files.file_of[each.name], each.position + at) for each in own for at in range(each.nbytes))
    assert len(read) == 8 * (3 * 128 * 96 * 17 // 32 + 2 * (2 * 96 + 128))  # each byte once: 4.25 bits, and biases


@pytest.mark.parametrize("stored", ["fp4", "bf16"])
def test_the_peak_is_the_layer_and_a_few_experts(stored, tmp_path):
    experts, hidden, inner = 64, 512, 512
    stacks = random_stacks(1, hidden, inner)
    if stored == "fp4":
        weights = {role: q[torch.zeros(experts, dtype=torch.int64)] for role, q in quantized(stacks, "nvfp4").items()}
        tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"])
    else:
        fused = {"gate_up": torch.cat([stacks["gate"], stacks["up"]], 1), "down": stacks["down"]}
        tensors = {f"model.layers.0.mlp.experts.{role}_proj": w.expand(experts, -1, -1) for role, w in fused.items()}
    write(tmp_path, tensors, {"model_type": "qwen3_moe"})
    setup = (
        f"nibblemoe.load_experts({str(MODELS / 'ct_nvfp4_granitemoe')!r}, 0); nibblemoe.quantize(torch.ones(512, 512))"
    )
    peak = peak_growth(setup, f"layer = nibblemoe.load_experts({str(tmp_path)!r}, 0, quantize='nvfp4')")
    final = experts * 3 * hidden * inner * 4.5 / 8
    assert 0.7 * final < peak < 1.5 * final  # a second packed copy, or the mapped file, would make it 2

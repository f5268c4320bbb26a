"""Other exporters' names, shapes and settings for the same weights. The tensors are laid out here, by hand."""

import re

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.report import inspect_checkpoint
from nibblemoe.parallel import shard_experts
from tests.checkpoint.builders import (
    ENCODINGS,
    NUMBERED,
    assert_computes,
    config_for,
    per_expert,
    quantized,
    random_stacks,
    write,
)

BLOCK = "model.layers.0.mlp"
KIMI_BLOCK = "language_model.model.blocks.0.mlp"
MLX = {"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}


def method(name, **more):
    return {"quantization_config": {"quant_method": name, **more}}


def as_bytes(stack):
    return stack.scales.view(torch.uint8)


def joined(weights, interleaved=False):
    """The codes and scale bytes of gate and up as one matrix, and of down."""

    def join(field):
        return torch.stack([field(weights["gate"]), field(weights["up"])], 1 + interleaved).flatten(1, 2)

    return (join(lambda q: q.codes), join(as_bytes)), (weights["down"].codes, as_bytes(weights["down"]))


def e4m3(scales):
    return scales.view(torch.float8_e4m3fn)


def apart(encode, **names):
    return lambda weights: per_expert(weights, encode, **names)


def projection_first(weights):
    tensors = per_expert(weights, ENCODINGS["modelopt_nvfp4"])
    return {re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", name): tensor for name, tensor in tensors.items()}


def mlx(module, global_scale=False):
    def tensors(weights):
        for role, q in weights.items():
            yield f"{module}.{role}_proj.weight", q.codes.view(torch.uint32)
            yield f"{module}.{role}_proj.scales", as_bytes(q)
            if global_scale:
                yield f"{module}.{role}_proj.global_scale", q.global_scale * 2688

    return lambda weights: dict(tensors(weights))


def stacked_rows(weights):
    for name, (codes, scales) in zip(("gate_up_proj", "down_proj"), joined(weights), strict=True):
        yield f"{BLOCK}.experts.{name}.weight_packed", codes.flatten(0, 1)
        yield f"{BLOCK}.experts.{name}.weight_scale", e4m3(scales.flatten(0, 1))
        yield f"{BLOCK}.experts.{name}.weight_global_scale", torch.ones(1)


def repacked(names, interleaved):
    """llm-compressor's fused form, with a divisor for each of an expert's gate and up."""

    def tensors(weights):
        roles = ("gate", "up"), ("down",)
        for name, (codes, scales), own in zip(names, joined(weights, interleaved), roles, strict=True):
            divisors = torch.stack([1 / weights[role].global_scale for role in own], 1)
            yield f"{BLOCK}.experts.{name}.weight_packed", codes
            yield f"{BLOCK}.experts.{name}.weight_scale", e4m3(scales)
            yield f"{BLOCK}.experts.{name}.weight_global_scale", divisors
            yield f"{BLOCK}.experts.{name}.input_global_scale", torch.ones_like(divisors)

    return tensors


def inkling(fields):
    def tensors(weights):
        for name, (codes, scales), role in zip(("w13", "w2"), joined(weights, True), ("up", "down"), strict=True):
            stem = f"model.llm.layers.0.mlp.experts.{name}_weight"
            yield stem, codes
            yield from ((stem + field, tensor) for field, tensor in fields(e4m3(scales), weights[role]).items())

    return tensors


def inkling_1(scales, q):
    extras = {".input_amax": torch.tensor([10.5]).bfloat16(), ".original_shape": torch.tensor(q.shape)}
    return {".scale": scales, ".scale2": q.global_scale, **extras}


def inkling_2(scales, q):
    return {"_scale": scales, "_amax": q.global_scale * 1536, "_outer_scale_denominator": torch.tensor([1536.0])}


def quark_nvfp4(q):
    return ENCODINGS["modelopt_nvfp4"](q) | {"input_scale_2": torch.tensor(2.0**-8)}


def ling(q):
    return {"weight": q.codes.view(torch.int8), "weight_scale_inv": q.scales}


# Its dialect, its global scales (None for MXFP4, and else those that are "own", "shared" by gate and up, or "one"),
# its tensors and its settings.
SPELLINGS = {
    "ling": ("Ling", None, apart(ling), method("fp8")),
    "quark mxfp4": ("Quark", None, apart(ENCODINGS["modelopt_mxfp4"]), method("quark")),
    "quark nvfp4": ("Quark", "own", apart(quark_nvfp4), method("quark")),
    "auto-round mxfp4": ("AutoRound", None, apart(ENCODINGS["ct_mxfp4"]), method("auto-round", data_type="mx_fp")),
    "auto-round nvfp4": ("AutoRound", "own", apart(ENCODINGS["ct_nvfp4"]), method("auto_round", data_type="nv_fp")),
    "mistral": ("compressed-tensors", "own", apart(ENCODINGS["ct_nvfp4"], prefix="layers.0", names=NUMBERED), {}),
    "kimi blocks": ("ModelOpt", None, apart(ENCODINGS["modelopt_mxfp4"], prefix=KIMI_BLOCK), {}),
    "projection first": ("ModelOpt", "own", projection_first, method("modelopt")),
    "stacked rows": ("compressed-tensors", "one", stacked_rows, {}),
    "repacked": ("compressed-tensors", "own", repacked(("gate_up_proj", "down_proj"), False), {}),
    "repacked inkling": ("compressed-tensors", "own", repacked(("w13_weight", "w2_weight"), True), {}),
    "inkling": ("Inkling", "shared", inkling(inkling_1), {}),
    "inkling 2": ("Inkling-2", "shared", inkling(inkling_2), method("modelopt")),
    "mlx mxfp4": ("MLX", None, mlx(f"{BLOCK}.switch_mlp"), MLX),
    "mlx nvfp4": ("MLX", "one", mlx("model.layers.0.experts.switch_glu"), MLX),
    "mlx global scale": ("MLX", "own", mlx(f"{BLOCK}.experts", global_scale=True), MLX),
}


def build(spelling):
    _, scales, tensors, settings = SPELLINGS[spelling]
    weights = quantized(random_stacks(inner=96), "nvfp4" if scales else "mxfp4")
    if scales:
        factors = {role: 2.0 ** -(torch.arange(3) + number + 8) for number, role in enumerate(weights)}
        factors |= {"shared": {"gate": factors["up"]}, "one": dict.fromkeys(weights, 1.0), "own": {}}[scales]
        weights = {role: nm.Fp4Tensor(q.codes, q.scales, factors[role]) for role, q in weights.items()}
    return weights, dict(tensors(weights)), config_for(weights, **settings)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_gives_the_same_layer_whole_and_in_shards(spelling, tmp_path):
    weights, tensors, config = build(spelling)
    layer = nm.load_experts(write(tmp_path, tensors, config), 0)
    assert_computes(layer, weights)
    for shard in ("tensor", 1, 2), ("expert", 1, 2):
        got, expected = nm.load_experts(tmp_path, 0, shard=shard), shard_experts(layer, shard)
        torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
    report = inspect_checkpoint(tmp_path)
    assert (report.problems, report.layers[0].dialect) == ([], SPELLINGS[spelling][0])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_missing_tensor_is_named_as_the_exporter_spells_it(spelling, tmp_path):
    _, tensors, config = build(spelling)
    for name in tensors:
        if not re.search(r"input_|original_shape|\.[02]\.(?!mlp|experts)", name):
            write(tmp_path, {key: tensor for key, tensor in tensors.items() if key != name}, config)
            with pytest.raises(nm.CheckpointError, match=rf": {re.escape(name)}: is missing"):
                nm.load_experts(tmp_path, 0)


@pytest.mark.parametrize(
    ("spelling", "scale"), [("inkling", 10.5 / 2688), ("quark nvfp4", 2.0**-8), ("repacked", 1.0)], ids=str
)
def test_input_scales_multiply(spelling, scale, tmp_path):
    _, tensors, config = build(spelling)
    state = nm.load_experts(write(tmp_path, tensors, config), 0, precision="w4a4").state_dict()
    assert {value for key in state if "input_scale" in key for value in state[key].tolist()} == {scale}


@pytest.mark.parametrize(("encoding", "field", "value"), [("modelopt", "", 1e-12), ("ct", "global_", 1e12)])
def test_an_input_scale_near_0_is_as_none(encoding, field, value, tmp_path):
    weights = quantized(random_stacks(), "nvfp4")
    plain = per_expert(weights, ENCODINGS[f"{encoding}_nvfp4"])
    scales = per_expert(weights, lambda _: {f"input_{field}scale": torch.tensor(value)})
    call = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)), torch.arange(3)[:, None], torch.ones(3, 1)
    with_them, without = (
        nm.load_experts(write(tmp_path, tensors, config_for(weights)), 0, precision="w4a4")(*call)
        for tensors in (plain | scales, plain)
    )
    assert torch.equal(with_them, without)


def test_mlx_names_an_ungated_layers_matrices_fc1_and_fc2(tmp_path):
    weights = quantized({role: stack for role, stack in random_stacks().items() if role != "gate"}, "mxfp4")
    tensors = mlx("backbone.layers.0.mixer.switch_mlp")(weights)
    tensors = {name.replace("up_proj", "fc1").replace("down_proj", "fc2"): each for name, each in tensors.items()}
    write(tmp_path, tensors, config_for(weights, "nemotron_h", **MLX))
    assert_computes(nm.load_experts(tmp_path, 0), weights, activation="relu2")


def test_square_stacks_with_gate_and_up_apart_are_not_transposed(tmp_path):
    stacks = random_stacks(inner=64)
    tensors = {f"model.layers.0.feed_forward.experts.{role}_proj.weight": stack for role, stack in stacks.items()}
    write(tmp_path, tensors, config_for(stacks, "llama4", "intermediate_size"))
    assert_computes(nm.load_experts(tmp_path, 0, quantize="nvfp4"), quantized(stacks, "nvfp4"), weight_on_input=True)


@pytest.mark.parametrize(
    ("spelling", "settings", "cause"),
    [
        ("auto-round mxfp4", {"data_type": "mx_int4"}, "data_type 'mx_int4'"),
        ("auto-round mxfp4", {"extra_config": {".*experts.*": {"data_type": "mx_int"}}}, "data_type 'mx_int'"),
        ("auto-round mxfp4", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("quark mxfp4", {"algo_config": [{"name": "rotation", "r1": True, "r4": True}]}, "r4"),
        ("quark mxfp4", {"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}, "online_r1_rotation"),
    ],
)
def test_settings_that_give_the_same_tensors_another_meaning_are_refused(spelling, settings, cause, tmp_path):
    _, tensors, config = build(spelling)
    config["quantization_config"] = config["quantization_config"] | settings
    with pytest.raises(nm.CheckpointError, match=f"config.json has {cause}"):
        nm.load_experts(write(tmp_path, tensors, config), 0)


def test_rotations_that_are_folded_into_the_weights_are_no_obstacle(tmp_path):
    weights, tensors, config = build("quark mxfp4")
    rotation = {"name": "rotation", "r1": True, "r2": True, "r4": False, "online_r1_rotation": None}
    write(tmp_path, tensors, config | method("quark", algo_config=[rotation]))
    assert_computes(nm.load_experts(tmp_path, 0), weights)


def test_mlx_affine_experts_are_refused_by_name(tmp_path):
    _, tensors, config = build("mlx mxfp4")
    tensors |= {f"{BLOCK}.switch_mlp.down_proj.{field}": torch.ones(3, 64, 3) for field in ("scales", "biases")}
    with pytest.raises(nm.CheckpointError, match=r"down_proj\.biases: these are MLX's affine integers"):
        nm.load_experts(write(tmp_path, tensors, config), 0)

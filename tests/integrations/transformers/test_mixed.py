"""Checkpoints that leave some layers' experts in FP8 or wider."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import nibblemoe as nm
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import assert_reproduces, assert_resembles, changed, expected, logits
from tests.parallel.ranks import forms, on_ranks

NAMES = ["ct_nvfp4a16_mixtral_unfused", "ct_nvfp4a16_llama4", "modelopt_nvfp4a16_granitemoe", "gptoss_mxfp4"]


def recorded(name):
    return load_file(MODELS / name / "expected.safetensors")


def with_one_layer_expanded(name, folder, fp8=False):
    """The same values, so the exporter's logits still hold. In FP8, the codes are E2M1's under each block's scale."""
    index = int(recorded(name)["layer"])
    stored, stacks = nm.load_experts(MODELS / name, index).state_dict(), {}
    with changed(name, folder) as (tensors, config):
        old = [key for key in tensors if f".layers.{index}." in key and ".experts." in key]
        path = old[0].partition(".experts.")[0] + ".experts"
        for key in old:
            del tensors[key]
        for role in "gate", "up", "down":
            stack = nm.Fp4Tensor(*(stored[f"{role}.{field}"] for field in ("codes", "scales", "global_scale")))
            stacks[role] = stack.dequantize()
            for expert, matrix in enumerate(stacks[role]):
                fields = {"weight": matrix}
                if fp8:
                    scales = stack.scales[expert].float() * stack.global_scale[expert]
                    block = matrix.shape[1] // scales.shape[1]
                    codes = (matrix / scales.repeat_interleave(block, 1)).nan_to_num(0).to(torch.float8_e4m3fn)
                    fields = {"weight": codes, "weight_scale_inv": scales}
                    config["quantization_config"]["weight_block_size"] = [1, block]
                if f"{role}.bias" in stored:
                    fields["bias"] = stored[f"{role}.bias"][expert]
                tensors |= {f"{path}.{expert}.{role}_proj.{field}": tensor for field, tensor in fields.items()}
    return stacks, stored


def load(folder, **options):
    return nm.load_model(folder, dtype=torch.float32, **options)


def unpacked(model):
    ((path, module),) = [(p, m) for p, m in model.named_modules() if p.endswith("experts") and _is_unpacked(m)]
    return path, module


def _is_unpacked(module):
    return hasattr(module, "packed") and module.packed.format in ("fp8", "f32")


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_as_stored_and_is_saved_so(name, fp8, tmp_path):
    with_one_layer_expanded(name, tmp_path, fp8)
    record, model = recorded(name), load(tmp_path)
    layer = nm.load_experts(tmp_path, int(record["layer"]))
    assert layer.format == unpacked(model)[1].packed.format == ("fp8" if fp8 else "f32")
    out = layer(record["moe_x"], record["moe_topk_ids"], record["moe_topk_weights"])
    torch.testing.assert_close(out, record["moe_out"], rtol=1e-4, atol=1e-5)
    assert_reproduces(model, name)
    assert_reproduces(pickle.loads(pickle.dumps(model)), name)
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert unpacked(again)[1].packed.format == layer.format
    assert_reproduces(again, name)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_with_transformers_own_parameters_loads(name, tmp_path):
    """As 0.1.0 wrote them."""
    stacks, stored = with_one_layer_expanded(name, tmp_path)
    model = load(tmp_path)
    path, module = unpacked(model)
    state = {key: each for key, each in model.state_dict().items() if not key.startswith(f"{path}.packed.")}
    if name == "gptoss_mxfp4":
        own = {"gate_up_proj": torch.stack([stacks["gate"], stacks["up"]], 2).flatten(1, 2).mT}
        own["gate_up_proj_bias"] = torch.stack([stored["gate.bias"], stored["up.bias"]], 2).flatten(1)
        own |= {"down_proj": stacks["down"].mT, "down_proj_bias": stored["down.bias"]}
    else:
        own = {"gate_up_proj": torch.cat([stacks["gate"], stacks["up"]], 1), "down_proj": stacks["down"]}
        own = {key: stack.mT if "llama4" in name else stack for key, stack in own.items()}
    for buffer in module.buffers():
        buffer.zero_()
    model.load_state_dict(state | {f"{path}.{key}": stack for key, stack in own.items()})
    assert_reproduces(model, name)


def test_it_is_sharded_like_the_other_layers(tmp_path):
    with_one_layer_expanded("gptoss_mxfp4", tmp_path, fp8=True)
    on_ranks(2, _sharded, tmp_path)


def _sharded(rank, size, folder):
    tokens, wanted = expected("gptoss_mxfp4")
    whole = unpacked(load(folder))[1].packed.up_weights.numel()
    for split, shard, _ in forms(rank, size).values():
        for loaded in shard, None:
            model = split(load(folder, shard=loaded))
            assert unpacked(model)[1].packed.shard.local.up_weights.numel() < whole
            assert (logits(model, tokens) - wanted).abs().max() < 1e-4


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    with_one_layer_expanded(NAMES[0], tmp_path, fp8=True)
    with changed(tmp_path, tmp_path / "bad") as (tensors, _):
        codes = (key for key, each in tensors.items() if key.endswith("weight") and each.dtype == torch.float8_e4m3fn)
        name = next(key for key in codes if ".experts.1." in key)
        tensors[name] = tensors[name].clone()
        tensors[name].view(torch.uint8)[3, 5] = 0xFF
    with pytest.raises(nm.CheckpointError, match=f"{name}: holds NaN"):
        load(tmp_path / "bad")


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("experts_device", [None, "cpu"])
def test_on_a_gpu_and_offloaded(fp8, experts_device, tmp_path):
    with_one_layer_expanded("gptoss_mxfp4", tmp_path, fp8)
    model = nm.load_model(tmp_path, "cuda", experts_device=experts_device)
    assert unpacked(model)[1].packed.device.type == (experts_device or "cuda")
    tokens, wanted = expected("gptoss_mxfp4")
    assert_resembles(logits(model, tokens), wanted)

"""Records the release that `import nibblemoe` finds, in the folder of its version beside this file.

    python -m tests.released.record

Run it under each transformers that the tests use, the oldest first. It adds what is missing and changes no file.

interface.json       what `interface.describe` gives
tensors.pt           pickled `Fp4Tensor`s, with their values
layers.pt            pickled layers and shards, each with its state dict, properties, op text and a call's result
sources/             16-bit models of one layer
checkpoints/         what `nibblemoe quantize` makes of those, with their options and logits in checkpoints.pt

These hold transformers' names and objects, so there is one of each for each of its versions:

fixtures-V.json      for each of the exporters' models, its state dict's layout and what `save_pretrained` writes
models-V.pt          pickled whole models
"""

import copy
import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import nibblemoe as nm
from tests.released import interface, observe

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_SIZES |= {"num_experts_per_tok": 2}  # all of them, so that no near-tie in a router depends on the processor
_FAMILIES = {
    "deepseek_v3": _SIZES
    | {"n_routed_experts": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "gpt_oss": _SIZES | {"num_local_experts": 2, "head_dim": 16},
    "llama4_text": _SIZES | {"num_local_experts": 2, "head_dim": 16, "intermediate_size_mlp": 32},
    "qwen3_vl_moe": {
        "text_config": _SIZES | {"num_experts": 2, "moe_intermediate_size": 32, "head_dim": 16},
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []},
    },
}
_ERGO = {"num_experts": 2, "moe_intermediate_size": 32, "shared_intermediate_size": 32, "num_dense_blocks": 0}
# Each dialect's layouts, in each format: the source, and the options of `nibblemoe quantize`.
_CHECKPOINTS = {
    "modelopt_nvfp4": ("deepseek_v3", "--shared-experts"),
    "modelopt_mxfp4": ("deepseek_v3", "--format mxfp4 --attention --method nearest"),
    "modelopt_nvfp4_fused": ("llama4_text", "--method nearest"),
    "modelopt_nvfp4_fused_biased": ("gpt_oss", ""),
    "gpt_oss_mxfp4": ("gpt_oss", "--format mxfp4"),
    "ct_nvfp4": ("deepseek_v3", "--dialect compressed-tensors --attention --shared-experts"),
    "ct_mxfp4": ("qwen3_vl_moe", "--dialect compressed-tensors --format mxfp4"),
}
_PART = ["num_experts", "hidden_size", "inner_size", "format", "activation", "limit", "weight_on_input", "precision"]
_PART += ["batch_invariant", "device"]
_LINEAR = ["in_features", "out_features", "format", "precision", "input_scale", "device"]
_ATTRIBUTES = {
    "Fp4Experts": [*_PART, "input_scales", "total_experts"],
    "ExpertsShard": [*_PART, "expert_range", "inner_range", "local"],
    "Fp4Linear": _LINEAR,
    "Fp4GroupedLinear": [*_LINEAR, "num_groups"],
}


def weight(*shape, format="nvfp4"):
    return nm.quantize(torch.randn(shape) * shape[-1] ** -0.5, format)


def tensors():
    made = {"nvfp4": weight(2, 4, 32), "mxfp4": weight(4, 32, format="mxfp4")}
    return {name: {"tensor": tensor, "values": tensor.dequantize()} for name, tensor in made.items()}


def experts(format="nvfp4", gated=True, biased=False, **options):
    gate, up, down = (
        weight(3, 64, 32, format=format),
        weight(3, 64, 32, format=format),
        weight(3, 32, 64, format=format),
    )
    if biased:
        options |= {"gate_bias": torch.randn(3, 64), "up_bias": torch.randn(3, 64), "down_bias": torch.randn(3, 32)}
    return nm.Fp4Experts(gate if gated else None, up, down, **options)


def layers():
    routed = torch.randn(3, 32), torch.tensor([[0, 2], [1, 0], [2, -1]]), torch.rand(3, 2)
    scales = {"gate_input_scale": 0.002, "up_input_scale": 0.003, "down_input_scale": torch.tensor([0.004, 0, 0.005])}
    biased = experts("mxfp4", biased=True, activation="swiglu_oai", limit=1.5, alpha=1.2)
    made = {
        "experts": (experts(), routed),
        "experts_biased": (biased, routed),
        "experts_w4a4": (experts(precision="w4a4", portable=True, **scales), routed),
        "experts_w4a8": (experts(precision="w4a8", activation="gelu", batch_invariant=True, total_experts=8), routed),
        "experts_ungated": (experts(gated=False, activation="relu2", weight_on_input=True), routed),
        "linear": (nm.Fp4Linear(weight(5, 32, format="mxfp4")), routed[:1]),
        "linear_w4a4": (nm.Fp4Linear(weight(5, 32), torch.randn(5), precision="w4a4", input_scale=0.002), routed[:1]),
        "grouped_linear": (nm.Fp4GroupedLinear(weight(3, 5, 32), torch.randn(3, 5), portable=True), routed[:1]),
        "expert_shard": (nm.parallel.shard_experts(experts(), ("expert", 1, 2)), routed),
        "mixed_shard": (nm.parallel.shard_experts(biased, [("expert", 0, 2), ("tensor", 1, 2)]), routed),
        "empty_shard": (nm.parallel.shard_experts(biased, ("expert", 3, 4)), routed),
    }
    return {name: layer_facts(layer, call) for name, (layer, call) in made.items()}


def layer_facts(layer, call):
    facts = {"layer": layer, "state": layer.state_dict(), "call": call, "out": layer(*call)}
    facts["attributes"] = observe.attributes(layer, _ATTRIBUTES[type(layer).__name__])
    if facts["state"]:
        _, arguments, at = observe.op_call(layer, call)
        facts["text"] = arguments[at]
    return facts


def write_source(config, folder):
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            parameter.normal_(std=32**-0.5)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)


def sources(folder):
    for family, fields in _FAMILIES.items():
        write_source(transformers.CONFIG_MAPPING[family](**copy.deepcopy(fields)), folder / family)


def checkpoints(folder):
    for name, (family, options) in _CHECKPOINTS.items():
        observe.quantize(Path("sources", family), folder / name, options)


def checkpoint_facts():
    return {
        name: {
            "source": family,
            "options": options,
            "logits": observe.logits(nm.load_model(f"checkpoints/{name}", dtype=torch.float32)),
        }
        for name, (family, options) in _CHECKPOINTS.items()
    }


def fixtures():
    return {name: observe.fixture_facts(name, Path("saved", name)) for name in sorted(os.listdir(observe.FIXTURES))}


def with_fp8_attention(checkpoint, folder):
    stored = load_file(shutil.copytree(checkpoint, folder) / "model.safetensors")
    module = "model.layers.0.self_attn.o_proj"
    stored[f"{module}.weight"] = (stored[f"{module}.weight"] * 256).to(torch.float8_e4m3fn)
    stored[f"{module}.weight_scale"], stored[f"{module}.input_scale"] = torch.tensor(1 / 256), torch.tensor(0.5)
    save_file(stored, folder / "model.safetensors")
    return folder


def models():
    """Between them they hold every class that `load_model` puts into a model."""
    mixed = with_fp8_attention("checkpoints/modelopt_nvfp4", Path("mixed"))
    made = {
        "mixed": nm.load_model(mixed),
        "llama4_offloaded": nm.load_model(
            "checkpoints/modelopt_nvfp4_fused", dtype=torch.float32, experts_device="cpu"
        ),
        "multimodal": nm.load_model("checkpoints/ct_mxfp4", dtype=torch.float32),
    }
    if "ergo" in transformers.CONFIG_MAPPING:  # which has a norm after each expert
        write_source(transformers.CONFIG_MAPPING["ergo"](**_SIZES, **_ERGO), Path("ergo"))
        made["normed"] = nm.load_model("ergo", dtype=torch.float32, quantize="nvfp4")
    facts = {name: model_facts(model, Path("saved", name)) for name, model in made.items()}
    return facts | {"shard": model_facts(nm.load_model("checkpoints/gpt_oss_mxfp4", shard=("expert", 1, 2)))}


def model_facts(model, folder=None):
    facts = {
        "model": model,
        "state": observe.tensor_digests(model.state_dict()),
        "skipped": dict(model.skipped_tensors),
    }
    if folder:  # a rank's share can neither run nor be saved
        facts |= {"logits": observe.logits(model), "saved": observe.saved_digests(copy.deepcopy(model), folder)}
    return facts


def as_json(make):
    def write(path):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in make().items())
        path.write_text(f"{{\n{lines}\n}}\n")

    return write


def as_pickle(make):
    return lambda path: torch.save(make(), path)


def main():
    release = observe.HERE / nm.__version__
    release.mkdir(exist_ok=True)
    writers = {
        "interface.json": as_json(interface.describe),
        "tensors.pt": as_pickle(tensors),
        "layers.pt": as_pickle(layers),
        "sources": sources,
        "checkpoints": checkpoints,
        "checkpoints.pt": as_pickle(checkpoint_facts),
        f"fixtures-{transformers.__version__}.json": as_json(fixtures),
        f"models-{transformers.__version__}.pt": as_pickle(models),
    }
    # A model remembers the path that it came from, so paths are relative. A file appears only once it is whole.
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(release, scratch, dirs_exist_ok=True)):
        for name, write in writers.items():
            if not os.path.exists(name):
                torch.manual_seed(0)
                write(Path(name))
                (shutil.copytree if os.path.isdir(name) else shutil.copyfile)(name, release / name)
                print(release / name)


if __name__ == "__main__":
    main()

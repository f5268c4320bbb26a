"""Small models whose weights FP4 and FP8 hold exactly, and what vLLM's own loader makes of our files of them."""

import json
import re
import sys
from contextlib import ExitStack
from unittest.mock import MagicMock, patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from nibblemoe.integrations.vllm import configs
from tests.integrations.vllm.real import engine

_SIZES = {
    **{"vocab_size": 128, "hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128},
    **{"num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
_LOCAL = {"num_local_experts": 4}
_GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4},
    "mixtral": _LOCAL,
    "minimax_m2": _LOCAL | {"rotary_dim": 128, "scoring_func": "sigmoid", "use_routing_bias": True},
    "phimoe": _LOCAL | {"architectures": ["PhiMoEForCausalLM"]},
    "granitemoe": _LOCAL | {"tie_word_embeddings": True},
    "deepseek_v3": _GROUPED
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "head_dim": 64, "topk_method": "noaux_tc"}
    | {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "nemotron_h": _GROUPED
    | {"hybrid_override_pattern": "*E", "num_hidden_layers": 2, "moe_shared_expert_intermediate_size": 128},
    "llama4_text": _LOCAL | {"num_experts_per_tok": 1, "intermediate_size_mlp": 128},
    "gpt_oss": _LOCAL,
}
_EXACT = torch.tensor([-6, -3, -1.5, 1.5, 3, 6]) / 256
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PROJECTION = re.compile(r".*(?:_proj|_mqa|\.w[123])\.weight")


def original(family, folder, layers=1, **options):
    """Saves the model in bfloat16. Neighbouring blocks differ in size, so that a misplaced scale shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | {"num_hidden_layers": layers} | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.shape[-1] % 32 == 0:
            sizes = 2 ** torch.randint(3, (*parameter.shape[:-1], parameter.shape[-1] // 32)).repeat_interleave(32, -1)
            turned = parameter.ndim == 3 and family in ("llama4_text", "gpt_oss")
            parameter.copy_(_EXACT[torch.randint(len(_EXACT), parameter.shape)] * (1 if turned else sizes))
    model.save_pretrained(folder, **options)
    with_published_settings(folder, family)
    return model


def with_published_settings(folder, family):
    """vLLM knows Phi-MoE only by its own spelling of the class."""
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = FAMILIES[family].get("architectures", config["architectures"])
    (folder / "config.json").write_text(json.dumps(config))


def to_fp8(folder, block):
    """Every projection in place, with the same values. `block` has 0 for all the rows or all the columns."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if _PROJECTION.fullmatch(name)]:
        shape = tensors[name].shape
        scales = 2.0 ** -torch.randint(
            4, 9, [-(-size // (each or size)) for size, each in zip(shape, block, strict=True)]
        )
        codes = tensors[name] / _spread(scales, shape, [each or size for size, each in zip(shape, block, strict=True)])
        tensors[name] = codes.to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales.to(torch.float8_e8m0fnu) if block == (1, 32) else scales
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block if all(block) else None}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _spread(scales, shape, block):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def loaded(folder):
    """The model as vLLM's loader leaves it, with its own methods but no kernels. What it does not fill is NaN."""
    with engine.worker(folder) as config, engine.ungated_allowed(), ExitStack() as patches:
        patches.enter_context(patch.object(configs, "method_in_place_of", lambda stock, layer: stock))
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.model_executor.layers.quantization."):
                for chooser in filter(
                    re.compile(r"init_\w+_linear_kernel|select_(mx)?fp8_moe_backend").fullmatch, list(vars(module))
                ):
                    chosen = (MagicMock(), MagicMock()) if "moe" in chooser else MagicMock()
                    patches.enter_context(patch.object(module, chooser, MagicMock(return_value=chosen)))
        with set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.view(-1).view(torch.uint8).fill_(255)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def _values(module, stem=""):
    """One of a module's matrices, or stacks of them, decoded from the formats' definitions."""

    def field(*names):
        return next((each.data for name in names if (each := getattr(module, stem + name, None)) is not None), None)

    weight, scales = field("weight_packed", "weight"), field("weight_scale", "weight_scale_inv")
    if scales is None:
        return weight.float()
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if weight.dtype == torch.float8_e4m3fn:
        scales = scales[:, 0, :, 0] if scales.ndim == 4 else scales[:, None] if scales.ndim == 1 else scales
        block = [
            size // count if size % count == 0 else 128
            for size, count in zip(weight.shape[-2:], scales.shape[-2:], strict=True)
        ]
        return weight.float() * _spread(scales, weight.shape, block)
    values = _E2M1[torch.stack([weight & 15, weight >> 4], -1).flatten(-2).long()]
    values *= scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
    factor, divisor = field("weight_scale_2"), field("weight_global_scale")
    if factor is None and divisor is None:
        return values
    factor = (1 / divisor if factor is None else factor).reshape(*values.shape[:-2], -1)
    assert factor.isfinite().all(), "a global scale was not loaded"
    return values * factor[..., :1, None]  # vLLM keeps one for matrices that it joins


def assert_same_weights(theirs, source):
    """Each layer's experts are in their places, and every row of every other matrix is somewhere in vLLM's model."""
    routed = [module for module in theirs.modules() if isinstance(module, RoutedExperts)]
    own = [module for name, module in source.named_modules() if name.endswith(".experts")]
    for got, wanted in zip(routed, own, strict=True):
        turned = source.config.model_type in ("llama4_text", "gpt_oss")
        for stem, stack in ("w13_", getattr(wanted, "gate_up_proj", None)), ("w2_", wanted.down_proj):
            stack = (wanted.up_proj if stack is None else stack).float()
            stack = stack.mT if turned else stack
            values = _values(got, stem)[:, : stack.shape[1], : stack.shape[2]]  # vLLM may pad them
            torch.testing.assert_close(values, stack, rtol=1e-5, atol=0)
    dense = [
        each
        for each in theirs.modules()
        if any(getattr(getattr(each, name, None), "ndim", 0) == 2 for name in ("weight", "weight_packed"))
    ]
    rows = {row for module in dense for row in _rows(_values(module))}
    for name, parameter in source.named_parameters():
        if parameter.ndim == 2 and name.endswith(".weight"):
            assert rows.issuperset(_rows(parameter)), f"{name} is not among vLLM's weights"


def _rows(matrix):
    return [row.tobytes() for row in matrix.bfloat16().float().numpy()]

"""For tests of `generate`: on a GPU in bfloat16, or else in float32, on the CPU or in Triton's interpreter."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

import nibblemoe as nm
from nibblemoe.integrations.transformers.linears import QuantizedLinear
from tests.integrations.transformers.builders import small_model

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
where_it_runs = pytest.mark.usefixtures("interpreted") if INTERPRETED else pytest.mark.gpu  # the GPU's code
on_any_device = where_it_runs if INTERPRETED or ON_GPU else []

_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 16, "linear_num_key_heads": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
# Between them, every feature of the fused step.
FUSED = {
    "qwen3_moe": {"head_dim": 32, "mlp_only_layers": [0], "rope_parameters": _YARN, "max_position_embeddings": 256},
    "gpt_oss": {"head_dim": 16, "sliding_window": 5},
    "qwen3_5_moe": {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], **_DELTA},
    "glm4_moe": {"head_dim": 48, "attention_bias": True, "use_qk_norm": True, "n_routed_experts": 8, "n_group": 4},
    "minimax_m2": {"head_dim": 32, "num_attention_heads": 6},
    "mixtral": {"sliding_window": 7, "num_attention_heads": 20, "num_key_value_heads": 1, "head_dim": 16},
    "olmoe": {"num_key_value_heads": 4},
    "granitemoe": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    "qwen2_moe": {},
}
FUSED["glm4_moe"] |= {"topk_group": 2, "routed_scaling_factor": 2.0}
FUSED["granitemoe"] |= {"attention_multiplier": 0.1}


def saved(family, folder, **changes):
    """Its norms, sinks and routing biases are random too."""
    if family in FUSED:
        changes = _GROUPED | FUSED[family] | changes
    model = small_model(f"{family}_text" if family == "qwen3_5_moe" else family, **{"num_hidden_layers": 2} | changes)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and ("norm" in name or "sinks" in name or "correction" in name):
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor.uniform_(-5, 0)  # a state that lasts for many tokens
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    return folder


def load(folder, dtype=DTYPE, **options):
    return nm.load_model(folder, DEVICE, dtype, quantize="mxfp4", **options)


def padded(*lengths, seed=0):
    """Arguments of `generate`: prompts of these lengths, padded on the left."""
    tokens = torch.randint(3, 90, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": (tokens * mask).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def generate(model, given, steps, **options):
    options = {"do_sample": False, "min_new_tokens": steps, "output_logits": True} | options
    return model.generate(**given, max_new_tokens=steps, return_dict_in_generate=True, **options)


def cache_of(output):
    """As an argument of `generate`."""
    return {name: output[name] for name in ("cache", "past_key_values") if name in output}


def own_loop(model, given, steps, **options):
    """transformers' loop on the same model."""
    return generate(model, given, steps, custom_generate=GenerationMixin._sample, **options)


def plain(folder, model):
    """transformers' own model in float32 and in DTYPE, with the dense weights as `model` has rounded them."""
    both = [
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(DEVICE)
        for dtype in (torch.float32, DTYPE)
    ]
    for name, module in model.named_modules():
        for each in both if isinstance(module, QuantizedLinear) else ():
            each.get_submodule(name).weight.data.copy_(module.matrix().dequantize())
    return [each.requires_grad_(False) for each in both]


def errors(given, output, exact, rounded):
    """For each new token, how far our logits are from the `exact` model's, and how far the `rounded` one's are."""
    count, mask = len(output.logits), given["attention_mask"]
    mask = torch.cat([mask, mask.new_ones(len(mask), count - 1)], 1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    right, theirs = (each(output.sequences[:, :-1], **inputs).logits[:, -count:].float() for each in (exact, rounded))
    return [(got - right).norm(dim=-1) / right.norm(dim=-1) for got in (torch.stack(output.logits, 1), theirs)]


def assert_as_close(ours, theirs):
    """On a GPU, by each sequence's median token, since a near-tie in a router may change any one."""
    if not ON_GPU:
        assert ours.max() < 1e-4
    else:
        assert ours.isfinite().all()
        assert (ours.median(1).values <= 1.5 * theirs.median(1).values).all(), (ours.median(1), theirs.median(1))

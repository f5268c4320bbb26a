"""Drives vLLM as one of its workers does, as far as that goes without its kernels."""

import gc
import ipaddress
import json
import os
import shutil
import sys
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's CPU worker starts with this, to do without torch.accelerator
from safetensors.torch import load_file
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel, register_linear_kernel
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEFactory, MoERunner
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

TENSOR_PARALLEL = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MODELS = Path(__file__).parents[3] / "fixtures" / "models"
_MODULES = {
    "DeepseekV3ForCausalLM": "deepseek_v2",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteMoeForCausalLM": "granitemoe",
    "Llama4ForCausalLM": "llama4",
    "MiniMaxM2ForCausalLM": "minimax_m2",
    "MixtralForCausalLM": "mixtral",
    "NemotronHForCausalLM": "nemotron_h",
    "PhiMoEForCausalLM": "phimoe",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def join(rank, size, store):
    """Make this process one rank of a world."""
    sys.addaudithook(_only_loopback)
    os.environ["RANK"] = str(rank)
    # Dense NVFP4 layers have no kernel on a CPU, so they get vLLM's own emulation.
    register_linear_kernel(EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    for name, module in _MODULES.items():  # or vLLM would start a process to inspect each
        ModelRegistry.register_model(name, getattr(import_module(f"vllm.model_executor.models.{module}"), name))
    distributed.init_distributed_environment(size, rank, f"file://{store}", rank, "gloo", timedelta(minutes=3))
    gc.freeze()  # vLLM collects twice for each model, and its own modules take a second to go through


def _only_loopback(event, arguments):
    if event == "socket.connect" and isinstance(address := arguments[1], tuple):
        assert ipaddress.ip_address(address[0]).is_loopback, f"a test would reach {address[0]}"


def checkpoint(name, folder, **changes):
    """A copy of a fixture without its expected outputs, which vLLM would read as weights. `changes` edit its config."""
    copy = Path(shutil.copytree(MODELS / name, folder / name, ignore=shutil.ignore_patterns("expected.*")))
    config = json.loads((copy / "config.json").read_text())
    if config["model_type"] == "deepseek_v3":
        config["topk_method"] = "noaux_tc"  # published files say so and vLLM needs it; transformers does not write it
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


@contextmanager
def worker(folder, **arguments):
    """The config that `vllm serve` would make of these arguments, with its process groups started."""
    defaults = {"dtype": "bfloat16", "max_model_len": 64, "skip_tokenizer_init": True, "enforce_eager": True}
    defaults["distributed_executor_backend"] = "external_launcher"  # the ranks are running already
    config = EngineArgs(str(folder), **defaults | arguments).create_engine_config()
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()


@contextmanager
def ungated_allowed():
    """vLLM describes experts without a gate only on platforms where it has a kernel for them."""
    check = FusedMoEConfig.__post_init__.__code__
    with patch.object(type(current_platform), "is_xpu", lambda self: sys._getframe(1).f_code is check):
        yield


def load(config):
    """The whole model, built and filled by vLLM, and its first layer of experts."""
    if config.model_config.quantization == "modelopt_fp4" and config.model_config.architecture == "Llama4ForCausalLM":
        model = _load_modelopt_llama4(config)
    else:
        with ungated_allowed():
            model = get_model(vllm_config=config)
    return model, next(module for module in model.modules() if isinstance(module, MoERunner))


def _load_modelopt_llama4(config):
    """Only vLLM's multimodal Llama-4 class knows these scales' names, and it needs torchvision. Like that class, this
    renames them, spreads the single numbers over all experts, and gives the text model the rest in two passes.
    """
    with set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    plain, block_scales = {}, {}
    for name, tensor in load_file(Path(config.model_config.model) / "model.safetensors").items():
        renamed = name.replace("experts.gate_up_proj_", "experts.w13_").replace("experts.down_proj_", "experts.w2_")
        if renamed == name:
            plain[name] = tensor
        elif tensor.ndim:
            block_scales[renamed.replace(".experts.", ".experts.routed_experts.")] = tensor
        else:
            model.get_parameter(renamed.replace(".experts.", ".experts.routed_experts.")).data.fill_(tensor)
    for tensors in plain, block_scales:
        model.load_weights(tensors.items())
    process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return model


def build(config, tensors=None, **layer):
    """One layer from vLLM's factory, filled by its loader from tensors named as in "3.up_proj.weight"."""
    with ungated_allowed(), set_default_torch_dtype(config.model_config.dtype):
        runner = FusedMoEFactory(quant_config=config.quant_config, prefix="model.layers.9.mlp.experts", **layer)
    if tensors is not None:
        fill(config, runner, tensors)
    return runner


def fill(config, runner, tensors):
    list(runner.load_weights(tensors.items()))
    process_weights_after_loading(runner, config.model_config, torch.device("cpu"))


@torch.inference_mode()
def routed_sum(runner, x, ids, weights):
    """What this rank's experts give, in x's dtype, before vLLM adds anything to it."""
    runner.routed_experts.quant_method._routes = False
    return runner.routed_experts.forward_modular(x, weights, ids.int())


@torch.inference_mode()
def forward(config, runner, x, ids, weights):
    """vLLM's whole layer on a given routing: shared experts, scaling, and the sum over ranks."""
    routing = weights / runner.routed_scaling_factor, ids
    runner.router = CustomRoutingRouter(ids.shape[1], runner.moe_config.num_experts, lambda **_: routing)
    runner.routed_experts.quant_method._routes = False  # as if it had been built with that router
    x = x.to(config.model_config.dtype)
    ranks = config.parallel_config
    parts = x.tensor_split(ranks.data_parallel_size)  # each data-parallel rank brings its own tokens
    x, counts = parts[ranks.data_parallel_rank], torch.tensor([len(part) for part in parts])
    with set_forward_context(None, config, len(x), counts):
        return runner(x, x.new_zeros(len(x), runner.moe_config.num_experts))


def held_bytes(runner):
    layer = runner.routed_experts
    tensors = [*layer.parameters(), *layer.buffers()]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def observe(config, runner, x, ids, weights):
    """What the tests look at on each rank."""
    shared = forward(config, runner, x, torch.full_like(ids, -1), weights)
    return {
        "routed": routed_sum(runner, x, ids, weights),
        "whole": forward(config, runner, x, ids, weights),
        "shared": shared,
        "bytes": held_bytes(runner),
    }


def run_model(folder, call, **arguments):
    with worker(folder, **arguments) as config:
        return observe(config, load(config)[1], *call)


def run_layer(folder, tensors, layer, call, **arguments):
    with worker(folder, **arguments) as config:
        return observe(config, build(config, tensors, **layer), *call)


def refusal(folder, layer, **arguments):
    """Why the layer cannot be built."""
    with worker(folder, **arguments) as config, pytest.raises(NotImplementedError) as caught:
        build(config, **layer)
    return str(caught.value)

"""How the plug-in enters vLLM, and what it leaves alone."""

import json
import logging
import os
import pickle
import subprocess
import sys
from importlib import metadata

import pytest
from vllm import envs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts, UnquantizedFusedMoEMethod
from vllm.plugins import load_general_plugins
from vllm.ray.ray_env import get_env_vars_to_copy

from nibblemoe.integrations.vllm import register, settings, versions
from tests.integrations.vllm.real import engine

LAYER = {"num_experts": 4, "top_k": 2, "hidden_size": 64, "intermediate_size": 64}


def test_this_is_the_version_that_the_plugin_calls_tested():
    assert metadata.version("vllm") == settings.TESTED_VERSION


def test_a_later_version_with_the_same_interface_passes_with_a_warning():
    with pytest.warns(UserWarning, match=r"this is vLLM 0\.99\.0: compare"):
        versions.check_version("0.99.0")


@pytest.mark.parametrize(
    ("owner", "name", "value", "fault"),
    [
        (
            FusedMoEMethodBase,
            "apply",
            lambda self, layer, x, ids, weights: x,
            r"apply takes \(layer, x, ids, weights\)",
        ),
        (RoutedExperts, "__init__", lambda self, swiglu_gamma: None, "would ignore: swiglu_gamma"),
        (RoutedExperts, "__init__", lambda self: None, "no longer have apply_router_weight_on_input"),
        (fused_moe, "RoutedExperts", None, "lacks what the plug-in builds on: .*weight_loader"),
    ],
)
def test_a_later_version_with_another_is_refused_by_name(owner, name, value, fault, monkeypatch):
    assert not list(versions.interface_faults())
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(RuntimeError, match=fault):
        versions.check_version("0.99.0")


def test_without_the_variable_vllm_finds_the_plugin_and_keeps_its_own_classes():
    code = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
print(*[name for name in sys.modules if name.startswith("nibblemoe.integrations.vllm")], file=sys.stderr)
"""
    environment = {name: value for name, value in os.environ.items() if name != settings.SWITCH}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    imported = set(done.stderr.splitlines()[-1].split())
    assert imported == {"nibblemoe.integrations.vllm", "nibblemoe.integrations.vllm.settings"}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("modelopt_nvfp4_mixtral", "modelopt_fp4"),
        ("modelopt_mixed_deepseek_v3", "modelopt_mixed"),
        ("ct_nvfp4_qwen3_moe", "compressed-tensors"),
        ("gptoss_mxfp4", "gpt_oss_mxfp4"),
    ],
)
def test_a_config_keeps_its_name_and_can_travel_to_a_worker(name, method, one_rank, tmp_path):
    load_general_plugins()
    register()  # a second time, as vLLM may
    with engine.worker(engine.checkpoint(name, tmp_path)) as config:
        sent = pickle.loads(pickle.dumps(config.quant_config))
    assert type(sent) is type(config.quant_config)
    assert type(sent).__name__.startswith("Nibblemoe")
    assert config.model_config.quantization == sent.get_name() == method


def test_the_variables_reach_ray_workers_and_the_key_of_compiled_graphs():
    load_general_plugins()
    assert {settings.SWITCH, settings.PRECISION} <= get_env_vars_to_copy()
    assert envs.compile_factors()[settings.SWITCH] == "1"


def test_a_layer_that_is_not_fp4_is_left_to_vllm_with_a_warning(one_rank, tmp_path, caplog, monkeypatch):
    name = "ct_nvfp4a16_mixtral_unfused"
    quantization = json.loads((engine.MODELS / name / "config.json").read_text())["quantization_config"]
    quantization["ignore"].append(r"re:.*layers\.9\..*")
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with engine.worker(engine.checkpoint(name, tmp_path, quantization_config=quantization)) as config:
        assert type(engine.build(config, **LAYER).routed_experts.quant_method) is UnquantizedFusedMoEMethod
    assert "nibblemoe leaves model.layers.9.mlp.experts to vLLM" in caplog.text

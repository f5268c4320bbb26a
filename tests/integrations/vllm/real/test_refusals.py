"""What the plug-in cannot do is refused as the layer is built, before any weight is read."""

import pytest
import torch
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from tests.integrations.vllm.real import engine

LAYER = {"num_experts": 32, "top_k": 2, "hidden_size": 64, "intermediate_size": 64}
OAI = {"activation": "swigluoai_uninterleave", "swiglu_limit": 7.0}


@pytest.fixture
def folder(tmp_path):
    return engine.checkpoint("modelopt_nvfp4_mixtral", tmp_path)


@pytest.mark.parametrize(
    ("layer", "arguments", "reason"),
    [
        ({"activation": "situ"}, {}, "no kernel for the activation situ"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, {}, "activation gelu, limit 7"),
        ({"swiglu_alpha": 1.5}, {}, "activation silu, alpha 1.5"),
        (OAI | {"swiglu_beta": 0.5}, {}, "activation swigluoai_uninterleave, limit 7, beta 0.5"),
        (OAI, {}, "activation swigluoai_uninterleave, limit 7."),
        ({"top_k": 65, "num_experts": 128}, {}, "a token has 65 experts, and the limit is 64"),
        ({"num_experts": 4097}, {}, "this rank has 4097 experts, and the limit is 4096"),
        ({"has_bias": True}, {}, "the experts have biases"),
        ({"pcp_size": 2}, {"enable_expert_parallel": True}, "prefill context parallelism"),
        ({}, {"enable_lora": True}, "--enable-lora"),
        ({}, {"moe_backend": "marlin"}, "--moe-backend asks for marlin"),
        ({}, {"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({}, {"cpu_offload_gb": 1}, "offloaded"),
        ({}, {"offload_group_size": 2}, "offloaded"),
        ({}, {"weight_transfer_config": {"backend": "nccl"}}, "weight transfer"),
    ],
    ids=str,
)
def test_on_one_rank(layer, arguments, reason, folder, one_rank):
    message = engine.refusal(folder, LAYER | layer, **arguments)
    assert reason in message
    assert message.startswith("nibblemoe cannot run model.layers.9.mlp.experts: ")
    assert message.endswith("Unset NIBBLEMOE_VLLM to use vLLM's own kernels.")


@pytest.mark.parametrize(
    ("layer", "arguments", "reason"),
    [
        ({}, {"data_parallel_size": 2, "all2all_backend": "deepep_low_latency"}, "backend is deepep_low_latency"),
        ({"hash_indices_table": torch.zeros(96, 2).int()}, {"data_parallel_size": 2}, "routes by token id"),
    ],
    ids=["all2all", "hash"],
)
def test_on_two_ranks(layer, arguments, reason, folder, two_ranks):
    messages = two_ranks(engine.refusal, folder, LAYER | layer, enable_expert_parallel=True, **arguments)
    assert all(reason in message for message in messages)


def test_gpt_oss_experts_must_divide_among_ranks(two_ranks, tmp_path):
    folder = engine.checkpoint("gptoss_mxfp4", tmp_path)
    messages = two_ranks(engine.refusal, folder, LAYER | {"num_experts": 3}, **engine.EXPERT_PARALLEL)
    assert all("cannot share 3 experts among 2 ranks" in message for message in messages)


def test_the_load_balancer(folder, one_rank):
    with engine.worker(folder) as config:
        config.parallel_config.enable_eplb = True  # as an argument, vLLM itself refuses it on a CPU
        with pytest.raises(NotImplementedError, match=r"nibblemoe cannot run .*--enable-eplb"):
            engine.build(config, **LAYER, enable_eplb=True)


def test_another_kind_of_device(folder, one_rank):
    with engine.worker(folder) as config:
        config.device_config.device = torch.device("xpu")
        with pytest.raises(NotImplementedError, match="on NVIDIA GPUs, not on xpu"):
            engine.build(config, **LAYER)


def test_every_reason_is_given_at_once(folder, one_rank):
    message = engine.refusal(folder, LAYER | {"top_k": 65, "num_experts": 128}, moe_backend="marlin")
    assert "65 experts" in message
    assert "marlin" in message


def test_a_reload_is_refused_and_changes_nothing(folder, one_rank):
    call = torch.randn(4, 64), torch.tensor([[0, 1], [2, 3]] * 2), torch.ones(4, 2)
    with engine.worker(folder) as config:
        model, runner = engine.load(config)
        before = engine.routed_sum(runner, *call)
        with pytest.raises(NotImplementedError, match="cannot be reloaded"):
            reload_weights(config, model, None, None, is_checkpoint_format=True)
        with pytest.raises(NotImplementedError, match="cannot be reloaded"):
            process_weights_after_loading(runner, config.model_config, torch.device("cpu"))
        assert torch.equal(engine.routed_sum(runner, *call), before)

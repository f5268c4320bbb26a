"""Single layers from vLLM's factory and loader, with the sizes and options that no fixture has."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import nibblemoe as nm
from nibblemoe.measure.error import worst_row_error
from nibblemoe.measure.shapes import Shape
from tests.builders import TOLERANCES, arguments, batch, same_bits
from tests.integrations.vllm.real import engine

SMALL = Shape(64, 32, 5, 2)
_DEEPSEEK_V4 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# A fixture, another quantization config for it, the format, and the names of the codes and the global scale.
DIALECTS = {
    "modelopt": ("modelopt_nvfp4_mixtral", {}, "nvfp4", "weight", "weight_scale_2"),
    "compressed": ("ct_nvfp4a16_mixtral_unfused", {}, "nvfp4", "weight_packed", "weight_global_scale"),
    "compressed_mxfp4": ("ct_mxfp4_qwen3_moe", {}, "mxfp4", "weight_packed", None),
    "deepseek_v4": ("ct_mxfp4_qwen3_moe", _DEEPSEEK_V4, "mxfp4", "weight", None),
    "deepseek_v4_nvfp4": (
        "ct_mxfp4_qwen3_moe", _DEEPSEEK_V4 | {"moe_quant_algo": "NVFP4"}, "nvfp4", "weight", "weight_scale_2",
    ),
}  # fmt: skip


class Case:
    """Random experts with a global scale of their own for every matrix, and the same as vLLM's loader takes them."""

    def __init__(self, tmp_path, shape=SMALL, dialect="modelopt", **layer):
        fixture, quantization, format, codes, global_scale = DIALECTS[dialect]
        shape = replace(shape, format=format)
        changes = {"quantization_config": quantization} if quantization else {}
        self.folder = engine.checkpoint(fixture, tmp_path, **changes)
        self.engine = {"quantization": "deepseek_v4_fp8"} if quantization else {}
        self.given, self.call, self.tensors = arguments(shape), batch(shape, 33, dtype=torch.float32), {}
        for name in ("gate", "up", "down")[not shape.gated :]:
            if global_scale is None:
                self.given[name] = nm.Fp4Tensor(self.given[name].codes, self.given[name].scales)
            for expert in range(shape.experts):
                weight, prefix = self.given[name][expert], f"{expert}.{name}_proj."
                self.tensors |= {prefix + codes: weight.codes, prefix + "weight_scale": weight.scales}
                if global_scale is not None:
                    value = weight.global_scale
                    self.tensors[prefix + global_scale] = 1 / value[None] if dialect == "compressed" else value
        sizes = {"num_experts": shape.experts, "top_k": shape.top_k, "hidden_size": shape.hidden}
        names = ("gate_proj", "down_proj", "up_proj") if shape.gated else ("up_proj", "down_proj", None)
        self.layer = sizes | {"intermediate_size": shape.inner, "ckpt_names": names} | layer

    def run(self, two_ranks=None, **arguments):
        """What each rank saw."""
        run = partial(engine.run_layer, self.folder, self.tensors, self.layer, self.call, **self.engine, **arguments)
        return two_ranks(run) if two_ranks else [run()]

    def check(self, ranks, **options):
        expected = nm.reference.fp4_experts(*self.call, **self.given | options)
        assert worst_row_error(sum(rank["routed"] for rank in ranks), expected) < 1e-5


@pytest.mark.parametrize("dialect", DIALECTS)
def test_gate_and_up_keep_their_own_scales(dialect, one_rank, tmp_path):
    case = Case(tmp_path, dialect=dialect)
    case.check(case.run())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_memory_that_vllm_loaded_into_is_freed(dialect, one_rank, tmp_path):
    case = Case(tmp_path, dialect=dialect)
    with engine.worker(case.folder, **case.engine) as config:
        runner = engine.build(config, **case.layer)
        storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in runner.parameters()]
        assert len(storages) >= 4
        assert not any(storage.expired() for storage in storages)
        engine.fill(config, runner, case.tensors)
        assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
        ({"activation": "relu2"}, {"activation": "relu2"}),
        ({"activation": "silu_no_mul"}, {"activation": "silu"}),
        ({"activation": "gelu_no_mul"}, {"activation": "gelu"}),
        ({"activation": "gelu_tanh_no_mul"}, {"activation": "gelu_tanh"}),
        ({"activation": "relu2_no_mul"}, {"activation": "relu2"}),
        ({"swiglu_limit": 0.5}, {"limit": 0.5}),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_alpha": 1.3, "swiglu_beta": 1.0},
            {"activation": "swiglu_oai", "limit": 0.5, "alpha": 1.3},
        ),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5, "swiglu_beta": 1.0},
            {"activation": "swiglu_oai", "limit": 0.5, "alpha": 1.0},
        ),
        ({"activation": "swiglustep", "swiglu_limit": 0.5}, {"activation": "swiglu_step", "limit": 0.5}),
        (
            {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.8},
            {"activation": "situ", "alpha": 0.5, "limit": 0.8},
        ),
        (
            {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": -1.0},
            {"activation": "situ", "alpha": 0.5},
        ),
        ({"apply_router_weight_on_input": True}, {"weight_on_input": True}),
    ],
    ids=str,
)
def test_the_layers_activation_is_used(theirs, ours, one_rank, tmp_path):
    case = Case(tmp_path, Shape(64, 32, 5, 2, gated="no_mul" not in theirs.get("activation", "")), **theirs)
    case.check(case.run(), **ours)


@pytest.mark.parametrize(
    ("dialect", "inner", "gated"),
    [
        *((dialect, inner, True) for dialect in ("modelopt", "compressed") for inner in (16, 48, 176)),
        *((dialect, inner, True) for dialect in ("compressed_mxfp4", "deepseek_v4") for inner in (32, 96)),
        ("modelopt", 48, False),
    ],
)
def test_tensor_parallel_shards_need_not_be_whole_blocks(dialect, inner, gated, two_ranks, tmp_path):
    shape = Shape(64, inner, 3, 2, gated=gated)
    case = Case(tmp_path, shape, dialect, activation="silu" if gated else "silu_no_mul")
    case.check(case.run(two_ranks, **engine.TENSOR_PARALLEL))


@pytest.mark.parametrize("experts", [1, 5])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_ranks_may_hold_unequal_numbers_of_experts_or_none(dialect, experts, two_ranks, tmp_path):
    case = Case(tmp_path, Shape(64, 32, experts, 1), dialect)
    case.check(case.run(two_ranks, **engine.EXPERT_PARALLEL))


@pytest.mark.parametrize("placement", ["linear", "round_robin"])
def test_padding_adds_nothing_on_any_rank(placement, two_ranks, tmp_path):
    case = Case(tmp_path, Shape(64, 32, 6, 2), use_grouped_topk=True, num_expert_group=2, topk_group=2)
    x, ids, weights = case.call
    x[20:], ids[20:], ids[0, 0], ids[1, 1] = torch.nan, -1, -1, 6
    weights[(ids < 0) | (ids > 5)] = torch.nan
    ranks = case.run(two_ranks, **engine.EXPERT_PARALLEL, expert_placement_strategy=placement)
    case.check(ranks)
    assert not any(rank["whole"][20:].any() for rank in ranks)


def test_a_batch_may_be_empty(two_ranks, tmp_path):
    case = Case(tmp_path)
    case.call = tuple(tensor[:0] for tensor in case.call)
    assert [rank["routed"].shape for rank in case.run(two_ranks, **engine.EXPERT_PARALLEL)] == [(0, 64)] * 2


def test_float16_stays_float16(one_rank, tmp_path):
    case = Case(tmp_path)
    x, ids, weights = case.call
    out = case.run(dtype="float16")[0]["whole"]
    assert out.dtype == torch.float16
    assert worst_row_error(out, nm.reference.fp4_experts(x.half(), ids, weights, **case.given)) < TOLERANCES[out.dtype]


def test_the_precision_can_be_chosen(one_rank, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEMOE_VLLM_PRECISION", "w4a8")
    case = Case(tmp_path)
    assert same_bits(case.run()[0]["routed"], nm.Fp4Experts(**case.given, precision="w4a8")(*case.call))


def test_vllms_batch_invariant_mode_reaches_the_layer(one_rank, tmp_path, monkeypatch):
    case = Case(tmp_path)
    with engine.worker(case.folder) as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert engine.build(config, case.tensors, **case.layer).routed_experts.nibblemoe.experts.batch_invariant


def test_kernels_are_compiled_at_load_for_the_largest_batch(one_rank, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(nm.Fp4Experts, "warmup", lambda self, *sizes, dtype: calls.append((*sizes, dtype)))
    Case(tmp_path).run(max_num_batched_tokens=300, dtype="float16")
    assert calls == [(300, SMALL.top_k, torch.float16)]


def test_a_nan_scale_is_named(one_rank, tmp_path):
    case = Case(tmp_path)
    case.tensors["3.up_proj.weight_scale"].view(torch.uint8)[5, 1] = 0x7F
    with pytest.raises(nm.CheckpointError, match=r"layers\.9\.mlp\.experts: up\.scales of expert 3: .* NaN"):
        case.run()


@torch.inference_mode()
def test_plain_routing_is_ours_and_skips_padding(one_rank, tmp_path):
    case = Case(tmp_path)
    x, logits = case.call[0].bfloat16(), torch.randn(33, SMALL.experts, generator=torch.Generator().manual_seed(0))
    with engine.worker(case.folder) as config:
        runner = engine.build(config, case.tensors, **case.layer)
        assert runner.is_monolithic
        with engine.set_forward_context(None, config, len(x), is_padding=torch.arange(40) >= 30):
            out = runner(x, logits)
    values, ids = logits.topk(SMALL.top_k)
    ids[30:] = -1
    assert worst_row_error(out, nm.reference.fp4_experts(x, ids, values.softmax(1), **case.given)) < 1e-2


@pytest.mark.parametrize(
    "router",
    [
        {"renormalize": False},
        {"scoring_func": "sigmoid"},
        {"routed_scaling_factor": 2.5},
        {"e_score_correction_bias": torch.zeros(SMALL.experts)},
        {"custom_routing_function": print},
        {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1},
    ],
)
def test_any_other_routing_is_vllms(router, one_rank, tmp_path):
    case = Case(tmp_path)
    with engine.worker(case.folder) as config:
        assert not engine.build(config, **case.layer, **router).is_monolithic

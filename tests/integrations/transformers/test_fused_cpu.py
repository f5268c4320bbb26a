"""What only the CPU's fused step has. Without a GPU, `test_fused` and `test_generate` run it too."""

import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

import nibblemoe as nm
from nibblemoe.generation.decoder import Prompt
from nibblemoe.integrations.transformers import paths
from nibblemoe.kernels.cpu import choice, queue
from nibblemoe.layers.unpacked import Matrix, UnpackedExperts
from tests.builders import same_bits
from tests.integrations.transformers.decoding import (
    INTERPRETED,
    ON_GPU,
    errors,
    generate,
    load,
    own_loop,
    padded,
    plain,
    saved,
)
from tests.kernels.cpu.margins import Fenced, Poisoned

pytestmark = pytest.mark.skipif(ON_GPU or INTERPRETED, reason="the helpers are set up for the GPU's code")
FAMILIES = ["gpt_oss", "qwen3_5_moe", "glm4_moe"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: saved(family, tmp_path_factory.mktemp(family)))


def sampled(model, given, steps):
    torch.manual_seed(0)
    return generate(model, given, steps, do_sample=True, temperature=5.0)


def logits(model, steps=4):
    return torch.stack(sampled(model, padded(150, 3, 40), steps).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_transformers_is(instructions, folder, family):
    model, given = load(folder(family), torch.bfloat16), padded(30, 2)
    assert nm.decoding_path(model) == ("fused", "")
    exact, rounded = plain(folder(family), model)
    ours, theirs = errors(given, sampled(model, given, 40), exact, rounded.bfloat16())
    assert (ours.median(1).values <= theirs.median(1).values).all()


@pytest.mark.parametrize("options", [{}, {"precision": "w4i8", "dense": "nvfp4"}], ids=["default", "w4i8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_number_of_threads_changes_no_bit(folder, family, options, set_threads, monkeypatch):
    monkeypatch.setattr(queue, "_WORK_A_THREAD", 1)
    model, found = load(folder(family), torch.bfloat16, **options), []
    assert nm.decoding_path(model) == ("fused", "")
    for threads in 1, 2, 7:
        set_threads(threads)
        found.append(logits(model))
    assert all(same_bits(found[0], other) for other in found[1:])


def test_a_step_is_one_call_on_as_many_threads_as_torch_has(folder, set_threads, monkeypatch):
    calls, run = [], queue.on_threads
    monkeypatch.setattr(queue, "on_threads", lambda *given: (calls.append(given[2]), run(*given)))
    decoder = paths.decoders_of(model := load(folder("qwen3_5_moe"), dense="nvfp4")).fused(1)
    for threads in 3, 2:
        set_threads(threads)
        decoder.prefill(tokens := torch.tensor([[5]]))
        calls.clear()
        decoder.step(tokens)
        assert calls == [threads]
    assert nm.decoding_path(model).name == "fused"


@pytest.mark.parametrize("kind", [Poisoned, *[Fenced] * (sys.platform != "win32")])
@pytest.mark.parametrize(("family", "dense"), list(zip(FAMILIES, [None, "fp8", "nvfp4"], strict=True)))
def test_the_kernels_stay_inside_their_buffers(folder, family, dense, kind, monkeypatch):
    model, memory = load(folder(family), torch.bfloat16, dense=dense), kind()
    expected = logits(model)
    for tensor in *model.parameters(), *model.buffers():
        if tensor.nbytes % 16 == 0:
            tensor.data = memory.copy(tensor.data)
    monkeypatch.setattr(queue, "allocate", memory.allocate)
    assert nm.decoding_path(model) == ("fused", "")
    assert same_bits(logits(model), expected)
    memory.check()


@pytest.mark.parametrize(("precision", "tolerance"), [("w4i8", 0.01), ("w4a8", 0.03), ("w4a4", 0.1)])
def test_other_precisions_follow_transformers_loop(folder, precision, tolerance):
    """By the median token, since a value that rounds the other way may change any one."""
    model, given = load(folder("glm4_moe"), precision=precision), padded(*range(2, 11))
    assert nm.decoding_path(model) == ("fused", "")
    ours, theirs = (torch.stack(loop(model, given, 2).logits) for loop in (generate, own_loop))
    exact = torch.stack(generate(load(folder("glm4_moe")), given, 2).logits)
    distance, rounding = (((ours - other).norm(dim=-1) / other.norm(dim=-1)).median() for other in (theirs, exact))
    assert distance < 0.1 * rounding < tolerance


def test_w4i8_reaches_the_dense_layers(folder):
    model = load(folder("glm4_moe"), precision="w4i8", dense="nvfp4")
    assert model.lm_head.precision == model.model.layers[0].self_attn.q_proj.precision == "w4i8"


def test_layers_that_have_no_compiled_kernel_run_between_the_others(tmp_path):
    folder, given = saved("qwen3_moe", tmp_path, intermediate_size=40), padded(5, 3)
    model = load(folder)
    assert nm.decoding_path(model) == ("fused", "")
    assert errors(given, sampled(model, given, 5), *plain(folder, model))[0].max() < 1e-4


def test_experts_in_16_bits_run_between_the_compiled_calls(folder):
    model, given = load(folder("glm4_moe")), padded(5, 3)
    references, holder = plain(folder("glm4_moe"), model), model.model.layers[1].mlp.experts
    stored = references[0].model.layers[1].mlp.experts
    matrices = zip(*stored.gate_up_proj.bfloat16().chunk(2, 1), stored.down_proj.bfloat16(), strict=True)
    experts = [dict(zip(("gate", "up", "down"), map(Matrix, each), strict=True)) for each in matrices]
    holder.packed = UnpackedExperts(experts, replace(holder.packed._whole, format="bf16"), torch.device("cpu"))
    assert nm.decoding_path(model) == ("fused", "")
    assert errors(given, sampled(model, given, 5), *references)[0].max() < 1e-4


def test_a_nan_weight_gives_nan_logits_and_no_stray_expert(folder):
    model = load(folder("glm4_moe"))
    decoder = paths.decoders_of(model).fused(1)
    model.model.layers[0].self_attn.k_proj.weight.data[0] = torch.nan
    decoder.prepare(prompt := Prompt.of(torch.tensor([[5, 6]])))
    assert decoder.start(prompt).isnan().all()
    assert decoder.step(torch.tensor([[7]])).isnan().all()


def test_what_the_kernels_cannot_take_is_named(folder, tmp_path, monkeypatch, caplog):
    assert "not torch.float16" in nm.decoding_path(load(folder("gpt_oss"), torch.float16)).reason
    model = load(saved("gpt_oss", tmp_path, head_dim=24))
    assert nm.decoding_path(model) == ("eager", reason := "its heads have 24 columns, not a multiple of 16")
    assert generate(model, padded(3), 2).sequences.shape == (1, 5)
    assert caplog.text.count(reason) == 1
    model = load(folder("gpt_oss"))
    assert nm.decoding_path(model).name == "fused"
    with torch.autocast("cpu"):
        assert nm.decoding_path(model) == ("eager", "autocast is on")
    monkeypatch.setenv(choice.SWITCH, choice.PLAIN)
    assert nm.decoding_path(model) == ("eager", "the CPU's kernels are not in use")

"""All of `generate` keeps its meaning on our decoders, and none runs a model that has changed."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList
from transformers.models.qwen3_moe import modeling_qwen3_moe

pytest.importorskip("triton")

import nibblemoe as nm
from nibblemoe.generation import graph
from nibblemoe.integrations.transformers import captured, paths
from nibblemoe.kernels.gpu.runtime import launch
from tests.integrations.transformers.decoding import (
    DEVICE,
    INTERPRETED,
    ON_GPU,
    assert_as_close,
    cache_of,
    errors,
    generate,
    load,
    on_any_device,
    padded,
    plain,
    saved,
    where_it_runs,
)

pytestmark = on_any_device
STEPS = 40 if ON_GPU else 3
NOT_FUSED = "graph" if ON_GPU or INTERPRETED else "eager"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved("qwen3_moe", tmp_path_factory.mktemp("qwen3"), num_hidden_layers=1, mlp_only_layers=[])


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


class Streamer(list):
    put = list.append

    def end(self):
        self.append("end")


def test_sequences_stop_one_by_one_and_are_streamed_and_padded(model, caplog):
    given = padded(4, 2)
    free = generate(model, given, STEPS + 1, min_new_tokens=0, eos_token_id=None).sequences[:, 4:]
    stops, streamer = [int(free[0, 0]), int(free[1, STEPS - 1])], Streamer()
    output = generate(model, given, 10**6, min_new_tokens=0, eos_token_id=stops, pad_token_id=1, streamer=streamer)
    stopped = torch.isin(free, free.new_tensor(stops))
    after = stopped.cumsum(1) - stopped.long() > 0
    expected = free.masked_fill(after, 1)[:, : int((~after).sum(1).max())]
    assert torch.equal(output.sequences[:, 4:], expected)
    assert len(output.logits) == expected.shape[1]
    assert streamer.pop() == "end"
    assert torch.equal(torch.column_stack(streamer), output.sequences.cpu())
    assert next(iter(cache_of(output).values())).get_seq_length() == output.sequences.shape[1] - 1
    assert "which is slower" not in caplog.text


def test_a_seed_draws_what_transformers_would_from_the_same_scores(model):
    torch.manual_seed(1)
    options = {"do_sample": True, "top_k": 7, "temperature": 2.0, "repetition_penalty": 1.3, "output_scores": True}
    output = generate(model, padded(3), STEPS, num_return_sequences=2, **options)
    following = torch.rand(1, device=DEVICE)
    torch.manual_seed(1)
    assert torch.equal(
        torch.cat([torch.multinomial(each.softmax(-1), 1) for each in output.scores], 1), output.sequences[:, 3:]
    )
    assert torch.rand(1, device=DEVICE) == following
    for scores, logits in zip(output.scores, output.logits, strict=True):
        assert scores.isfinite().sum(1).tolist() == [7, 7]
        assert logits.isfinite().all()
        assert (scores[:, model.generation_config.eos_token_id] == -torch.inf).all()


@pytest.mark.parametrize("options", [{"top_k": 9, "top_p": 0.8, "temperature": 0.7}, {"top_k": 0, "min_p": 0.2}])
def test_a_seed_draws_the_same_whether_or_not_the_scores_are_kept(model, options):
    def sampled(**more):
        torch.manual_seed(2)
        return generate(model, padded(3, 2), STEPS, do_sample=True, **options, **more).sequences

    assert torch.equal(sampled(), sampled(output_scores=True))


def test_scores_from_which_nothing_can_be_drawn_are_an_error(model):
    with pytest.raises(ValueError, match="no token can be drawn"):
        generate(model, padded(3), 2, do_sample=True, logits_processor=[lambda ids, scores: scores * torch.nan])


def test_min_new_tokens_holds_the_stop_back_and_no_longer(model):
    def favour(ids, scores):
        return scores + 100 * (torch.arange(scores.shape[1], device=scores.device) == 5)

    options = {"eos_token_id": 5, "logits_processor": LogitsProcessorList([favour])}
    tokens = generate(model, padded(3), 9, min_new_tokens=2, **options).sequences[0, 3:].tolist()
    assert (len(tokens), tokens.index(5)) == (3, 2)


def test_a_callers_processors_and_criteria_see_each_step_once(model):
    seen = []

    def processor(ids, scores):
        seen.append(ids.shape[1])
        return scores

    def criterion(ids, scores):
        return ids.new_tensor([ids.shape[1] >= 4, ids.shape[1] >= 5]).bool()

    hooks = {
        "logits_processor": LogitsProcessorList([processor]),
        "stopping_criteria": StoppingCriteriaList([criterion]),
    }
    sequences = generate(model, padded(3, 3), 9, pad_token_id=1, **hooks).sequences
    assert (seen, sequences.shape[1], int(sequences[0, 4])) == ([3, 4], 5, 1)


def test_a_cache_of_the_callers_is_filled_in_place(model):
    cache, given = DynamicCache(), padded(4)
    sequences = model.generate(**given, past_key_values=cache, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    expected = DynamicCache()
    model(sequences[:, :-1], past_key_values=expected)
    torch.testing.assert_close(cache.layers[0].keys, expected.layers[0].keys, rtol=0.03, atol=0.05)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "elsewhere than on the left"),
    ],
)
def test_what_it_cannot_do_goes_to_transformers_with_one_line(folder, options, reason, caplog):
    model = load(folder)
    given = padded(3) | {name: each.to(DEVICE) if hasattr(each, "to") else each for name, each in options.items()}
    for _ in range(2):
        assert generate(model, given, 2).sequences.shape == (1, 5)
    assert caplog.text.count(reason) == 1
    assert nm.decoding_path(model).name == "fused"


def test_an_id_outside_the_vocabulary_is_an_error(model):
    with pytest.raises(ValueError, match="from 0 to 95"):
        model.generate(torch.tensor([[3, 96]], device=DEVICE), max_new_tokens=1)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": ("eager", lambda attention: attention.o_proj.register_forward_hook(lambda *call: -call[2])),
    "forward": ("eager", lambda attention: setattr(attention.q_norm, "forward", torch.neg)),
    "class": (NOT_FUSED, lambda attention: setattr(attention.v_proj, "__class__", Doubled)),
    "setting": ("fused", lambda attention: setattr(attention, "scaling", 1.0)),
    "weight": ("fused", lambda attention: setattr(attention.o_proj.weight, "data", -attention.o_proj.weight)),
    "in place": ("fused", lambda attention: attention.o_proj.weight.neg_()),
    "config": ("fused", lambda attention: setattr(attention.config, "sliding_window", 2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_takes_effect(folder, change):
    model, given = load(folder), padded(4)
    references = plain(folder, model)
    generate(model, given, 1)
    for each in model, *references:
        CHANGES[change][1](each.model.layers[0].self_attn)
    assert nm.decoding_path(model).name == CHANGES[change][0]
    assert_as_close(*errors(given, generate(model, given, STEPS), *references))


def test_code_that_computes_something_else_is_found_before_the_first_use(folder, monkeypatch, caplog):
    monkeypatch.setattr(modeling_qwen3_moe, "rotate_half", lambda x: x.flip(-1))
    path = nm.decoding_path(load(folder))
    assert path.name == NOT_FUSED
    assert "in the attention of layer 0" in path.reason
    assert path.reason in caplog.text


def test_copies_are_fast_too_and_del_frees_the_weights(folder):
    model, given = load(folder), padded(2)
    expected = generate(model, given, 2).sequences
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(generate(other, given, 2).sequences, expected)
        assert nm.decoding_path(other).name == "fused"
    gc.collect()
    gc.disable()
    try:
        whole = weakref.ref(model)
        del model
        assert whole() is None
    finally:
        gc.enable()


@pytest.mark.skipif(INTERPRETED, reason="the interpreter serves one thread")
def test_threads_each_get_their_own_answer_and_graphs_are_reused(model, monkeypatch):
    prompts = [padded(*range(3 + seed, 4 + seed + seed % 2), seed=seed) for seed in range(8)]
    expected = [generate(model, given, STEPS).sequences for given in prompts]

    def answer(index):
        generate(model, prompts[index], 5, do_sample=True)
        return generate(model, prompts[index], STEPS).sequences

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(answer, range(8)), expected))
    generate(model, padded(260), 2)
    monkeypatch.setattr(graph, "capture", None)
    with torch.inference_mode():
        generate(model, padded(300), 300)


@pytest.mark.gpu
def test_kernels_that_load_side_by_side_each_get_their_own_launcher(model, monkeypatch):
    expected = generate(model, padded(5), 3).sequences
    for _ in range(8):
        monkeypatch.setattr(launch.launcher(model.device.index), "binaries", {})
        paths.forget(model)
        assert torch.equal(generate(model, padded(5), 3).sequences, expected)


@where_it_runs
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text", "qwen3_next", "nemotron_h"])
def test_other_families_take_a_graph_with_padding_growth_and_turns(family, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(captured, "_LEAST_ROOM", 4 if INTERPRETED else 16)
    folder, kept = saved(family, tmp_path, num_hidden_layers=4), {}
    model, given = load(folder), padded(6, 3)
    references = plain(folder, model)
    assert nm.decoding_path(model) == ("graph", f"there is no fused step for {family.removesuffix('_text')}")
    for _ in range(2):
        output = generate(model, given | kept, 8 if INTERPRETED else 60)
        assert_as_close(*errors(given, output, *references))
        mask = torch.ones_like(output.sequences)
        mask[1, :3] = 0
        given, kept = {"input_ids": output.sequences, "attention_mask": mask}, cache_of(output)
    assert "which is slower" not in caplog.text

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import nibblemoe as nm
from nibblemoe.generation import graph
from nibblemoe.integrations.transformers import captured, step
from nibblemoe.integrations.transformers.decode import EagerDecoder, GraphDecoder, stream_tokens
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import (
    MIXED,
    TOKENS,
    assert_close,
    assert_resembles,
    changed,
    logits,
    small_model,
)

PROMPT = TOKENS[0, :3].tolist()
# Latent attention with quantised dense layers; sliding windows; chunks; a recurrent state.
WINDOWS = {MIXED: {}, "gptoss_mxfp4": {"sliding_window": 4}, "modelopt_nvfp4_llama4": {"attention_chunk_size": 4}}
WINDOWS["modelopt_nvfp4_nemotron_h"] = {}
# Each attends to fewer tokens than there are.
SPARSE = {
    "deepseek_v32": {"index_topk": 4},
    "minimax_m3_vl": {"layer_types": ["minimax_m3_sparse"] * 2, "index_block_size": 2, "index_topk_blocks": 2},
}


@pytest.fixture(scope="module")
def model():
    return nm.load_model(MODELS / "modelopt_nvfp4_qwen3_moe", dtype=torch.float32)


def windowed(name, folder, **keywords):
    with changed(name, folder) as (_, config):
        config |= WINDOWS[name]
    return nm.load_model(folder, **keywords)


def state(model):
    """What a capture must leave alone."""
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
    assert (ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], ALL_MASK_ATTENTION_FUNCTIONS["eager"]) == (sdpa_mask, eager_mask)
    names = [module.config._attn_implementation for module in model.modules() if hasattr(module, "config")]
    modules = [(module, set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    return dict(ALL_ATTENTION_FUNCTIONS), dict(ALL_MASK_ATTENTION_FUNCTIONS), names, modules


def decoded(decoder, device="cpu"):
    """The logits at each of TOKENS from the third on, with one decoder used for both sequences."""
    rows = []
    for tokens in TOKENS.to(device).split(1):
        rows.append(decoder.prefill(tokens[:, :3]).clone())
        rows += [decoder.step(token).clone() for token in tokens[:, 3:].split(1, 1)]
    return torch.cat(rows).view(2, 10, -1).float().cpu()


@pytest.mark.parametrize("name", WINDOWS)
def test_a_replayed_step_gives_the_logits_of_the_whole_sequence(name, tmp_path, traced_graphs):
    model = windowed(name, tmp_path, dtype=torch.float32)
    for decoder in GraphDecoder(model, 12), EagerDecoder(model):
        assert_close(decoded(decoder), logits(model)[:, 2:])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in WINDOWS), (MIXED, True)])
def test_so_does_a_cuda_graph(name, compile, tmp_path):
    model = windowed(name, tmp_path, device="cuda")
    got = decoded(GraphDecoder(model, 12, compile=compile), "cuda")
    assert_resembles(got, logits(nm.load_model(tmp_path, dtype=torch.float32))[:, 2:])


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_runs_without_a_graph_and_says_so(caplog):
    model = nm.load_model(MODELS / MIXED, "cuda")
    first = list(stream_tokens(model, PROMPT, max_new_tokens=4, stop=[]))
    assert not caplog.text
    model.lm_head.register_forward_hook(lambda module, inputs, y: y if y.sum().item() else None)
    assert next(stream_tokens(model, PROMPT, max_new_tokens=4, stop=[])) == first[0]
    assert "without a CUDA graph: its code waits" in caplog.text


@pytest.mark.parametrize("inference", [False, True])
def test_so_it_does_with_a_recording(inference, traced_graphs, caplog):
    model = nm.load_model(MODELS / MIXED)
    model.lm_head.register_forward_hook(lambda module, inputs, y: y if torch.where(y > 0) else None)
    with torch.inference_mode(inference):
        assert len(list(stream_tokens(model, PROMPT, max_new_tokens=2, stop=[], compile=True))) == 2
    assert "without a CUDA graph or compilation: its code waits for the GPU in every step, at aten." in caplog.text


@pytest.mark.parametrize(("name", "calls"), [(MIXED, (True, False)), ("gptoss_mxfp4", (False, True))])
def test_the_step_has_our_attention_or_for_an_eager_family_only_our_mask(name, calls, traced_graphs, monkeypatch):
    attention, mask = Mock(wraps=step._attention), Mock(wraps=step._mask)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "nibblemoe_sdpa", attention)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "nibblemoe_eager", mask)
    GraphDecoder(nm.load_model(MODELS / name), 12)
    assert (attention.called, mask.called) == calls


@pytest.mark.parametrize(("family", "sparse"), SPARSE.items())
def test_sparse_attention_that_branches_on_the_name_keeps_its_maths(family, sparse, traced_graphs):
    model = small_model(family, num_hidden_layers=2, **sparse)
    model.set_experts_implementation("batched_mm")
    assert_close(decoded(GraphDecoder(model, 12)), logits(model)[:, 2:])


@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4"])
def test_another_thread_runs_as_ever_during_every_step_of_a_capture(name, device, request):
    if device == "cpu":
        request.getfixturevalue("traced_graphs")
    model, other, seen = nm.load_model(MODELS / name, device), nm.load_model(MODELS / name, device), []
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(logits, other).result()
        model.lm_head.register_forward_hook(lambda *_: seen.append((pool.submit(logits, other).result(), state(model))))
        before = state(model)
        GraphDecoder(model, 12)
    assert len(seen) == 5
    assert all(torch.equal(got, expected) and during == before for got, during in seen)


def test_a_capture_that_fails_leaves_the_model_as_it_was(model, traced_graphs, monkeypatch):
    before = state(model)
    monkeypatch.setattr(graph, "capture", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        GraphDecoder(model, 12, compile=True)
    assert state(model) == before


def test_a_cache_is_freed_with_its_decoder(model, traced_graphs, monkeypatch):
    monkeypatch.setattr(graph, "capture", lambda step, device: None)
    gc.disable()
    try:
        cache = weakref.ref(GraphDecoder(model, 12, compile=True).cache)
        assert cache() is None
    finally:
        gc.enable()


def test_a_cache_that_counts_in_python_is_not_captured(traced_graphs, monkeypatch):
    class Counting(captured.StaticLayer):
        seen = 0

        def update(self, *states, **_):
            self.seen += 1
            return super().update(*states)

    monkeypatch.setattr(captured, "_static_cache", lambda model, size: captured.Cache([Counting(size), Counting(size)]))
    with pytest.raises(graph.NotCapturable, match="outside fixed tensors"):
        GraphDecoder(nm.load_model(MODELS / MIXED), 12)


def test_like_layers_share_one_compilation_that_the_model_never_sees(model, traced_graphs, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: counter)
    decoder = GraphDecoder(model, 12, compile=True)
    assert counter.frame_count == 1
    assert_close(decoded(decoder), logits(model)[:, 2:])
    assert not any("forward" in vars(layer) for layer in model.model.layers)
    decoder.prefill(TOKENS[:1])
    with pytest.raises(ValueError, match="room for 0 more of its 12 tokens"):
        decoder.step(TOKENS[:1, :1])


@pytest.mark.parametrize("name", WINDOWS)
def test_each_family_has_layers_to_compile(name, traced_graphs, monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler := Mock(side_effect=lambda forward, **_: forward))
    model = nm.load_model(MODELS / name, dtype=torch.float32)
    assert_close(decoded(GraphDecoder(model, 12, compile=True)), logits(model)[:, 2:])
    assert compiler.called


def test_the_stream_is_greedy_by_default_and_ends_before_a_stop_token(model):
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False, eos_token_id=None)[
        0, 3:
    ].tolist()
    assert list(stream_tokens(model, PROMPT, max_new_tokens=6, stop=[])) == tokens
    assert list(stream_tokens(model, PROMPT, stop=[tokens[4]])) == tokens[: tokens.index(tokens[4])]
    assert list(stream_tokens(model, PROMPT, max_new_tokens=0)) == []


def test_a_seed_fixes_what_is_drawn(model):
    def draw(seed):
        return list(stream_tokens(model, PROMPT, max_new_tokens=5, temperature=2, seed=seed, stop=[]))

    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize(
    "keywords", [{"prompt": []}, {"prompt": [96]}, {"max_new_tokens": -1}, {"temperature": -1}, {"top_p": 0}]
)
def test_a_bad_argument_is_refused_at_the_call(model, keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        stream_tokens(model, **{"prompt": PROMPT} | keywords)

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import nibblemoe as nm
from nibblemoe.generation import graph
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers import kept
from nibblemoe.integrations.transformers.kept import KeptDecoder
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import MIXED, TOKENS, assert_close, assert_resembles, logits
from tests.integrations.transformers.test_decode import WINDOWS, windowed

FIRST, OTHER = TOKENS[:1], torch.cat([TOKENS[:1, :7], TOKENS[1:, :5]], 1)


@pytest.fixture
def small_caches(monkeypatch):
    for name, value in {"_LEAST_LENGTH": 8, "_LEAST_ROOM": 1, "_STEP_COST": 4}.items():
        monkeypatch.setattr(kept, name, value)


@pytest.fixture(params=["eager", "graph"])
def either(request, small_caches):
    if request.param == "graph":
        request.getfixturevalue("traced_graphs")


def conversation(decoder, device="cpu"):
    """It outgrows its first cache, goes on, changes its past, and repeats itself."""
    first, other = FIRST.to(device), OTHER.to(device)
    rows = [decoder.prefill(first[:, :6]).clone(), *(decoder.step(first[:, at, None]).clone() for at in range(6, 10))]
    rows += [decoder.prefill(tokens).clone() for tokens in (first, other[:, :11], other[:, :11])]
    return torch.cat([*rows, decoder.step(other[:, 11:])]).float().cpu()


def expected(model):
    return torch.cat([logits(model, FIRST)[0, [5, 6, 7, 8, 9, 11]], logits(model, OTHER)[0, [10, 10, 11]]])


@pytest.mark.parametrize("name", WINDOWS)
def test_a_kept_cache_gives_the_logits_of_a_fresh_one(name, either, tmp_path):
    model = windowed(name, tmp_path, dtype=torch.float32)
    assert_close(conversation(KeptDecoder(model, reuse=True)), expected(model))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "reuse", "compile"),
    [*((name, True, False) for name in WINDOWS), (MIXED, False, False), (MIXED, True, True)],
)
def test_so_it_does_with_cuda_graphs_in_another_thread(name, reuse, compile, small_caches, tmp_path, caplog):
    decoder = KeptDecoder(windowed(name, tmp_path, device="cuda"), reuse=reuse, compile=compile)
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(conversation, decoder, "cuda").result()
    assert "without a CUDA graph" not in caplog.text
    assert_resembles(got, expected(nm.load_model(tmp_path, dtype=torch.float32)))


def test_a_servers_answers_share_one_capture_and_owe_nothing_to_each_other(device, request, monkeypatch):
    if device == "cpu":
        request.getfixturevalue("traced_graphs")
    monkeypatch.setattr(kept, "_LEAST_ROOM", 16)
    monkeypatch.setattr(kept, "_LEAST_LENGTH", 32)
    monkeypatch.setattr(graph, "capture", capture := Mock(wraps=graph.capture))
    decoder, sampling = KeptDecoder(nm.load_model(MODELS / MIXED, device)), Sampling(1, seed=0, repetition_penalty=1.3)

    def answer(tokens):
        next(decoder.stream([5, 6, 7], 9, Sampling()))  # as when a client hangs up
        return list(decoder.stream(tokens[0].tolist(), 8, sampling))

    with ThreadPoolExecutor(1) as pool:
        first, other, again = pool.map(answer, [FIRST, OTHER, FIRST])
    assert (first == again != other, capture.call_count) == (True, 1)


def test_only_new_tokens_are_run_until_a_call_fails(either, monkeypatch):
    monkeypatch.setattr(kept, "_LEAST_LENGTH", 16)
    model, lengths = nm.load_model(MODELS / MIXED, dtype=torch.float32), []
    decoder = KeptDecoder(model, reuse=True)
    decoder.prefill(FIRST[:, :9])
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, y: lengths.append(y.shape[1]))
    decoder.prefill(FIRST)
    decoder.prefill(OTHER)
    with model.model.layers[-1].register_forward_pre_hook(Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        decoder.prefill(FIRST)
    got = decoder.prefill(OTHER)
    assert lengths == [3, 5, 5, 12]
    assert_close(got, logits(model, OTHER)[:, -1])

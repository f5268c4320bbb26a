"""The fused step's logits, through `generate`, against the family's own code in float32."""

import pytest
import torch

pytest.importorskip("triton")

import nibblemoe as nm
from nibblemoe.generation.fused import cache, decoder
from nibblemoe.integrations.transformers import paths
from tests.builders import poisoned
from tests.integrations.transformers.decoding import (
    FUSED,
    INTERPRETED,
    ON_GPU,
    assert_as_close,
    cache_of,
    errors,
    generate,
    load,
    on_any_device,
    own_loop,
    padded,
    plain,
    saved,
)

pytestmark = on_any_device
STEPS = 110 if ON_GPU else 4 if INTERPRETED else 20


@pytest.fixture(autouse=True)
def _small_steps(monkeypatch):
    """So that a short text crosses parts of a prompt and growths of the cache."""
    monkeypatch.setattr(cache, "_LEAST_GROWTH", 2 if INTERPRETED else 16)
    monkeypatch.setattr(decoder, "TOKENS_AT_ONCE", 12 if INTERPRETED else 512)


def compare(folder, given, steps=STEPS, **options):
    model = load(folder, **options)
    assert nm.decoding_path(model) == ("fused", "")

    def sampled():
        """Greedy text falls into a loop, in which one near-tie of a router would come back in every step."""
        torch.manual_seed(0)
        return generate(model, given, steps, do_sample=True, temperature=5.0)

    with poisoned():
        output = sampled()
    assert_as_close(*errors(given, output, *plain(folder, model)))
    if not INTERPRETED:
        paths.forget(model)  # and with it a graph in which poisoning keeps the kernels from overlapping
        assert all(map(torch.equal, sampled().logits, output.logits))


@pytest.mark.parametrize("family", FUSED)
def test_a_padded_batch(family, tmp_path):
    compare(saved(family, tmp_path), padded(9, 2) if INTERPRETED else padded(400 if ON_GPU else 180, 2, 131))


@pytest.mark.parametrize("family", FUSED if ON_GPU else ["gpt_oss", "qwen3_5_moe"])
def test_one_long_sequence(family, tmp_path, monkeypatch):
    """Several blocks of keys for each program, and a window of several blocks."""
    monkeypatch.setattr(decoder, "TOKENS_AT_ONCE", 4096)
    window = {"sliding_window": 140} if "sliding_window" in FUSED[family] else {}
    compare(
        saved(family, tmp_path, **window),
        padded(4300 if ON_GPU else 210 if INTERPRETED else 1100),
        2 if INTERPRETED else STEPS,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_more_sequences_than_a_gemv_takes(family, tmp_path):
    compare(saved(family, tmp_path), padded(*range(3, 22)))


@pytest.mark.skipif(INTERPRETED, reason="the interpreter cannot run these GEMVs")
@pytest.mark.parametrize("dense", ["fp8", "nvfp4"])
@pytest.mark.parametrize(("family", "lengths"), [("qwen3_5_moe", [40]), ("glm4_moe", range(3, 13))])
def test_dense_layers_in_fp8_and_fp4(dense, family, lengths, tmp_path):
    compare(saved(family, tmp_path), padded(*lengths), dense=dense)


@pytest.mark.gpu
def test_float16(tmp_path):
    """The experts round to bfloat16 between their two products, so transformers' bfloat16 is still the yardstick."""
    model, given = load(folder := saved("qwen3_5_moe", tmp_path), torch.float16), padded(70)
    assert nm.decoding_path(model) == ("fused", "")
    assert_as_close(*errors(given, generate(model, given, STEPS), *plain(folder, model)))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_turns_pass_a_cache_between_our_loop_and_transformers(family, tmp_path):
    folder, steps, kept = saved(family, tmp_path), 60 if ON_GPU else 2, {}
    model, given = load(folder), padded(7, 4)
    references = plain(folder, model)
    for turn, loop in enumerate([generate, own_loop, generate, generate]):
        output = loop(model, given | kept, steps)
        assert_as_close(*errors(given, output, *references))
        more, kept = padded(3, 3, seed=turn), cache_of(output)
        mask = torch.cat([given["attention_mask"], more["attention_mask"].new_ones(2, steps + 3)], 1)
        given = {"input_ids": torch.cat([output.sequences, more["input_ids"]], 1), "attention_mask": mask}

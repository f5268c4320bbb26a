"""Whole models on real processes."""

import contextlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import nibblemoe as nm
from nibblemoe.parallel import ParallelExperts
from tests.checkpoint.builders import MODELS, copy_model
from tests.parallel.ranks import forms, held_bytes, on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel_generate.py"


@pytest.mark.parametrize(
    ("size", "name"), [(2, "modelopt_nvfp4_llama4"), (3, "modelopt_mixed_deepseek_v3"), (4, "gptoss_mxfp4")]
)
def test_a_model_gives_its_logits(size, name):
    on_ranks(size, _gives_its_logits, MODELS / name)


def _gives_its_logits(rank, size, folder):
    expected = load_file(folder / "expected.safetensors")
    for name, (split, shard, seed) in forms(rank, size).items():
        tokens = expected["input_ids"].shape[1] - seed
        logits = expected["logits"][:, :tokens]
        for loaded in shard, None:
            model = nm.load_model(folder, dtype=torch.float32, shard=loaded)
            assert split(model) is model
            error = (model(expected["input_ids"][:, :tokens]).logits - logits).norm() / logits.norm()
            assert error < 1e-5, (name, loaded, error)


def test_the_ranks_hold_one_copy_of_a_model_s_experts_between_them():
    on_ranks(2, _one_copy)


def _one_copy(rank, size):
    folder = MODELS / "ct_nvfp4_qwen3_moe"
    model = nm.load_model(folder)
    total = sum(held_bytes(module) for module in model.modules() if isinstance(module, nm.Fp4Experts))
    for shard in ("expert", rank, size), None:
        model = nm.parallel.expert_parallel(nm.load_model(folder, shard=shard))
        assert sum(held_bytes(module) for module in model.modules() if isinstance(module, ParallelExperts)) == total / 2


def test_a_share_of_a_model_does_not_run_alone():
    model = nm.load_model(MODELS / "ct_nvfp4_qwen3_moe", shard=("tensor", 0, 2))
    with pytest.raises(RuntimeError, match=r"holds only .*pass it to nibblemoe\.parallel\.tensor_parallel"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.parametrize("flags", [["--tensor", "2"], ["--replicated"]], ids=["own tokens", "replicated"])
def test_the_example_continues_each_prompt_as_one_process_does(flags, tmp_path):
    folder, prompts = copy_model("ct_nvfp4_qwen3_moe", tmp_path), ["5 9 4", "7", "11 3 8 20 6"]
    model = nm.load_model(folder, dtype=torch.float32)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(model.config.vocab_size)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    on_ranks(4, _runs_the_example, [str(folder), *prompts, "--max-new-tokens", "3", *flags], tmp_path)

    printed = sorted(line for rank in range(4) for line in (tmp_path / str(rank)).read_text().splitlines())
    starts = [torch.tensor([[int(word) for word in prompt.split()]]) for prompt in prompts]
    texts = [model.generate(start, max_new_tokens=3, do_sample=False)[0].tolist() for start in starts]
    assert printed == [f"[{index}] {' '.join(map(str, text))}" for index, text in enumerate(texts)]


def _runs_the_example(rank, size, arguments, outputs):
    """In the group that is already open, on the CPU, and in float32 so that no near tie falls the other way."""
    os.environ["WORLD_SIZE"], sys.argv[1:] = str(size), arguments
    load_model = nm.load_model
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.object(torch.cuda, "is_available", return_value=False),
        mock.patch.object(nm, "load_model", lambda *args, **keywords: load_model(*args, torch.float32, **keywords)),
        (outputs / str(rank)).open("w") as output,
        contextlib.redirect_stdout(output),
    ):
        runpy.run_path(str(EXAMPLE), run_name="__main__")

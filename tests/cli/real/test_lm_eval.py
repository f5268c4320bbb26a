"""The recipe in docs/tools.md with the real lm-eval, on a local task. `make test-lm-eval` installs it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import nibblemoe as nm
from nibblemoe.checkpoint.export import quantize_checkpoint
from tests.cli.recipes import recipe

pytestmark = pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval: make test-lm-eval")
QUESTIONS = [{"text": f"w{n} w{n + 7} w3", "choices": ["w1 w2", "w40", f"w{n + 20} w9"], "right": 1} for n in range(4)]


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_its_likelihoods_are_those_of_load_model(dialect, tiny, tmp_path):
    quantize_checkpoint(tiny.original, tmp_path / "granite-nvfp4", dialect=dialect)
    (tmp_path / "rows.json").write_text(json.dumps(QUESTIONS))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.json"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "right"}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    arguments = shlex.split(recipe("sh", "lm_eval", "tools.md").replace("arc_easy", "local.yaml"))
    assert shutil.which("lm_eval")
    offline = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    command = [sys.executable, "-m", *arguments, "--log_samples", "--output_path", "out"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)

    model = nm.load_model(tmp_path / "granite-nvfp4", dtype=torch.float32)
    (samples,) = tmp_path.glob("out/*/samples_*.jsonl")
    rows = [json.loads(line) for line in samples.read_text().splitlines()]
    assert [row["doc"] for row in rows] == QUESTIONS
    for row in rows:
        for choice, (got, _) in zip(row["doc"]["choices"], row["filtered_resps"], strict=True):
            ids = torch.tensor(tiny.tokenizer.encode(f"{row['doc']['text']} {choice}"))
            each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert float(got) == pytest.approx(each[-len(choice.split()) :].sum().item(), abs=1e-3)

"""Layer by layer, a family computes what transformers does. NIBBLEMOE_FAMILIES=all tries every one."""

import os

import pytest
import torch

import nibblemoe as nm

transformers = pytest.importorskip("transformers")

from nibblemoe.integrations.transformers.experts import find_experts  # noqa: E402
from tests.calibration.builders import calibrate, files_of, interrupt, windows_of  # noqa: E402
from tests.integrations.transformers.builders import families, logits, small_model  # noqa: E402
from tests.integrations.transformers.test_families import FAULTY  # noqa: E402

# Stacks with biases; the router's weight on the input; layers that hand on more than their output.
FEW = ["gpt_oss", "llama4", "zaya"]


@pytest.mark.parametrize("family", families() if os.environ.get("NIBBLEMOE_FAMILIES") == "all" else FEW)
def test_a_family_sees_its_true_inputs_gains_by_them_and_resumes(family, tiny, text, tmp_path):
    if family in FAULTY and transformers.__version__.startswith("5.17."):
        pytest.skip("is refused, since this transformers computes it wrongly")
    changes = {"zero_expert_num": 4} if family == "longcat_flash" else {}
    model, source = small_model(family, **changes), tmp_path / "source"
    model.save_pretrained(source)
    options = {"tokenizer": tiny.tokenizer, "tokens": 512, "attention": True, "shared_experts": True}
    if family == "diffusion_gemma":
        with pytest.raises(nm.CheckpointError, match=r"diffusion_gemma.* only without calibration"):
            calibrate(source, tmp_path / "whole", text, **options)
        return
    options["activation_scales"] = True
    report = calibrate(source, tmp_path / "whole", text, **options)
    assert sum(part.error for part in report.parts) < 0.9 * sum(part.nearest_error for part in report.parts)

    *_, (path, last) = ((path, each) for path, each in find_experts(model).items() if "vision" not in path)
    largest = []

    def watch(module, inputs):
        x, *routing = inputs
        routed = x[routing[1].ne(0).any(1)] if routing else x  # LongCat sends some tokens to no expert
        largest.append(routed.abs().max().item())

    last.register_forward_pre_hook(watch)
    logits(model, windows_of(source, text, tiny.tokenizer, 512))
    loaded = nm.load_model(tmp_path / "whole", dtype=torch.float32)
    *_, packed = (each for each in loaded.modules() if isinstance(each, nm.Fp4Experts))
    assert packed._up.input_scales.unique().tolist() == pytest.approx([max(largest) / (6 * 448)], 1e-3), path

    nm.quantize_checkpoint(source, tmp_path / "plain", attention=True, shared_experts=True)
    # In longer texts, a random model's sharp attention can turn any error into chaos.
    tokens = torch.randint(6, 60, (64, 2), generator=torch.Generator().manual_seed(1))
    ours, plain = (
        (logits(each, tokens) - logits(model, tokens)).norm(dim=-1).median()
        for each in (loaded, nm.load_model(tmp_path / "plain", dtype=torch.float32))
    )
    assert ours < plain

    interrupt(1, source, tmp_path / "resumed", text, **options)
    assert calibrate(source, tmp_path / "resumed", text, **options).resumed_layers >= 1
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "whole")

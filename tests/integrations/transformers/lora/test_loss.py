import pytest
import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from nibblemoe.integrations.transformers.lora import loss
from tests.ops.views import randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keywords", [{}, {"num_items_in_batch": torch.tensor(50)}, {"ignore_index": 3}, "shifted"])
def test_it_is_transformers_own(dtype, keywords, monkeypatch):
    monkeypatch.setattr(loss, "_AT_ONCE", 4 * 37)
    logits, labels = (4 * randn(2, 9, 37)).to(dtype), torch.randint(37, (2, 9), generator=torch.manual_seed(0))
    keywords = {"shift_labels": labels.flip(1)} if keywords == "shifted" else keywords
    labels[:, :4] = keywords.get("ignore_index", -100)
    values = [each(logits.requires_grad_(), labels, 37, **keywords) for each in (loss.causal_loss, ForCausalLMLoss)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(3 * each, logits)[0] for each in values))

from types import SimpleNamespace

import pytest
import torch

import nibblemoe as nm
from nibblemoe.generation.answer import Answer
from nibblemoe.integrations.transformers.batch import answer_together
from tests.checkpoint.builders import MODELS
from tests.integrations.transformers.builders import MIXED, TOKENS, assert_close, assert_resembles, logits, small_model
from tests.integrations.transformers.test_decode import SPARSE, WINDOWS, windowed

COUNTING_PADDING = {
    "minimax_m3_vl": SPARSE["minimax_m3_vl"],
    "llama4": {"floor_scale": 2, "no_rope_layer_interval": 2},
}
ROWS = [(TOKENS[0], 9, 2), (TOKENS[1], 2, 4), (TOKENS[0].flip(0), 6, 3), (TOKENS[1].flip(0), 6, 1)]  # with two lengths


def together(model):
    """The logits of each row, whose tokens after the prompt are forced."""
    seen = [[] for _ in ROWS]

    def forcing(row, tokens, start):
        def sample(scores):
            seen[row].append(scores.to("cpu", torch.float32, copy=True))
            return tokens[start + len(seen[row]) - 1].view(1, 1).to(scores.device)

        return sample

    answers = [Answer(SimpleNamespace(decode=lambda *_, **__: ""), count, ()) for *_, count in ROWS]
    samplers = [forcing(row, tokens, start) for row, (tokens, start, _) in enumerate(ROWS)]
    answer_together(model, [tokens[:start].tolist() for tokens, start, _ in ROWS], samplers, answers)
    return torch.cat([scores for row in seen for scores in row])


def alone(model):
    return torch.cat([logits(model, tokens[None])[0, start - 1 : start - 1 + count] for tokens, start, count in ROWS])


@pytest.mark.parametrize("name", WINDOWS)
def test_each_row_has_the_logits_that_it_has_alone(name, tmp_path, device):
    model = windowed(name, tmp_path, dtype=torch.float32)
    if device == "cpu":
        assert_close(together(model), alone(model))
    else:
        assert_resembles(together(nm.load_model(tmp_path, device)), alone(model))


@pytest.mark.parametrize(("family", "changes"), COUNTING_PADDING.items())
def test_so_it_has_where_padding_would_change_them(family, changes):
    model = small_model(family, num_hidden_layers=2, **changes)
    assert_close(together(model), alone(model))


@pytest.mark.parametrize("name", [MIXED, "gptoss_mxfp4", "modelopt_nvfp4_nemotron_h"])
def test_elsewhere_all_rows_share_each_call(name):
    model, rows = nm.load_model(MODELS / name), []
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, y: rows.append(len(y)))
    together(model)
    assert rows == [4] * 4

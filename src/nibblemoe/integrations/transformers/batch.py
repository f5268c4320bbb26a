"""Several prompts at once, padded on the left."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from nibblemoe.generation.answer import Answer
from nibblemoe.generation.decoder import Prompt, Sampler, choose
from nibblemoe.generation.graph import NotCapturable
from nibblemoe.integrations.transformers import paths
from nibblemoe.integrations.transformers.decode import KEYS_AND_VALUES, caches_only, check_prompt, next_logits

_RECURRENT = ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer")


def answer_together(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], samplers: Sequence[Sampler], answers: Sequence[Answer]
) -> None:
    """Fill each prompt's answer. Where padding would change the logits, only prompts of one length run at once."""
    for prompt in prompts:
        check_prompt(model, prompt)
    groups, padding = defaultdict(list), _ignores_padding(model)
    for row in zip(prompts, samplers, answers, strict=True):
        groups[None if padding else len(row[0])].append(row)
    for rows in groups.values():
        _run(model, *zip(*rows, strict=True))


def _ignores_padding(model: PreTrainedModel) -> bool:
    """Blocks of sparse attention and Llama-4's temperature count it, and some RoPEs follow a batch's longest row."""
    config = model.config.get_text_config()
    ropes = {getattr(module, "rope_type", None) for module in model.modules() if hasattr(module, "inv_freq")}
    if getattr(config, "attn_temperature_tuning", False) or ropes & {"dynamic", "longrope"}:
        return False
    return caches_only(model, *KEYS_AND_VALUES, *_RECURRENT)


@torch.no_grad()
def _run(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], samplers: Sequence[Sampler], answers: Sequence[Answer]
) -> None:
    """A row that has ended repeats its last token, unread, until all have."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    prompt = Prompt(tokens, (mask.cumsum(1) - 1).clamp(min=0), [tokens.shape[1] - len(row) for row in rows])
    step, logits, finish = _start(model, prompt, mask)
    tokens = tokens[:, -1:].clone()
    while True:
        for row, answer in enumerate(answers):
            if not answer.ended_by:
                tokens[row : row + 1], token = choose(logits[row, None], samplers[row])
                answer.add(token)
        if all(answer.ended_by for answer in answers):
            return finish()
        logits = step(tokens)


def _start(
    model: PreTrainedModel, prompt: Prompt, mask: torch.Tensor
) -> tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor, Callable[[], None]]:
    """What takes a step, the prompt's logits, and what to call at the end."""
    try:
        if paths.may_be_fast(model):
            decoder, logits = (decoders := paths.decoders_of(model, prompt)).start(model, prompt)
            return decoder.step, logits, lambda: decoders.give_back(decoder)
    except NotCapturable as reason:
        paths.say_why(model, reason)
    positions, cache = prompt.positions, None

    def step(tokens: torch.Tensor) -> torch.Tensor:
        nonlocal positions, cache, mask
        logits, cache = next_logits(model, tokens, cache, attention_mask=mask, position_ids=positions)
        positions, mask = positions[:, -1:] + 1, torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        return logits

    return step, step(prompt.tokens), lambda: None

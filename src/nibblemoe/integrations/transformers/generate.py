"""`model.generate` on our decoders. transformers prepares the call as ever, and this takes the place of its loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    DynamicCache,
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    PreTrainedModel,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.utils import GenerateDecoderOnlyOutput

from nibblemoe.generation.decoder import Prompt
from nibblemoe.generation.graph import NotCapturable
from nibblemoe.generation.loop import Batch, Rules
from nibblemoe.integrations.transformers import _private, caches
from nibblemoe.integrations.transformers.paths import decoders_of
from nibblemoe.kernels.block import Draw

_CACHE_NAMES = "cache", "past_key_values"  # in transformers 5.27 and 5.17
_UNDERSTOOD = {*_CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_WARPERS = {  # from the last to the first
    MinPLogitsWarper: "min_p",
    TopPLogitsWarper: "top_p",
    TopKLogitsWarper: "top_k",
    TemperatureLogitsWarper: "temperature",
}


def begin(
    model: PreTrainedModel, input_ids: torch.Tensor, logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList, generation_config: GenerationConfig, synced_gpus: bool = False,
    streamer: Any = None, **model_kwargs: Any,
) -> Callable[[], Any]:  # fmt: skip
    """Run the prompt, and give what does the rest of transformers' `_sample`.

    Raises:
        NotCapturable: Only that can serve this call.
    """
    config = generation_config
    cache_name = next((name for name in _CACHE_NAMES if model_kwargs.get(name) is not None), "")
    _check_call(model, input_ids, config, synced_gpus, model_kwargs, cache := model_kwargs.get(cache_name))
    returns_cache = bool(config.return_dict_in_generate or _private.is_callers_cache(cache))
    if returns_cache and not caches.is_convertible(cache):
        raise NotCapturable("the call passes or returns a cache with layers of a family's own")
    most = stopping_criteria.max_length or 2**31
    prompt = _prompt(model, input_ids, config, model_kwargs, cache, returns_cache, most)
    decoders = decoders_of(model, prompt)
    decoder, logits = decoders.start(model, prompt)

    def finish() -> Any:
        vocabulary = None if decoders.on_cpu else logits.shape[1]
        rules = _rules(config, logits_processor, stopping_criteria, most, kept := _Kept(config), vocabulary)
        rules.runs_ahead = (decoder.forgets_steps or not returns_cache) and not decoders.on_cpu
        batch = Batch(decoder, input_ids.long().contiguous(), logits, rules)
        for tokens in batch:
            if streamer is not None:
                streamer.put(tokens)
        sequences = batch.sequences.clone()
        if returns_cache:
            length = prompt.past + prompt.tokens.shape[1] + sequences.shape[1] - input_ids.shape[1] - 1
            caches.write(cache, decoder.states(length), length)
        decoders.give_back(decoder)
        if streamer is not None:
            streamer.end()
        results = {"sequences": sequences, "scores": kept.scores, "logits": kept.logits, cache_name: cache}
        return GenerateDecoderOnlyOutput(**results) if config.return_dict_in_generate else sequences

    return finish


def _check_call(
    model: PreTrainedModel, input_ids: torch.Tensor, config: GenerationConfig, synced_gpus: bool,
    keywords: dict[str, Any], cache: Any,
) -> None:  # fmt: skip
    asked = [
        name for name, value in keywords.items() if name not in _UNDERSTOOD and value is not None and value is not False
    ]
    asked += [name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)]
    asked += ["synced_gpus"] * bool(synced_gpus) + ["use_cache=False"] * (not config.use_cache)
    if asked:
        raise NotCapturable(f"the call has {asked[0]}")
    if config.is_assistant:
        raise NotCapturable("the model is another's assistant")
    if type(cache) is not DynamicCache or cache.offloading:
        raise NotCapturable(f"its {type(cache).__name__} is not a plain DynamicCache")
    if input_ids.device != model.device:
        raise NotCapturable(f"the prompt is on {input_ids.device}, and the model on {model.device}")


def _prompt(
    model: PreTrainedModel, input_ids: torch.Tensor, config: GenerationConfig, keywords: dict[str, Any], cache: Any,
    returns_cache: bool, most: int,
) -> Prompt:  # fmt: skip
    mask, positions, past = keywords.get("attention_mask"), keywords.get("position_ids"), int(cache.get_seq_length())
    slots = _private.mask_length(config) if mask is None else mask.shape[1]
    tokens = (input_ids[:, past:] if slots == input_ids.shape[1] else input_ids).long()
    count, batch = tokens.shape[1], len(tokens)
    if not count or slots not in (-1, past + count):
        raise NotCapturable("the prompt, its mask and the cache do not add up")
    if positions is None or positions.ndim != 2 or positions.shape[1] < count:
        raise NotCapturable("its positions are not one number for each token")
    starts = [0] * batch
    if mask is not None:
        mask = mask.bool().cpu()
        if (mask[:, :-1] > mask[:, 1:]).any() or not mask[:, -1].all():
            raise NotCapturable("its attention mask has padding elsewhere than on the left")
        starts = (~mask).sum(1).tolist()
    vocabulary = model.get_input_embeddings().num_embeddings
    if not 0 <= int(tokens.min()) <= int(tokens.max()) < vocabulary:
        raise ValueError(f"input_ids must be token ids from 0 to {vocabulary - 1}")
    states = caches.read(cache) if past else []
    if any(len(tensor) != batch for state in states for tensor in state if tensor is not None):
        raise NotCapturable("the cache is for another number of sequences")
    windows = caches.windows(cache, model.config.get_text_config().num_hidden_layers) if returns_cache else None
    positions = positions[:, -count:].long().expand(batch, -1)
    return Prompt(tokens, positions, starts, past, states, windows, past + count + most - input_ids.shape[1])


class _Kept:
    """What the caller wants of each step."""

    def __init__(self, config: GenerationConfig):
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None


def _rules(
    config: GenerationConfig, processors: LogitsProcessorList, criteria: StoppingCriteriaList, most: int, kept: _Kept,
    vocabulary: int | None,
) -> Rules:  # fmt: skip
    """`vocabulary` is given where a kernel can apply the warpers."""
    stops = [
        token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.flatten().tolist()
    ]
    others = [each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)]
    if not stops and any(hasattr(each, "eos_token_id") for each in others):
        stops = [-1]  # so that a sequence that has ended is padded
    steps = [_MinLength(each) if type(each) in _MinLength.KINDS else each for each in processors]
    draw = None
    if config.do_sample:
        draw = _take_warpers(steps, vocabulary) if vocabulary and kept.scores is None else Draw()
    padding = _private.padding_token(config)

    def score(sequences: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        if kept.logits is not None:
            kept.logits += (logits.clone(),)
        if kept.scores is not None or not all(isinstance(step, _MinLength) for step in steps):
            logits = logits.clone()  # a graph writes its next logits to the same memory
        for step in steps:
            logits = step(sequences, logits)
        if kept.scores is not None:
            kept.scores += (logits,)
        return logits

    def ended(sequences: torch.Tensor) -> torch.Tensor:
        return StoppingCriteriaList(others)(sequences, kept.scores)

    return Rules(most, stops, 0 if padding is None else int(padding), draw, score, ended if others else None)


def _take_warpers(steps: list[Any], vocabulary: int) -> Draw:
    """Removes the last of `steps` if the kernel that draws can apply them, which saves sorting the vocabulary."""
    found, rest = {}, list(steps)
    for kind, name in _WARPERS.items():
        if rest and type(last := rest[-1]) is kind:
            if (getattr(last, "filter_value", -torch.inf), getattr(last, "min_tokens_to_keep", 1)) != (-torch.inf, 1):
                break
            found[name] = getattr(rest.pop(), name)
    draw = Draw(**found)
    fits = 0 < draw.top_k <= Draw.MOST_TOP_K and vocabulary <= Draw.MOST_TOKENS and draw.top_p > 0
    if not fits and found.keys() != {"temperature"}:
        return Draw()
    steps[:] = rest
    return draw


class _MinLength:
    """Either of transformers' two processors for it, in one small launch where they take five over the vocabulary."""

    KINDS = MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

    def __init__(self, processor: Any):
        new = type(processor) is MinNewTokensLengthLogitsProcessor
        self._length = processor.prompt_length_to_skip + processor.min_new_tokens if new else processor.min_length
        self._given, self._stops = processor.eos_token_id.flatten(), None

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if sequences.shape[1] >= self._length:
            return scores
        if self._stops is None:
            self._stops = self._given[self._given.ge(0) & self._given.lt(scores.shape[1])].to(
                scores.device, torch.int64
            )
        return scores.index_fill_(1, self._stops, -torch.inf)

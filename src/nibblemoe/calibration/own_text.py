"""Text that the model writes for its own calibration.

Each token needs every layer, so here the whole model is in memory, with its experts rounded plainly to FP4.
"""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nibblemoe.calibration.openings import DOCUMENTS, REQUESTS
from nibblemoe.calibration.pace import time_left
from nibblemoe.calibration.streamed import StreamedModel
from nibblemoe.calibration.text import check_vocabulary, encode
from nibblemoe.generation.answer import Answer
from nibblemoe.generation.decoder import Sampler
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers import load_model
from nibblemoe.integrations.transformers.batch import answer_together
from nibblemoe.integrations.transformers.decode import check_prompt

_WINDOW, _BATCH = 256, 32  # a larger batch is faster, and its cache can outweigh the model
_LINES = 8  # of progress


class OwnText:
    name = "self"

    def __init__(self, model: StreamedModel, tokenizer: Any, tokens: int, seed: int, progress: Callable[[str], object]):
        self._model, self._tokenizer, self._seed, self._progress = model, tokenizer, seed, progress
        self._window = min(_WINDOW, model.positions or _WINDOW)
        chat = [[{"role": "user", "content": each}] for each in REQUESTS] if tokenizer.chat_template else []
        openings = [encode(tokenizer, each) for each in chat] + [tokenizer(each).input_ids for each in DOCUMENTS]
        # With fewer windows than openings, they are taken from all over the list.
        count = tokens // self._window
        stride = max(1, len(openings) / count)
        chosen = (openings[int(number * stride) % len(openings)] for number in range(count))
        self._prompts = [prompt[: self._window * 3 // 4] for prompt in chosen]
        check_vocabulary(list(itertools.chain(*self._prompts)), model)
        try:
            check_prompt(model.model, self._prompts[0])
        except ValueError as error:
            raise ValueError(f"{model.config.model_type} needs a file to calibrate on: {error}") from error
        self.tokens, self.identity = count * self._window, f"self, {count} windows, seed {seed}"

    def windows(self) -> torch.Tensor:
        """Drawn at temperature 1. After the end of an answer the model goes on, as it would in training."""
        source, device, prompts = self._model.config.source, self._model.device, self._prompts
        self._progress(f"Loading the model in FP4, to write {self.tokens} tokens")
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        model = load_model(source.name, device, dtype, quantize="nvfp4", revision=getattr(source, "commit", None))
        answers = [Answer(self._tokenizer, self._window - len(prompt), ()) for prompt in prompts]
        seeds = itertools.count(self._seed << 16)
        total, start, lines = sum(answer.limit for answer in answers), time.monotonic(), 0

        def draw(sampler: Sampler, logits: torch.Tensor) -> torch.Tensor:
            """Progress is told from here, since a hook on the model would keep it from its fused step."""
            nonlocal lines
            done = sum(len(answer.tokens) for answer in answers)
            if _LINES * done // total > lines:
                lines = _LINES * done // total
                self._progress(f"Writing its own text: {done / total:.0%}; {time_left(start, done, total)}")
            return sampler(logits)

        samplers = [partial(draw, Sampling(1.0, seed=next(seeds)).sampler(prompt)) for prompt in prompts]
        for batch in (slice(at, at + _BATCH) for at in range(0, len(prompts), _BATCH)):
            answer_together(model, prompts[batch], samplers[batch], answers[batch])
        del model
        gc.collect()  # a model refers to itself
        return torch.tensor([prompt + answer.tokens for prompt, answer in zip(prompts, answers, strict=True)])

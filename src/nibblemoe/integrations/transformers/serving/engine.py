"""The server's engine, with our decoder in place of `model.generate`.

Only transformers' generating thread touches the model, and so the GPU: it captures the graph, and replays it for one
request after another. The event loop turns its tokens into text.
"""

import asyncio
import queue
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import (
    Detokenizer,
    GenerateRunner,
    Modality,
    _StreamError,
    get_response_template,
    prompt_length,
)

from nibblemoe.generation.answer import Answer
from nibblemoe.generation.positions import room_for
from nibblemoe.generation.prompts import stop_tokens
from nibblemoe.generation.sampling import Sampling
from nibblemoe.integrations.transformers.decode import check_prompt
from nibblemoe.integrations.transformers.kept import KeptDecoder
from nibblemoe.integrations.transformers.serving.fields import Request

_DEFAULT_TOKENS = 1024


class Engine(EngineClient):
    """`settings` is the handlers' dict of generation arguments. It brings the "request", and takes the "answer"."""

    modality, use_cb = Modality.LLM, False

    def __init__(self, name: str, model: PreTrainedModel, tokenizer: Any, positions: int | None, compile: bool = False):
        self.positions, self._model, self._decoder = positions, model, KeptDecoder(model, compile=compile)
        self._ends = stop_tokens(model.generation_config, tokenizer)
        # In `transformers serve` the runner has a process of its own, and is reached through two queues.
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        runner = GenerateRunner(model, tokenizer, lambda *result: results.put(result))
        requests = SimpleNamespace(put=lambda call: getattr(runner, call[0])(*call[1:]))
        loader = SimpleNamespace(
            load_config=lambda name: (model.config, model.generation_config), load_processor=lambda name: tokenizer
        )
        super().__init__(name, loader, connection=(requests, results, 0))

    async def warm_up(self) -> None:
        """Compile and capture now, in the thread that will decode."""
        await self.submit(lambda *_: list(self._decoder.stream([0, 0], 2, Sampling())))

    def fail_requests(self) -> None:
        for number, (outcome, _) in self.pending_requests.items():
            self.requests_queue.put(("cancel", number))
            if not outcome.done():
                outcome.set_result(RuntimeError("the server is stopping"))

    async def finish(self) -> None:
        """Wait until the thread is out of PyTorch, where the interpreter's exit would abort it."""
        self.fail_requests()
        await self.submit(lambda *_: None)

    def generate_streaming(
        self, inputs: dict[str, Any], settings: dict[str, Any], response_parser: Any = None
    ) -> tuple[asyncio.Queue[Any], "_Reader"]:
        prompt, request = torch.as_tensor(inputs["input_ids"]).flatten().tolist(), settings["request"]
        check_prompt(self._model, prompt)
        sampling, stop = self._sampling(request), [request.stop] if isinstance(request.stop, str) else request.stop
        answer = settings["answer"] = Answer(self.processor, self._limit(request, prompt), self._ends, stop)
        reader = _Reader(self.processor, answer, response_parser)

        def write(*_: Any, streamer: Any) -> None:
            streamer.put(None)  # it passes over the prompt
            for token in self._decoder.stream(prompt, answer.limit, sampling):
                streamer.put(torch.tensor([token], device="cpu"))  # which raises once the request is cancelled
                if token in self._ends:
                    break

        async def wait() -> None:
            try:
                await self._send_request("submit", (write, ()), reader)
            except Exception as error:
                reader.items.put_nowait(_StreamError({"message": str(error), "type": "server_error"}))

        reader.task = asyncio.create_task(wait())
        return reader.items, reader

    async def generate_non_streaming(
        self, inputs: dict[str, Any], settings: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        """The text, the prompt's length, and the answer's ids."""
        items, reader = self.generate_streaming(inputs, settings)
        try:
            while (item := await items.get()) is not None:
                if isinstance(item, _StreamError):
                    raise RuntimeError(item.msg["message"])
        finally:
            reader.cancel()
        # The chat handler reads a model's reasoning and tool calls from the ids, and would find a stop string there.
        parsed = hasattr(settings["request"], "messages") and get_response_template(self.processor, self.model_config)
        return reader.answer.text, prompt_length(inputs), reader.kept if parsed else reader.drawn

    def _limit(self, request: Request, prompt: Sequence[int]) -> int:
        asked = getattr(request, "max_completion_tokens", None) or request.max_tokens
        limit = room_for(
            prompt, self.positions, asked or max(self.generation_config.max_new_tokens or 0, _DEFAULT_TOKENS)
        )
        if asked and limit < asked:
            raise ValueError(
                f"max_tokens: {asked} is more than {limit}, "
                f"since the prompt takes {len(prompt)} of the model's {self.positions} positions"
            )
        return limit

    def _sampling(self, request: Request) -> Sampling:
        """What the request leaves out is as in the model's generation_config.json."""
        names = ("temperature", "top_k", "top_p", "repetition_penalty")
        usual = {name: value for name in names if (value := getattr(self.generation_config, name)) is not None}
        usual["temperature"] = usual.get("temperature", 1.0) if self.generation_config.do_sample else 0.0
        asked = request.model_dump(include={*names, "seed", "frequency_penalty", "presence_penalty"}, exclude_none=True)
        bias = {int(token): value for token, value in request.logit_bias.items()}
        if max(bias, default=0) >= (vocabulary := self._model.get_input_embeddings().num_embeddings):
            raise ValueError(f"logit_bias: the model's token ids end at {vocabulary - 1}")
        return Sampling(**usual | asked, logit_bias=bias)


class _Reader(Detokenizer):
    """Takes a request's tokens as they come, and queues text, or with a parser also reasoning and tool calls."""

    def __init__(self, tokenizer: Any, answer: Answer, parser: Any):
        self.items: asyncio.Queue[Any] = asyncio.Queue()
        super().__init__(None, self.items, parser)
        self.answer, self._words, self._parsing = answer, tokenizer, parser is not None
        self.drawn: list[int] = []
        self.kept: list[int] = []  # those that are known to come before any stop string
        self._kept_characters = 0

    def put_token(self, token: int) -> None:
        answer = self.answer
        if answer.ended_by:
            return
        self.drawn.append(token)
        if (text := answer.add(token)) and not self._parsing:
            self.items.put_nowait(text)
        if answer.ended_by == "string":
            self._keep(self._words.encode(answer.text[self._kept_characters :], add_special_tokens=False))
        elif not answer.held:
            self._keep(self.drawn[len(self.kept) :])
        self.total_tokens = len(self.drawn)
        if answer.ended_by:
            self.end()
            self.cancel()

    def _keep(self, tokens: list[int]) -> None:
        self.kept += tokens
        self._kept_characters = len(self.answer.text)
        for token in tokens if self._parsing else ():
            super().put_token(token)

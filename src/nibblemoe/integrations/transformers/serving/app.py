"""transformers' FastAPI app, cut down to one model and the routes that write text."""

import asyncio
import inspect
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, GenerationState, canonical_model_id

from nibblemoe.generation.prompts import chat_text, prompt_tokens
from nibblemoe.integrations.transformers.serving.engine import Engine
from nibblemoe.integrations.transformers.serving.fields import ChatRequest, CompletionRequest, Request, checked, faults

_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/models", "/health"}
_GRACE_SECONDS = 5  # for clients to take their last bytes, once the server is told to stop


def build_app(engine: Engine) -> FastAPI:
    manager, state = _OneModel(engine), GenerationState()
    app = build_server(manager, _Chat(manager, state), _Completions(manager, state), None, None, None)
    app.router.routes[:] = [route for route in app.router.routes if route.path in _ROUTES]
    for kind in ValueError, RuntimeError, RequestValidationError, HTTPException:
        app.add_exception_handler(kind, _refusal)
    return app


def run(app: FastAPI, engine: Engine, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Until SIGINT or SIGTERM, at which the answers in progress end with an error."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            engine.fail_requests()
            await super().shutdown(sockets)

    with asyncio.Runner() as runner:
        try:
            runner.run(engine.warm_up())
            announce()
            runner.run(Server(config).serve([listener]))
        finally:
            runner.run(engine.finish())  # a task of its own, since Ctrl-C cancels the last


def _refusal(request: Any, error: Exception) -> Response:
    """In OpenAI's form."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, message = 400, f"expected a JSON object, as application/json: {faults(error.errors())}"
    else:
        status, message = 400 if isinstance(error, ValueError) else 500, str(error)
    body = {"error": {"message": message, "type": "server_error" if status == 500 else "invalid_request_error"}}
    return Response(json.dumps(body), status, media_type="application/json")


class _OneModel(ModelManager):
    """With `force_model`, a request that names another is refused."""

    def __init__(self, engine: Engine):
        super().__init__(engine.loader)
        self.force_model, self.engines = engine.model_id, {canonical_model_id(engine.model_id): engine}


class _Handler(BaseHandler):
    """Leaves a request's settings and limits to the engine."""

    fields: type[Request]

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        response = await super().handle_request(body, request_id)
        if isinstance(response, StreamingResponse):
            response.body_iterator = _then_done(response.body_iterator)
        return response

    def _validate_request(self, body: dict[str, Any]) -> None:
        checked(self.fields, body)

    def _build_generation_kwargs(self, body: dict[str, Any], usual: Any) -> dict[str, Any]:
        return {"request": checked(self.fields, body)}

    def _check_prompt_length(self, engine: Engine, inputs: Any) -> None:
        """`prompt_tokens` has, with RoPE scaling counted."""

    @staticmethod
    def _get_finish_reason(settings: dict[str, Any], tokens: int, tool_calls: bool = False) -> str:
        return "tool_calls" if tool_calls else settings["answer"].finish_reason


async def _then_done(events: Any) -> AsyncIterator[str]:
    async with aclosing(events):
        async for event in events:
            yield event
    yield "data: [DONE]\n\n"


class _Chat(_Handler, ChatCompletionHandler):
    fields = ChatRequest

    def render_messages(self, engine: Engine, messages: list[dict[str, Any]], body: dict[str, Any]) -> dict[str, Any]:
        tokenizer, variables = engine.processor, self._chat_template_kwargs(body)
        if not tokenizer.chat_template:
            raise ValueError("the model has no chat template; use /v1/completions")
        if own := sorted(variables.keys() & inspect.signature(tokenizer.apply_chat_template).parameters):
            raise ValueError(f"chat_template_kwargs: {own[0]} is not a variable of the template")
        variables |= {name: body[name] for name in ("tools", "reasoning_effort") if body.get(name)}
        text = chat_text(tokenizer, self.get_processor_inputs_from_messages(messages, engine.modality), **variables)
        return {"input_ids": prompt_tokens(tokenizer, text, engine.positions)}


class _Completions(_Handler, CompletionHandler):
    fields = CompletionRequest

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        request = checked(CompletionRequest, body)
        engine = self.model_manager.get_engine(request.model)
        # Ahead of transformers, which would tokenise a prompt of any length.
        await self.run_in_thread(prompt_tokens, engine.processor, request.prompt, engine.positions, special=True)
        return await super().handle_request(body, request_id)

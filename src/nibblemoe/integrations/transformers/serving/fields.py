"""What a request may hold. A field that would change the answer is obeyed, or refused by its name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

_Stop = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_NO_BEARING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)


class _Text(_Part):
    type: Literal["text"]
    text: str


class _Call(_Part):
    name: str
    arguments: str | dict[str, Any]


class _ToolCall(_Part):
    function: _Call


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Text] | str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Function(_Part):
    name: str


class _Tool(_Part):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Part):
    include_usage: bool | None = None


class _PlainText(_Part):
    type: Literal["text"]


class Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=64)] | _Stop = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: float | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    n: Literal[1] = 1
    logprobs: Literal[False] = False


class CompletionRequest(Request):
    prompt: str
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class ChatRequest(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: _PlainText | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


_Kind = TypeVar("_Kind", bound=Request)


def checked(kind: type[_Kind], body: dict[str, Any]) -> _Kind:
    """A null stands for a field's default."""
    try:
        return kind(**{name: value for name, value in body.items() if value is not None and name not in _NO_BEARING})
    except ValidationError as error:
        raise ValueError(faults(error.errors())) from error


def faults(errors: Any) -> str:
    """pydantic's first findings. Where a field has several forms, it names each in the place, as `list[_Text]`."""
    causes = []
    for error in errors[:3]:
        place = ".".join(str(part) for part in error["loc"] if "[" not in str(part) and part != "constrained-str")
        causes.append(f"{place}: {'is not supported' if error['type'] == 'extra_forbidden' else error['msg']}")
    return "; ".join(causes)

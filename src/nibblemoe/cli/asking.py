"""What `generate` and `chat` share: how tokens are drawn, and how a message becomes a prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nibblemoe.cli.options import option
from nibblemoe.generation.prompts import chat_text, prompt_tokens, utf8

if TYPE_CHECKING:
    from nibblemoe.generation.sampling import Sampling

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class AnswerOptions:
    system: Annotated[str | None, option(help="A system message to put first.")] = None
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0
    top_k: Annotated[int, typer.Option(min=0, help="Draw from this many tokens; 0 for all.")] = 0
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Draw from this much of the probability.")] = 1.0
    seed: Annotated[int | None, option(min=0, max=2**32 - 1, help="Of the draws.")] = None
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, makes the tokens of the prompt and the answer so far less likely.")
    ] = 1.0
    stop: Annotated[
        list[str] | None, option(metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None

    def __post_init__(self) -> None:
        utf8(self.system or "", "--system")
        if not all(utf8(string, "--stop") for string in self.stop or ()):
            raise typer.BadParameter("it is empty", param_hint="--stop")

    def sampling(self, number: int = 0) -> "Sampling":
        """For the answer of that number, whose seed is its own."""
        from nibblemoe.generation.sampling import Sampling

        seed = None if self.seed is None else self.seed + number
        return Sampling(self.temperature, self.top_k, self.top_p, seed, self.repetition_penalty)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    positions: int | None
    system: str | None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.system is not None and self._no_template:
            raise typer.BadParameter(f"it needs a chat template, and {self._no_template}", param_hint="--system")

    @property
    def _no_template(self) -> str | None:
        if self.raw:
            return "--raw leaves that out"
        return None if self.tokenizer.chat_template else "this tokenizer has none"

    def prompt(self, text: str) -> list[int]:
        if self._no_template:
            return prompt_tokens(self.tokenizer, text, self.positions, special=True)
        return self.messages([{"role": "user", "content": text}], remedy="; --raw leaves it out")

    def messages(self, messages: Messages, remedy: str = "") -> list[int]:
        if self._no_template:
            raise ValueError(f"messages need a chat template, and {self._no_template}")
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        try:
            text = chat_text(self.tokenizer, messages)
        except ValueError as error:
            raise ValueError(f"{error}{remedy}") from error
        return prompt_tokens(self.tokenizer, text, self.positions)

"""An answer's text as its tokens arrive, and the three ways in which it ends."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal


class Answer:
    """`text` only grows: half of a character, or what may be the start of a stop string, is held back.

    Args:
        limit: The most tokens.
        ends: Ids that end the answer and are no part of it.
        stop: Strings that do so.
    """

    def __init__(self, tokenizer: Any, limit: int, ends: Collection[int], stop: Collection[str] = ()):
        self._tokenizer, self.limit, self.ends, self._stop = tokenizer, limit, ends, stop
        self.tokens: list[int] = []
        self.text = self.held = ""
        self.ended_by: Literal["token", "string", "length"] | None = None
        # How a token reads depends on those before it, so each is decoded with the last that gave any text.
        self._context = self._decoded = 0

    @property
    def finish_reason(self) -> str:
        """In OpenAI's words."""
        return "length" if self.ended_by == "length" else "stop"

    def read(self, tokens: Iterable[int]) -> Iterator[str]:
        """What each token adds to `text`. None is drawn after the last."""
        for token in tokens:
            yield self.add(token)
            if self.ended_by:
                return

    def add(self, token: int) -> str:
        """What `token` adds to `text`."""
        if token in self.ends:
            self.ended_by = "token"
        else:
            self.tokens.append(token)
            self.ended_by = "length" if len(self.tokens) >= self.limit else None
        pending = self.held + self._decode()
        if found := [at for string in self._stop if (at := pending.find(string)) >= 0]:
            self.ended_by, pending = "string", pending[: min(found)]
        doubtful = (at for at in range(len(pending)) if any(string.startswith(pending[at:]) for string in self._stop))
        certain = len(pending) if self.ended_by else next(doubtful, len(pending))
        self.text, self.held = self.text + pending[:certain], pending[certain:]
        return pending[:certain]

    def _decode(self) -> str:
        before, after = (
            self._tokenizer.decode(self.tokens[self._context : end], skip_special_tokens=True)
            for end in (self._decoded, None)
        )
        if len(after) <= len(before) or (after.endswith("\N{REPLACEMENT CHARACTER}") and not self.ended_by):
            return ""
        self._context, self._decoded = self._decoded, len(self.tokens)
        return after[len(before) :]

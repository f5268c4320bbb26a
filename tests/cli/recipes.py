"""The examples in docs/commands.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"


def recipe(language, word):
    (code,) = (code for code in re.findall(rf"```{language}\n(.*?)```", PAGE.read_text("utf-8"), re.S) if word in code)
    return code

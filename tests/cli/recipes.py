"""The examples in the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def recipe(language, word, page="commands.md"):
    text = (DOCS / page).read_text("utf-8")
    (code,) = (code for code in re.findall(rf"```{language}\n(.*?)```", text, re.S) if word in code)
    return code

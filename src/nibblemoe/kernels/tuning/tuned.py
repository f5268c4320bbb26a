"""The file in which `nibblemoe tune` keeps the plans that beat the rules on one kind of card.

{"format": 1, "layers": {"nvfp4 w4a16 ...": {"16": "Gemv(...)", "32": null}}}

A call takes the entry of the nearest number of tokens, within a factor of 1.5. null leaves it to the rules.
"""

import json
import logging
import math
import os
import re
from pathlib import Path

from nibblemoe.kernels.spec import LayerSpec

FOLDER_VARIABLE = "NIBBLEMOE_TUNING"
_FORMAT = 1  # rises when a plan's fields change, or the kernels change enough to make old timings wrong
_log = logging.getLogger("nibblemoe")

Tuned = dict[str, dict[int, str | None]]  # by `key_of`, then by tokens, a plan's repr


def path_for(card: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get(FOLDER_VARIABLE) or caches / "nibblemoe").expanduser()
    return folder / (re.sub(r"\W+", "-", card.lower()).strip("-") + ".json")


def key_of(layer: LayerSpec, top_k: int) -> str:
    sizes = (
        f"hidden {layer.hidden}, inner {layer.inner}, {layer.experts} of {layer.routed_experts} experts, top-{top_k}"
    )
    traits = ["no gate"] * (not layer.gated) + ["portable"] * layer.portable
    return ", ".join([f"{layer.format} {layer.precision}", sizes, *traits])


def look_up(tuned: Tuned, layer: LayerSpec, tokens: int, top_k: int) -> tuple[int, str] | None:
    """The tokens that were timed, and the plan that won."""
    plans = tuned.get(key_of(layer, top_k), {})
    nearest = min(plans, key=lambda timed: abs(math.log(timed / tokens)), default=0)
    return (nearest, plan) if (plan := plans.get(nearest)) and 1 / 1.5 <= nearest / tokens <= 1.5 else None


def read(path: Path) -> Tuned:
    """Empty if there is no such file. One that cannot be used is a ValueError that names it."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError("it is from a release with other kernels")
        layers = {key: {int(tokens): plan for tokens, plan in plans.items()} for key, plans in stored["layers"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path}: it is not a file that `nibblemoe tune` wrote") from error
    if any(
        tokens < 1 or not isinstance(plan, str | None) for plans in layers.values() for tokens, plan in plans.items()
    ):
        raise ValueError(f"{path}: it is not a file that `nibblemoe tune` wrote")
    return layers


def load(card: str) -> Tuned:
    try:
        return read(path_for(card))
    except (ValueError, RuntimeError) as error:  # the second, if there is no home folder
        _log.warning("the tuned plans are not used: %s", error)
        return {}


def to_text(tuned: Tuned) -> str:
    return json.dumps({"format": _FORMAT, "layers": tuned}, indent=1) + "\n"

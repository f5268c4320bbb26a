"""The largest sizes that a config may state. transformers would spend minutes and gigabytes on far larger ones."""

import re
from collections.abc import Collection

from nibblemoe.checkpoint.errors import CheckpointError
from nibblemoe.checkpoint.models.values import Settings

MAX_DEPTH = 32  # of objects and lists within each other
# The first pattern that matches a whole key gives its limit.
_LIMITS = {
    r"(\w+_)?(num|n|encoder|decoder)_(\w+_)?layers|depths?|mamba_(expand|d_state)|spatial_merge_size": 1024,
    r"\w*(head_dim|head_size|rotary_dim|heads|labels|experts)|block_size": 65536,
    r"(moe_)?(hidden|intermediate)_size": 2**20,
}


def check_limits(config: Settings, where: str, but: Collection[str] = ()) -> None:
    def check(key: str, value: object, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{where}: {key} is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict):
            for inner, each in value.items():
                check(str(inner), each, depth + 1)
        elif isinstance(value, list):
            for each in value:
                check(key, each, depth + 1)
        elif isinstance(value, int | float) and value > min(_LIMITS.values()) and key not in but:
            most = next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, key)), value)
            if value > most:
                raise CheckpointError(f"{where}: {key} must be at most {most}, got {value}")

    check("", config, 0)

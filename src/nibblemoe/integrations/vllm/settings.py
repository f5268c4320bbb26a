"""The plug-in's environment variables, and the version of vLLM that it was tested with."""

import os

SWITCH = "NIBBLEMOE_VLLM"
PRECISION = "NIBBLEMOE_VLLM_PRECISION"
TESTED_VERSION = "0.35.0"


def enabled() -> bool:
    return _choice(SWITCH, "0", "1", "force") != "0"


def precision() -> str:
    return _choice(PRECISION, "w4a16", "w4a8")


def _choice(variable: str, default: str, *others: str) -> str:
    value = os.environ.get(variable) or default
    if value != default and value not in others:
        raise ValueError(f"{variable} must be one of {', '.join((default, *others))}, got {value!r}")
    return value

"""The plug-in's environment variables, and the version of vLLM that it was tested with."""

import os
import warnings

SWITCH = "NIBBLEMOE_VLLM"
PRECISION = "NIBBLEMOE_VLLM_PRECISION"
TESTED_VERSION = "0.35.0"


def enabled() -> bool:
    return _choice(SWITCH, "0", "1", "force") != "0"


def precision() -> str:
    return _choice(PRECISION, "w4a16", "w4a8")


def check_version(version: str) -> None:
    """The plug-in builds on vLLM's internals, which change between releases in ways that can give wrong numbers."""
    if version.partition("+")[0] == TESTED_VERSION:  # what follows a plus names the build, as in +cu129
        return
    untested = f"nibblemoe's plug-in was tested with vLLM {TESTED_VERSION}, and this is vLLM {version}"
    if os.environ.get(SWITCH) != "force":
        raise RuntimeError(
            f"{untested}. Install vllm=={TESTED_VERSION}, unset {SWITCH} to use vLLM's own kernels, "
            f"or set {SWITCH}=force to try this version."
        )
    warnings.warn(f"{untested}: compare its output with vLLM's own before you rely on it", stacklevel=2)


def _choice(variable: str, default: str, *others: str) -> str:
    value = os.environ.get(variable) or default
    if value != default and value not in others:
        raise ValueError(f"{variable} must be one of {', '.join((default, *others))}, got {value!r}")
    return value

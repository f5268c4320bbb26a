"""A vLLM plug-in that runs the routed experts of FP4 checkpoints on nibblemoe's kernels.

vLLM calls `register` in each of its processes, wherever nibblemoe is installed. So this module imports nothing of vLLM,
and does nothing, until NIBBLEMOE_VLLM is set.
"""

from importlib import metadata

from nibblemoe.integrations.vllm import settings


def register() -> None:
    """The `vllm.general_plugins` entry point. It may be called more than once."""
    if not settings.enabled():
        return
    settings.precision()  # a mistake should stop the server before it reads a model

    from nibblemoe.integrations.vllm.versions import check_version

    check_version(metadata.version("vllm"))

    from nibblemoe.integrations.vllm import configs

    configs.install()

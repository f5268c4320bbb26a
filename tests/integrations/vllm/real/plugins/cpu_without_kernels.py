"""A `vllm.platform_plugins` entry point for the tests; the folder beside this file declares it."""


def platform():
    return "tests.integrations.vllm.real.cpu_platform.CpuWithoutKernels"

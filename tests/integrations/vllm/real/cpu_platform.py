"""The device that vLLM sees in these tests."""

from vllm.platforms.cpu import CpuPlatform


class CpuWithoutKernels(CpuPlatform):
    """vLLM's CPU platform, less the two steps that need binaries which the official wheel does not have."""

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return "tests.integrations.vllm.real.cpu_communicator.Communicator"

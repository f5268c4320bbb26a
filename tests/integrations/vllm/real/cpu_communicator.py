"""The two collectives that data parallelism needs, which vLLM has only for accelerators."""

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        assert len(set(sizes)) == 1
        return [self.all_gather(tensor, dim) for tensor in input_]

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group]

"""Expert and tensor parallelism on torch.distributed.

split      cuts a layer, or every layer of a model, among the ranks of a group, once they agree on what it is
experts    the module that results: a shard, and the collectives around it
dispatch   takes tokens to the ranks that hold their experts, and brings the results back
ranks      a process group and its collectives
"""

from nibblemoe.layers.shard import ExpertsShard
from nibblemoe.parallel.experts import ParallelExperts
from nibblemoe.parallel.split import expert_parallel, shard_experts, tensor_parallel

__all__ = ["ExpertsShard", "ParallelExperts", "expert_parallel", "shard_experts", "tensor_parallel"]

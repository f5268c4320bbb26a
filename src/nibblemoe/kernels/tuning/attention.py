"""Which attention kernel serves a call, and with what tile. The rules were fitted on an H100.

They see shapes only: the lengths stay on the device, so a table's capacity stands in for them.
"""

from typing import NamedTuple

from nibblemoe.kernels.tuning.device import Gpu
from nibblemoe.kernels.tuning.planner import planner

MOST_SPLITS = 128
LONG = 2048  # keys, beyond which one program could keep the others waiting


class Problem(NamedTuple):
    tokens: int
    sequences: int
    ragged: bool  # the tokens come with offsets
    kv_heads: int
    group: int
    head_size: int
    capacity: int  # the most keys of a sequence
    reach: int  # the most keys that one query can see

    def items(self, rows: int) -> int:
        """Tiles of `rows`. With offsets it is a bound, which counts the tokens outside them as two sequences."""
        if self.ragged:
            return self.kv_heads * (self.tokens * self.group // rows + self.sequences + 2)
        return self.kv_heads * self.sequences * -(-self.group // rows)

    def busy(self, rows: int) -> int:
        """About how many of those have work."""
        return self.kv_heads * max(self.sequences, self.tokens * self.group // rows, 1)


class Plan(NamedTuple):
    block_m: int  # rows of a tile
    block_n: int  # keys of a step
    warps: int
    stages: int
    splits: int = 1  # programs that can share a tile's keys
    filling: int = 1  # those that always do; a long sequence takes more
    wgmma: bool = False


def _faults(plan: Plan, problem: Problem, gpu: Gpu) -> dict[str, bool]:
    return {
        f"sm_{gpu.arch} has no wgmma": plan.wgmma and not gpu.wgmma,
        "the wgmma kernel takes 128 rows, and no splits": plan.wgmma and (plan.block_m, plan.splits) != (128, 1),
        f"it needs 1 <= filling <= splits <= {MOST_SPLITS}": not 1 <= plan.filling <= plan.splits <= MOST_SPLITS,
    }


@planner("attention", Plan, _faults)
def choose(problem: Problem, gpu: Gpu) -> Plan:
    rows = -(-problem.tokens * problem.group // max(problem.sequences, 1))
    gains_by_splits = 3 * problem.busy(32) <= 2 * gpu.num_sms and problem.reach > 1024
    if rows > gpu.attention_rows and problem.capacity > 64 and not gains_by_splits:
        return wgmma(problem) if gpu.wgmma else large_tile(problem)
    return split(problem, small_tile(problem, rows), gpu.num_sms)


def wgmma(problem: Problem) -> Plan:
    """Many rows a sequence, on Hopper."""
    return Plan(128, 64 if problem.head_size == 256 else 128, 4, 8 if problem.head_size == 64 else 5, wgmma=True)


def large_tile(problem: Problem) -> Plan:
    """Many rows a sequence, within the 99 KB of shared memory that every GPU has."""
    return {64: Plan(128, 64, 8, 3), 128: Plan(128, 32, 8, 3), 256: Plan(32, 32, 4, 2)}[problem.head_size]


def small_tile(problem: Problem, rows: int) -> Plan:
    """Few rows a sequence, so reading the cache is all that counts."""
    keys, warps = {64: (64, 4), 128: (32, 2), 256: (32, 4)}[problem.head_size]
    return Plan(16, keys, warps, 3) if rows <= 16 else Plan(32, keys, 4, 3)


def split(problem: Problem, plan: Plan, num_sms: int) -> Plan:
    """Share out the keys until there are two programs an SM, and further where a sequence may be long."""
    programs = problem.busy(plan.block_m)
    filling = max(min(2 * num_sms // programs, problem.reach // (2 * plan.block_n), MOST_SPLITS), 1)
    balancing = min(problem.reach // LONG, 16 * num_sms // programs, MOST_SPLITS)
    return plan._replace(splits=max(filling, balancing), filling=filling)

"""Which attention kernel serves a call, and with what tile. The rules were fitted on an H100.

They see shapes only: the lengths stay on the device, so a table's capacity stands in for them.
"""

from typing import NamedTuple

MOST_SPLITS = 128


class Problem(NamedTuple):
    tokens: int
    sequences: int
    ragged: bool  # the tokens come with offsets
    kv_heads: int
    group: int
    head_size: int
    reach: int  # the most keys that one query can see

    def programs(self, rows: int) -> int:
        """For tiles of `rows`. With offsets it is a bound, which counts the tokens outside them as two sequences."""
        if self.ragged:
            return self.kv_heads * (self.tokens * self.group // rows + self.sequences + 2)
        return self.kv_heads * self.sequences * -(-self.group // rows)


class Plan(NamedTuple):
    rows: int
    keys: int  # in a step
    warps: int
    stages: int
    splits: int = 1  # programs that share a tile's keys
    least_steps: int = 1  # of a split: a short sequence leaves the later splits empty
    wgmma: bool = False


def choose(problem: Problem, arch: int, processors: int) -> Plan:
    rows = -(-problem.tokens * problem.group // max(problem.sequences, 1))
    busy = problem.kv_heads * problem.tokens * problem.group // 128
    if rows > 64 and (4 * busy > processors or problem.reach <= 1024):
        return wgmma(problem) if arch == 90 else wide(problem)
    return split(problem, narrow(problem, rows), processors)


def wgmma(problem: Problem) -> Plan:
    """Many rows a sequence, on Hopper."""
    keys, stages = (64, 5) if problem.head_size == 256 else (128, 6)
    return Plan(128, keys, 4, stages, wgmma=True)


def wide(problem: Problem) -> Plan:
    """Many rows a sequence, within the 99 KB of shared memory that every GPU has."""
    return {64: Plan(128, 64, 8, 3), 128: Plan(128, 32, 8, 3), 256: Plan(32, 32, 4, 2)}[problem.head_size]


def narrow(problem: Problem, rows: int) -> Plan:
    """Few rows a sequence, so reading the cache is all that counts."""
    return Plan(16 if rows <= 16 else 32, 32 if problem.head_size == 256 else 64, 4, 3)


def split(problem: Problem, plan: Plan, processors: int, resident: int = 3) -> Plan:
    """Share out the keys until the GPU is full, and further where one long sequence could keep the others waiting."""
    programs = problem.kv_heads * max(problem.sequences, problem.tokens * problem.group // plan.rows, 1)
    steps = max(-(-problem.reach // plan.keys), 1)
    filling = max(resident * processors // programs, 1)
    balancing = min(problem.reach // 4096, 16 * processors // programs)
    splits = min(max(filling, balancing), -(-steps // 2), MOST_SPLITS)
    return plan._replace(splits=splits, least_steps=2 if splits <= filling else 512 // plan.keys)

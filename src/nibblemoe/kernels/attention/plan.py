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

    def items(self, rows: int) -> int:
        """Tiles of `rows`. With offsets it is a bound, which counts the tokens outside them as two sequences."""
        if self.ragged:
            return self.kv_heads * (self.tokens * self.group // rows + self.sequences + 2)
        return self.kv_heads * self.sequences * -(-self.group // rows)

    def busy(self, rows: int) -> int:
        """About how many of those have work."""
        return self.kv_heads * max(self.sequences, self.tokens * self.group // rows, 1)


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
    unsplit = 4 * problem.busy(128) > processors or problem.reach <= 1024
    if unsplit and rows > (32 if arch == 90 else 64):
        return wgmma(problem) if arch == 90 else wide(problem)
    return split(problem, narrow(problem, rows), processors)


def wgmma(problem: Problem) -> Plan:
    """Many rows a sequence, on Hopper."""
    return Plan(128, 64 if problem.head_size == 256 else 128, 4, 8 if problem.head_size == 64 else 5, wgmma=True)


def wide(problem: Problem) -> Plan:
    """Many rows a sequence, within the 99 KB of shared memory that every GPU has."""
    return {64: Plan(128, 64, 8, 3), 128: Plan(128, 32, 8, 3), 256: Plan(32, 32, 4, 2)}[problem.head_size]


def narrow(problem: Problem, rows: int) -> Plan:
    """Few rows a sequence, so reading the cache is all that counts."""
    keys, warps = {64: (64, 4), 128: (32, 2), 256: (32, 4)}[problem.head_size]
    return Plan(16, keys, warps, 3) if rows <= 16 else Plan(32, keys, 4, 3)


def split(problem: Problem, plan: Plan, processors: int, resident: int = 2) -> Plan:
    """Share out the keys until the GPU is full, and further where one long sequence could keep the others waiting."""
    programs = problem.busy(plan.rows)
    steps = max(-(-problem.reach // plan.keys), 1)
    filling = max(resident * processors // programs, 1)
    balancing = min(problem.reach // 4096, 16 * processors // programs)
    splits = min(max(filling, balancing), -(-steps // 2), MOST_SPLITS)
    return plan._replace(splits=splits, least_steps=2 if splits <= filling else 512 // plan.keys)

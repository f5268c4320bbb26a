"""The ranks that share a layer, and the collectives among them. Every rank must make every call."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from nibblemoe.layers.share import Cut

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    group: dist.ProcessGroup
    cut: Cut  # this process's place among them

    @staticmethod
    def of(group: dist.ProcessGroup | DeviceMesh | None) -> Ranks:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "there is no process group: start with torchrun, and call torch.distributed.init_process_group first"
            )
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f'group must be one dimension of a mesh, such as mesh["ep"], got {group}')
            group = group.get_group()
        elif group is None:
            group = dist.group.WORLD
        elif group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of this group")
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup, a DeviceMesh or None, got {type(group).__name__}")
        return Ranks(group, Cut(dist.get_rank(group), dist.get_world_size(group)))

    @property
    def members(self) -> list[int]:
        """Their ranks in the world."""
        return dist.get_process_group_ranks(self.group)

    def gather(self, value: T, device: torch.device) -> list[T]:
        """Each rank's `value`. NCCL passes objects through the current GPU, which has to be this rank's own."""
        values: list[Any] = [None] * self.cut.size
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, term: torch.Tensor, *, in_order: bool) -> torch.Tensor:
        """The sum of the ranks' terms; `term` may be overwritten.

        An all-reduce adds in an order that depends on the tensor's size and on the place in it. `in_order` gathers
        the terms and adds them by rank, so that a row's bits do not depend on the other rows.
        """
        if not in_order:
            dist.all_reduce(term, group=self.group)
            return term
        terms = [torch.empty_like(term) for _ in range(self.cut.size)]
        dist.all_gather(terms, term, self.group)
        return sum(terms[1:], terms[0].float()).to(term.dtype)

    def exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send the next `sent[r]` of `rows` to each rank r in turn, and return what arrives, in the same order."""
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, self.group)
        return arrived

    def __deepcopy__(self, memo: dict[int, Any]) -> Ranks:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a layer that is joined to a process group cannot be pickled; save its `shard` instead")

"""The processes that share a layer, and what they send each other."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    group: "dist.ProcessGroup | None"
    own: int
    count: int

    @staticmethod
    def of(group: "dist.ProcessGroup | None") -> "Ranks":
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                "sharding needs a process group, got none; call torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group must be a ProcessGroup that this process belongs to, got {group!r}; "
                "for a DeviceMesh pass mesh.get_group(name)"
            )
        return Ranks(group, dist.get_rank(group), dist.get_world_size(group))

    def __str__(self) -> str:
        return f"rank {self.own} of {self.count}"

    def gather(self, part: Tensor) -> Tensor:
        """Return every rank's ``part``, as [ranks, ...]."""
        parts = part.new_empty(self.count, *part.shape)
        dist.all_gather(list(parts), part.contiguous(), self.group)
        return parts

    def gather_objects(self, part: object) -> list[Any]:
        """Like ``gather``, through the host."""
        parts = [None] * self.count
        dist.all_gather_object(parts, part, self.group)
        return parts

    def sum(self, part: Tensor) -> Tensor:
        """Replace ``part`` by the sum of every rank's, and return it."""
        if part.numel():
            dist.all_reduce(part, group=self.group)
        return part

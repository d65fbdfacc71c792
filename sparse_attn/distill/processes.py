"""The processes of a run: one, or those that torchrun or ``accelerate launch`` started, joined by DDP."""

from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparse_attn.config import check_count


class Processes:
    """The processes, each of which takes some ``rows`` of a step's ``batch``. Making one selects its GPU."""

    def __init__(self, batch: int | None = None) -> None:
        self._owns_group = not torch.distributed.is_initialized()
        self._state = PartialState(cpu=not torch.cuda.is_available())
        self.count = self._state.num_processes
        self.is_main = self._state.is_main_process
        self.batch = self.count if batch is None else check_count("batch", batch)
        if self.batch % self.count:
            raise ValueError(f"--batch must be a multiple of the {self.count} processes, got {batch}")
        self.rows = range(self._state.process_index, self.batch, self.count)
        self._replica: DistributedDataParallel | None = None

    def check_same_step(self, step: int, folder: Path) -> None:
        if len(steps := set(gather_object([step]))) > 1:
            raise ValueError(
                f"every process must see the same checkpoint in {folder}, got steps {sorted(steps)}; "
                "choose a folder that all machines share"
            )

    def replicate(self, student: nn.Module) -> None:
        """Give all the first one's weights."""
        if self.count > 1:
            self._replica = DistributedDataParallel(_Idle(student))

    def average_gradients(self) -> None:
        """Average those that the replicated student has accumulated so far."""
        if self._replica is not None:
            self._replica(torch.zeros((), device=self._state.device)).backward()

    def mean(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        own = torch.tensor(values, dtype=torch.float64, device=self._state.device)
        return (reduce(own, "sum") / self.count).tolist()

    def finish(self) -> None:
        """Wait for the others one last time. A process group that the caller made stays."""
        # As the group's last owner, DDP would join Gloo's threads while holding the GIL that they need.
        self._replica = None
        if self.count > 1:
            self._state.wait_for_everyone()
            if self._owns_group:
                self._state.destroy_process_group()


class _Idle(nn.Module):
    """Adds zero to every gradient.

    DDP averages during a backward pass that reaches all weights, and each of ours reaches one layer.
    """

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, zero: Tensor) -> Tensor:
        return zero * torch.stack([weight.sum() for weight in self.parameters()]).sum()

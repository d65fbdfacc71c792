"""The processes of a run: one, or those that torchrun or ``accelerate launch`` started, joined by DDP."""

from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn


class Processes:
    """Making one selects this process's GPU. It takes some ``rows`` of each ``batch``, by default one."""

    def __init__(self, batch: int | None = None) -> None:
        self._accelerator = Accelerator(mixed_precision="no", cpu=not torch.cuda.is_available())
        self.count, self.leads = self._accelerator.num_processes, self._accelerator.is_main_process
        self.batch = batch or self.count
        if self.batch % self.count:
            raise ValueError(f"--batch must be a multiple of the {self.count} processes, got {batch}")
        self.rows = range(self._accelerator.process_index, self.batch, self.count)

    def check_same_step(self, step: int, folder: Path) -> None:
        if len(steps := set(gather_object([step]))) > 1:
            raise ValueError(
                f"every process must see the same checkpoint in {folder}, got steps {sorted(steps)}; "
                "choose a folder that all machines share"
            )

    def replicate(self, student: nn.Module) -> Callable[[], None]:
        """Give all the first one's weights. Return a call that averages the gradients accumulated so far."""
        if self.count == 1:
            return lambda: None
        replica = self._accelerator.prepare_model(_Idle(student), device_placement=False)
        zero = torch.zeros((), device=self._accelerator.device)
        return lambda: replica(zero).backward()

    def mean(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        own = torch.tensor(values, dtype=torch.float64, device=self._accelerator.device)
        return (self._accelerator.reduce(own, "sum") / self.count).tolist()

    def part(self) -> None:
        """Wait for the others one last time."""
        if self.count > 1:
            self._accelerator.wait_for_everyone()
            self._accelerator.end_training()


class _Idle(nn.Module):
    """Adds zero to every gradient.

    DDP averages during a backward pass that reaches all weights, and a course's passes each reach one layer.
    """

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, zero: Tensor) -> Tensor:
        return zero * torch.stack([weight.sum() for weight in self.parameters()]).sum()

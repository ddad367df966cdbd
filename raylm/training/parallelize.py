"""The one place where a model is moved to its device, compiled and wrapped for data parallelism.

The order is fixed:

1. `prepare_model` moves the model and switches on compilation and activation checkpointing. This comes before the
   optimizer is built, so that the optimizer holds the parameters on the device.
2. `apply_ddp` wraps the model. This is repeated whenever the set of trainable parameters changes.

Neither step replaces a submodule, so parameter names are the same with and without them. That is why a checkpoint
loads under any combination of compilation, activation checkpointing and world size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raylm.models.family import Batch, Family, Outcome, State
from raylm.ops.dispatch import device_type, is_simulating, use_fast_path
from raylm.settings.config import TrainSettings
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup

Objective = Callable[[Batch, State], Outcome]


def prepare_model(model: Family, settings: TrainSettings, device: torch.device, precision: str) -> Family:
    # Mixed precision is autocast over float32 weights, so only fp64 changes the weights' type.
    if not is_simulating():  # Fake tensors cannot be moved, and need not be.
        model.to(device, torch.float64 if precision == "fp64" else torch.float32)
    wants_compile = device_type(device) == "cuda" if settings.compile == "auto" else settings.compile
    with hardware.autocast(device, precision):
        should_compile = wants_compile and use_fast_path("compile", next(model.parameters()))
    model.accelerate(should_compile, settings.recompute)
    return model


class _ObjectiveModule(nn.Module):
    """Makes a family's `objective` the `forward` of a module, since DDP only tracks calls to `forward`."""

    def __init__(self, model: Family) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, state: State) -> Outcome:
        return self.model.objective(batch, state)


def apply_ddp(model: Family, process_group: ProcessGroup) -> Objective:
    """Return the model's objective as a function whose backward pass averages the gradients over all ranks."""
    if process_group.world_size == 1:
        return model.objective
    return DistributedDataParallel(
        _ObjectiveModule(model),
        # Every rank updates its buffers from the same all-reduced sums, so they are equal already.
        broadcast_buffers=False,
        # Without this, DDP regroups its buckets after the first step, and a resumed run would round differently from
        # an uninterrupted one. It also allows models in which some parameters get no gradient.
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
    )


def gradient_sync(objective: Objective, *, enabled: bool) -> AbstractContextManager[None]:
    """A block for one forward and backward pass. With `enabled=False`, DDP only accumulates gradients locally."""
    if isinstance(objective, DistributedDataParallel) and not enabled:
        return objective.no_sync()
    return nullcontext()

"""The one place where a model is built, moved to its device, compiled and spread over the ranks.

`parallelize` returns a `Parallel`, through which the rest of training calls the model. This module has the kind that
keeps a whole model on each rank (DDP), and `raylm.training.fsdp` has the kind that shards it.

The model is moved or sharded before the optimizer is built, so that the optimizer holds the final parameters. Nothing
replaces a submodule, so parameter names never change. That is why a checkpoint loads under any combination of kind,
compilation, activation checkpointing and world size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch, Family, Outcome, State
from raylm.ops.dispatch import device_type, is_simulating, use_fast_path
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup

T = TypeVar("T")


def parallelize(
    blueprint: Blueprint, config: Config, process_group: ProcessGroup, *, for_loading: bool = False
) -> "Parallel":
    """Build the model in the way that `train.parallel` asks for. With `for_loading`, stored weights will follow."""
    if config.train.parallel == "fsdp" and process_group.world_size > 1:
        from raylm.training.fsdp import FullySharded  # It imports this module.

        return FullySharded.build(blueprint, config, process_group, for_loading=for_loading)
    return Parallel(blueprint.build(config.train.seed, for_loading=for_loading), config, process_group)


class Caller(nn.Module):
    """Runs a function that uses the model as the `forward` of a module, since DDP and FSDP only track `forward`."""

    def __init__(self, model: Family) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class Parallel:
    """A whole model on each rank. With several ranks, DDP averages their gradients."""

    # Whether running the model is a collective, so that every rank must make the same passes in the same order.
    needs_lockstep = False

    def __init__(self, model: Family, config: Config, process_group: ProcessGroup) -> None:
        self.model = model
        self.config = config
        self.process_group = process_group
        self.device = process_group.device
        self.precision = hardware.precision_on(self.device, config.train.precision)
        # Mixed precision is autocast over float32 weights, so only fp64 changes the weights' type.
        self.dtype = torch.float64 if self.precision == "fp64" else torch.float32
        self._ddp: DistributedDataParallel | None = None
        self._place()

        settings = config.train
        wants_compile = device_type(self.device) == "cuda" if settings.compile == "auto" else settings.compile
        with self.autocast():
            probe = torch.empty(0, device=self.device, dtype=self.dtype)
            should_compile = wants_compile and use_fast_path("compile", probe)
        model.accelerate(should_compile, settings.recompute)

    def _place(self) -> None:
        if not is_simulating():  # Fake tensors cannot be moved, and need not be.
            self.model.to(self.device, self.dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        # Autocast's cache would keep a half-precision copy of every weight, even under activation checkpointing.
        return hardware.autocast(self.device, self.precision, cache_weights=not self.config.train.recompute)

    def begin_step(self, step: int) -> None:
        trainable_set_changed = self.model.begin_step(step)
        # DDP fixes the trainable parameters when it is built, so after a change it must be built again.
        if self.process_group.world_size > 1 and (trainable_set_changed or self._ddp is None):
            self._ddp = DistributedDataParallel(
                Caller(self.model),
                # Every rank updates its buffers from the same all-reduced sums, so they are equal already.
                broadcast_buffers=False,
                # Without this, DDP regroups its buckets after the first step, and a resumed run would round differently
                # from an uninterrupted one. It also allows models in which some parameters get no gradient.
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def objective(self, batch: Batch, state: State) -> Outcome:
        """Run the model's objective so that its backward pass averages the gradients over all ranks."""
        if self._ddp is None:
            return self.model.objective(batch, state)
        return self._ddp(self.model.objective, batch, state)

    def gradient_sync(self, *, enabled: bool) -> AbstractContextManager[None]:
        """A block for one forward and backward pass. With `enabled=False`, more passes of this update follow."""
        return nullcontext() if enabled or self._ddp is None else self._ddp.no_sync()

    def total_norm(self, local_norm: Tensor) -> Tensor:
        """Turn the norm of this rank's gradients into that of the whole model's."""
        return local_norm

    def infer(self, function: Callable[[], T]) -> T:
        """Return `function()`, which may call any of the model's methods, but takes no gradient."""
        return function()

"""Following a real training step on fake tensors, which have shapes and types but no memory or values.

This counts a step's peak memory for any device, on any machine and in seconds. The step takes that device's fast paths.
It is not compiled, and compiling usually needs less memory. The workspaces of cuBLAS and NCCL are not counted.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raylm.models.blueprint import Blueprint
from raylm.models.family import Sums
from raylm.ops import dispatch
from raylm.settings.config import Config
from raylm.settings.gpus import GPU
from raylm.training import sharding_plan
from raylm.training.distributed import ProcessGroup
from raylm.training.optimizers import OPTIMIZERS
from raylm.training.parallelize import parallelize
from raylm.training.sharded import local
from raylm.training.speed import LR_SCALE, random_sequences
from raylm.training.step import TrainStep

# A model that reads a tensor's values, or whose shapes depend on them, cannot be followed without the values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


class StepCounts(NamedTuple):
    """The figures of one worker that holds the whole model. Sizes are in bytes."""

    peak_memory_bytes: int
    host_reads: int  # How often an update makes the host wait for the device.
    gradients: int
    state: int  # The part of the peak that FSDP shards: weights, gradients, optimizer state and any average.
    largest_block: int  # The weights of the largest block that FSDP gathers, and of all that lies outside the blocks.
    outside_blocks: int


class MemoryCounter(TorchDispatchMode):
    """Adds up the sizes of all tensors that were made under it and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.current = 0
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, Tensor):
                self.count(local(output).untyped_storage())
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        """Note a storage's present size. That of a view, or of an in-place operation's result, is known already."""
        if storage not in self._sizes:
            self._sizes[storage] = [0]
            weakref.finalize(storage, self._release, self._sizes[storage])
        size = self._sizes[storage]
        self.current += storage.nbytes() - size[0]
        self.peak = max(self.peak, self.current)
        size[0] = storage.nbytes()

    def _release(self, size: list[int]) -> None:
        self.current -= size[0]


@dataclass(frozen=True)
class SimulatedGroup(ProcessGroup):
    """Stands in for a step's copy from the device. Any other attempt to read a fake tensor raises an error."""

    memory: MemoryCounter = field(default_factory=MemoryCounter)
    peaks_at_reads: list[int] = field(default_factory=list)

    def all_reduce_sums(self, sums: Sums) -> Sums:
        self.peaks_at_reads.append(self.memory.peak)
        # A fake tensor that is made from a Python number remembers its value.
        return {key: torch.tensor(1.0) if value.ndim == 0 else value for key, value in sums.items()}


@contextmanager
def simulating(gpu: GPU | None) -> Iterator[None]:
    """A block in which ops choose the paths of this GPU, or of a CPU, and read no values."""
    paths = dispatch.simulating("cuda", gpu.generation) if gpu else dispatch.simulating("cpu")
    with paths, torch.random.fork_rng(devices=[]):
        yield


def count_step(
    config: Config, blueprint: Blueprint, gpu: GPU | None, *, micro_batch_size: int, sequences: int
) -> StepCounts:
    """Follow one update on a worker that has `sequences` of the batch. `train.precision` must not be "auto"."""
    # From the second micro-batch on, the gradients are already there, so any later one needs the same memory.
    batch_size = min(sequences, 2 * micro_batch_size)
    changes: dict[str, Any] = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "compile": False}
    is_fp64 = config.train.precision == "fp64"
    if is_fp64:
        changes["precision"] = "fp32"  # It is the same step, with half the bytes.
    train = config.train.model_copy(update=changes)
    # The 8-bit optimizer's kernels need real tensors. It differs from AdamW only in the size of its state.
    is_8bit = config.optim.name == "adamw8bit"
    optim = config.optim.model_copy(update={"name": "adamw"}) if is_8bit else config.optim
    config = config.model_copy(update={"train": train, "optim": optim})

    group = SimulatedGroup()
    fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
    with simulating(gpu):
        with fake_tensors, group.memory:
            train_step = TrainStep(parallelize(blueprint, config, group))
        first_update = train_step.load(random_sequences(config, blueprint), step=0)[0]
        with fake_tensors, group.memory:
            group.memory.peak = group.memory.current
            before_step = group.memory.current
            train_step.step([first_update], step=0, lr_scale=LR_SCALE)

    # The first step creates the optimizer's state. In every later one, it is there during the backward pass too.
    optimizer_state = group.memory.current - before_step
    peak = max(group.peaks_at_reads[0] + optimizer_state, group.memory.peak)
    if is_8bit:
        peak -= round(optimizer_state * (1 - OPTIMIZERS["adamw8bit"].state_bytes / OPTIMIZERS["adamw"].state_bytes))

    weights = _bytes_of(train_step.parameters)
    gradients = _bytes_of(parameter for parameter in train_step.parameters if parameter.requires_grad)
    blocks = [_bytes_of(block.parameters()) for block in sharding_plan.blocks_of(train_step.model)]
    average = train_step.average.nbytes if train_step.average else 0
    scale = 2 if is_fp64 else 1
    return StepCounts(
        peak_memory_bytes=scale * peak,
        host_reads=len(group.peaks_at_reads),
        gradients=scale * gradients,
        state=scale * (weights + optimizer_state + gradients + average),
        largest_block=scale * max(blocks, default=0),
        outside_blocks=scale * (weights - sum(blocks)),
    )


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

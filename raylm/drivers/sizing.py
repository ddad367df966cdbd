"""The part of `raylm plan` that depends on the hardware: peak memory, whether it fits a GPU, and hours."""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.settings.config import Config, WorkerLimit
from raylm.settings.gpus import GPU
from raylm.training import simulation
from raylm.training.hardware import MIXED_PRECISIONS
from raylm.training.sharding_plan import shard_count

# The CUDA context, the libraries' workspaces and fragmentation take the rest of a GPU's memory.
USABLE_MEMORY_FRACTION = 0.9
ASSUMED_MFU = 0.4  # Usual for a compiled, dense Transformer. The other families reach less.

GPUS_PER_NODE = 8
# Under FSDP, a worker holds whole: the running block's weights, the next block's, and a gradient that is being reduced.
# It also holds the weights outside the blocks. Their gradient is among the activations.
GATHERED_BLOCK_COPIES = 3
GATHERED_OUTSIDE_COPIES = 1


@dataclass(frozen=True)
class Sizing:
    """A run on workers that each have one `gpu`, or on CPUs if that is None."""

    config: Config
    blueprint: Blueprint
    gpu: GPU | None
    depends_on_micro_batches: bool = False
    _counted: dict[tuple[int, int], simulation.StepCounts] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        requested = self.config.train.precision
        has_bf16 = self.gpu is not None and self.gpu.has_bf16
        if self.gpu and requested == "bf16" and not has_bf16:
            raise UserError(f"train.precision=bf16, but the {self.gpu.name} lacks it. Use train.precision=fp16.")
        if requested == "auto":
            return "bf16" if has_bf16 else "fp32"
        return requested

    @property
    def requested_workers(self) -> int:
        """`auto` depends on the cluster, so it counts as one worker. A range counts as its maximum."""
        workers = self.config.cluster.workers
        if isinstance(workers, tuple):
            return workers[1]
        return 1 if workers == "auto" else max(1, workers)

    @property
    def worker_limit(self) -> WorkerLimit:
        return self.config.worker_limit(self.depends_on_micro_batches)

    @property
    def workers(self) -> int:
        return min(self.requested_workers, self.worker_limit.workers)

    @property
    def sequences_per_worker(self) -> int:
        train = self.config.train
        if train.micro_batch_size and self.depends_on_micro_batches:
            micro_batches = math.ceil(train.batch_size / train.micro_batch_size / self.workers)
            return min(train.batch_size, micro_batches * train.micro_batch_size)
        return math.ceil(train.batch_size / self.workers)

    @property
    def micro_batch_size(self) -> int:
        return min(self.config.train.micro_batch_size or self.sequences_per_worker, self.sequences_per_worker)

    @property
    def usable_bytes(self) -> int:
        assert self.gpu is not None
        return round(USABLE_MEMORY_FRACTION * self.gpu.memory_gb * 1e9)

    def peak_memory_bytes(self, micro_batch_size: int, parallel: str) -> int:
        if parallel == "ddp" or self.workers == 1:
            counts = self._count(micro_batch_size, self.sequences_per_worker)
            # With several workers, DDP keeps a second copy of the gradients, in its buckets.
            return counts.peak_memory_bytes + (counts.gradients if self.workers > 1 else 0)

        # With two micro-batches, all gradients are there at the peak, so what is left of it are the activations.
        counts = self._count(micro_batch_size, 2 * micro_batch_size)
        activations = counts.peak_memory_bytes - counts.state
        gathered = GATHERED_BLOCK_COPIES * counts.largest_block + GATHERED_OUTSIDE_COPIES * counts.outside_blocks
        return activations + counts.state // self.shards + gathered

    @cached_property
    def shards(self) -> int:
        """The number of workers over which FSDP would shard one copy of the model."""
        if self.gpu is None:
            return self.workers
        parameters = self.blueprint.build(device="meta").parameter_count()
        return shard_count(parameters, self.workers, min(self.workers, GPUS_PER_NODE), self.gpu.memory_gb * 1e9)

    def _count(self, micro_batch_size: int, sequences: int) -> simulation.StepCounts:
        key = (micro_batch_size, min(sequences, 2 * micro_batch_size))
        if key not in self._counted:
            train = self.config.train.model_copy(update={"precision": self.precision})
            config = self.config.model_copy(update={"train": train})
            self._counted[key] = simulation.count_step(
                config, self.blueprint, self.gpu, micro_batch_size=micro_batch_size, sequences=sequences
            )
        return self._counted[key]

    def fitting_kinds(self) -> list[str]:
        """Return the values of `train.parallel` with which the run fits as it is set."""
        can_shard = not self.config.model.unshardable_because and self.config.optim.name != "adamw8bit"
        kinds = ["ddp", "fsdp"] if can_shard else ["ddp"]
        return [kind for kind in kinds if self.peak_memory_bytes(self.micro_batch_size, kind) <= self.usable_bytes]

    def largest_micro_batch(self) -> int:
        """Return the largest micro-batch that fits, up to a worker's part of the batch, or 0 if none does."""
        peak = partial(self.peak_memory_bytes, parallel=self.config.train.parallel)
        fits_as_set = peak(self.micro_batch_size) <= self.usable_bytes
        fitting = self.micro_batch_size if fits_as_set else 1
        too_large = self.sequences_per_worker if fits_as_set else self.micro_batch_size
        if peak(too_large) <= self.usable_bytes:
            return too_large
        if peak(fitting) > self.usable_bytes:
            return 0

        # Memory grows almost linearly with the size, so interpolating finds the limit in a few simulations.
        while too_large - fitting > 1:
            fraction = (self.usable_bytes - peak(fitting)) / (peak(too_large) - peak(fitting))
            size = fitting + max(1, math.floor(fraction * (too_large - fitting)))
            if peak(size) <= self.usable_bytes:
                fitting = size
            else:
                too_large = size
        return fitting

    def hours(self, flops: float, mfu: float) -> float | None:
        """Return the time in training steps. The table of GPUs has no speed for fp64."""
        if self.gpu is None or self.precision == "fp64":
            return None
        tflops = self.gpu.half_tflops if self.precision in MIXED_PRECISIONS else self.gpu.float32_tflops
        return flops / (mfu * tflops * 1e12 * self.workers) / 3600

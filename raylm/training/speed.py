"""Measuring the speed and memory of whole training steps on random token ids, with no data set or run folder."""

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from raylm.models.blueprint import Blueprint
from raylm.ops import dispatch
from raylm.ops.trials import synchronize
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup
from raylm.training.parallelize import parallelize
from raylm.training.sharded import local
from raylm.training.step import Signals, StepResult, TrainStep

WARMUP_STEPS = 2  # The first step compiles and creates the optimizer's state. The second may still compile.
MIN_TIMED_STEPS = 3
MIN_TIMED_SECONDS = 2.0
STDERR = 2
LR_SCALE = 0.01  # As early in a warm-up, so that random targets cannot make a run diverge.


@dataclass(frozen=True)
class Speed:
    tokens_per_s: float  # Of all workers together, from the median step.
    mfu: float
    peak_memory_bytes: int  # The most that rank 0's tensors held at once.
    workers: int
    precision: str
    fast_paths: list[str]


def random_sequences(config: Config, blueprint: Blueprint, seed: int = 0) -> list[np.ndarray]:
    """Return a batch of random token ids in which every sequence gives the model `data.seq_len` positions."""
    # A piece gains a start token. Any other sequence loses its last token, which is only a target.
    is_piece = config.model.layout(blueprint.vocabulary.is_text) == "pieces"
    length = config.data.seq_len - 1 if is_piece else config.data.seq_len + 1
    generator = np.random.default_rng(seed)
    return list(generator.integers(blueprint.vocabulary.scored_size, size=(config.train.batch_size, length)))


class RandomSteps:
    """Trains a new model on random ids, with the recipe's own batch, optimizer and precision."""

    def __init__(self, config: Config, blueprint: Blueprint, process_group: ProcessGroup) -> None:
        self.config = config
        self.blueprint = blueprint
        self.train_step = TrainStep(parallelize(blueprint, config, process_group))
        self.steps_done = 0

    def step(self, signals: Signals = dict) -> StepResult:
        sequences = random_sequences(self.config, self.blueprint, seed=self.steps_done)
        updates = self.train_step.load(sequences, self.steps_done)
        result = self.train_step.step(updates, self.steps_done, LR_SCALE, signals)
        self.steps_done += 1
        return result

    def median_seconds(self) -> float:
        """Time several steps. Rank 0 decides how many, so that all ranks make the same number."""
        times: list[float] = []

        def signals() -> dict[str, bool]:
            return {"enough": len(times) + 1 >= MIN_TIMED_STEPS and sum(times) >= MIN_TIMED_SECONDS}

        while True:
            synchronize(self.train_step.device)
            start = time.perf_counter()
            result = self.step(signals)
            synchronize(self.train_step.device)
            if result.grad_norms:  # A step that fp16 skipped did not run the optimizer.
                times.append(time.perf_counter() - start)
            if "enough" in result.signals and times:
                return statistics.median(times)

    def peak_memory_bytes(self) -> int:
        """Return the most memory that tensors hold at once during one more step."""
        device = self.train_step.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self.step()
            return torch.cuda.max_memory_allocated(device)
        return self._bytes_between_steps() + _peak_cpu_growth(self.step)

    def _bytes_between_steps(self) -> int:
        train_step = self.train_step
        model = train_step.model
        tensors = [*model.parameters(), *model.buffers(), *train_step.state.values()]
        for optimizer in train_step.optimizer.optimizers:
            for state in optimizer.state.values():
                tensors += [value for value in state.values() if isinstance(value, torch.Tensor)]
        if train_step.average:
            tensors += set(train_step.average.tensors.values())
        if train_step.process_group.world_size > 1 and self.config.train.parallel == "ddp":
            # DDP keeps a buffer for the gradients.
            tensors += [parameter for parameter in model.parameters() if parameter.requires_grad]
        return sum(local(tensor).nbytes for tensor in tensors)


def _peak_cpu_growth(work: Callable[[], object]) -> int:
    """Torch keeps no statistics of CPU memory, but its profiler records each allocation and release."""
    with _without_native_logging(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    assert profiler.profiler is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(np.cumsum([0, *(event.nbytes() for event in events)]).max())


@contextmanager
def _without_native_logging() -> Iterator[None]:
    """The profiler's C++ code writes notes to standard error, and has no switch for that once torch is imported."""
    original = os.dup(STDERR)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(original, STDERR)
        os.close(original)


def measure_speed(config: Config, blueprint: Blueprint, process_group: ProcessGroup) -> Speed:
    """All ranks must call this together."""
    gc.collect()  # An earlier model must not count towards this one's memory.
    steps = RandomSteps(config, blueprint, process_group)
    for _ in range(WARMUP_STEPS):
        steps.step()
    tokens_per_s = config.train.batch_size * config.data.seq_len / steps.median_seconds()

    train_step = steps.train_step
    peak_flops = hardware.peak_flops(train_step.device, train_step.precision) * process_group.world_size
    return Speed(
        tokens_per_s=tokens_per_s,
        mfu=tokens_per_s * train_step.model.flops_per_token() / peak_flops,
        peak_memory_bytes=steps.peak_memory_bytes(),
        workers=process_group.world_size,
        precision=train_step.precision,
        fast_paths=dispatch.used_paths(),
    )


def shortest_step_seconds(config: Config, blueprint: Blueprint, process_group: ProcessGroup) -> int:
    """Return how long a step would take at the devices' peak speed, without building the model."""
    flops = blueprint.build(device="meta").flops_per_token() * config.train.batch_size * config.data.seq_len
    precision = hardware.precision_on(process_group.device, config.train.precision)
    return math.floor(flops / (hardware.peak_flops(process_group.device, precision) * process_group.world_size))

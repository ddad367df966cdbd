"""A model with its optimizer, and one training step of it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raylm.errors import Diverged
from raylm.models.family import Batch, Family, Outcome, State, Sums
from raylm.ops.cross_entropy import IGNORED
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup, add_sums
from raylm.training.optimizers import Optimizer

LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWS_AFTER = 2000


@dataclass(frozen=True)
class Update:
    targets: int  # On all workers.
    micro_batches: list[Batch]  # This worker's, on its device.


@dataclass
class Counters:
    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = LOSS_SCALE  # For fp16.
    updates_at_scale: int = 0


@dataclass
class StepResult:
    sums: Sums = field(default_factory=dict)  # Over the updates that were made.
    norms: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Objective(nn.Module):
    """DDP only sees what goes through `forward`."""

    def __init__(self, model: Family) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, state: State) -> Outcome:
        return self.model.objective(batch, state)


class TrainStep:
    def __init__(self, model: Family, config: Config, process_group: ProcessGroup) -> None:
        self.config, self.process_group = config, process_group
        self.precision = hardware.precision_on(process_group.device, config.train.precision)
        self.model = model.to(process_group.device, torch.float64 if self.precision == "fp64" else torch.float32)
        model.accelerate(config.train.compile, config.train.recompute)
        self.parameters = list(model.parameters())
        self.optimizer = Optimizer(model, config.optim)
        self.state = model.initial_state(config.train.batch_size)  # Of the whole batch, on every worker.
        self.counters = Counters()
        self.shares = process_group.split_batch(config.train.batch_size, config.train.micro_batch_size)
        self.is_idle = not self.shares
        if self.is_idle:  # It still has to join each exchange, so it makes a pass of weight zero.
            self.shares = [slice(0, 1)]
        self._wrapped: Any = None

    def load(self, rows: Sequence[np.ndarray], step: int) -> list[Update]:
        """A step's work. Every worker lays out the whole batch, and so knows its counts without asking."""
        device = self.process_group.device

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        return [
            Update(
                int(np.count_nonzero(batch.targets.numpy() != IGNORED)),
                [batch.map(lambda tensor, share=share: move(tensor[share])) for share in self.shares],  # type: ignore[misc]
            )
            for batch in self.model.updates(rows, np.random.default_rng([self.config.train.seed, step]))
        ]

    def step(self, updates: list[Update], step: int, lr_scale: float) -> StepResult:
        if self.model.begin_step(step) or self._wrapped is None:
            self._wrap()
        if not self.model.training:
            self.model.train()
        self.optimizer.set_lr_scale(lr_scale)
        result = StepResult()
        at_start = [{name: tensor[share] for name, tensor in self.state.items()} for share in self.shares]
        states = at_start
        for number, update in enumerate(updates):
            if not update.targets:
                continue
            sums, states = self._accumulate(update, states, (step, number))
            norm = self._gradient_norm()
            totals = self.process_group.all_reduce_sums(sums | {"norm": norm / self.process_group.world_size})
            total_norm, loss = float(totals.pop("norm")), float(totals["loss"])
            if math.isfinite(total_norm + loss):  # The same numbers everywhere, so the same decision.
                self._apply(norm)
                self.model.after_update(totals)
                add_sums(result.sums, totals | {"targets": torch.tensor(update.targets)})
                result.norms.append(total_norm)
            else:
                place = f"step {step + 1}" + f", window {number + 1}" * (len(updates) > 1)
                result.warnings += self._skip(place, math.isfinite(loss))
                states = at_start
            for parameter in self.parameters:
                parameter.grad = None
        self._carry(states)
        return result

    def _wrap(self) -> None:
        """DDP fixes the trainable set when it is built, so it is built again whenever that changes.

        Looking for unused parameters keeps it from regrouping its buckets after the first step, which would make a
        resumed run round differently from an unbroken one. It also serves models with idle branches.
        """
        self._wrapped = _Objective(self.model)
        if self.process_group.world_size > 1:
            self._wrapped = DistributedDataParallel(
                self._wrapped, broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def _accumulate(self, update: Update, states: list[State], place: tuple[int, int]) -> tuple[Sums, list[State]]:
        weight = 0.0 if self.is_idle else 1.0
        scale = (
            weight * self._loss_scale * self.process_group.world_size / update.targets
        )  # DDP averages over the workers.
        sums: Sums = {}
        after = []
        for share, batch, state in zip(self.shares, update.micro_batches, states, strict=True):
            self._seed(*place, share.start)
            exchanges = self.process_group.world_size == 1 or share is self.shares[-1]
            with nullcontext() if exchanges else self._wrapped.no_sync():
                with hardware.autocast(self.process_group.device, self.precision):
                    outcome = self._wrapped(batch, state)
                (outcome.objective * scale).backward()
            add_sums(sums, {key: value * weight for key, value in outcome.sums.items()})
            after.append({name: tensor.detach() for name, tensor in outcome.state.items()})
        return sums, after

    def _seed(self, *place: int) -> None:
        """Dropout follows from the micro-batch's place in the run, never from the worker."""
        device = self.process_group.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(np.random.SeedSequence([self.config.train.seed, 1, *place]).generate_state(1)[0]))

    @property
    def _loss_scale(self) -> float:
        return self.counters.loss_scale if self.precision == "fp16" else 1.0

    def _gradients(self) -> list[torch.Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _gradient_norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self._gradients()))) / self._loss_scale

    def _apply(self, norm: torch.Tensor) -> None:
        clip, counters = self.config.optim.clip, self.counters
        if clip or self.precision == "fp16":
            factor = (clip / (norm + 1e-6)).clamp(max=1.0) if clip else torch.ones_like(norm)
            torch._foreach_mul_(self._gradients(), factor / self._loss_scale)
        self.optimizer.step()
        counters.skipped_in_a_row = 0
        counters.updates_at_scale += 1
        if self.precision == "fp16" and counters.updates_at_scale >= LOSS_SCALE_GROWS_AFTER:
            counters.loss_scale, counters.updates_at_scale = counters.loss_scale * 2, 0

    def _skip(self, place: str, loss_is_finite: bool) -> list[str]:
        counters = self.counters
        counters.skipped += 1
        if self.precision == "fp16" and loss_is_finite and counters.loss_scale > 2**-10:  # That is how it is found.
            counters.loss_scale, counters.updates_at_scale = counters.loss_scale / 2, 0
            return []
        named = self.model.named_parameters()
        broken = (f"the gradient of {name}" for name, p in named if p.grad is not None and not p.grad.isfinite().all())
        problem = f"At {place}, {next(broken, 'the gradient') if loss_is_finite else 'the loss'} is not finite"
        counters.skipped_in_a_row += 1
        if counters.skipped_in_a_row > self.config.train.max_skips:
            raise Diverged(
                f"{problem}: the run has diverged. Its checkpoints are untouched. "
                f"Lower optim.lr, or allow more skipped updates than train.max_skips={self.config.train.max_skips}."
            )
        return [f"{problem}; the update was skipped."]

    def _carry(self, states: list[State]) -> None:
        for name, old in self.state.items():
            new = torch.zeros_like(old)
            for share, state in zip(self.shares, states, strict=True):
                new[share] = 0 if self.is_idle else state[name]
            self.state[name] = self.process_group.join(new)
        self.model.after_step(self.state)

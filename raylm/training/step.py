"""One training step: forward and backward over the micro-batches, gradient clipping, and the optimizer's update.

A step trains on one batch. Most families make one update from it. A family that truncates backpropagation through
time, as `srcn` does, cuts the sequences into windows and makes one update for each window.

A family returns its loss as a sum over targets. It is divided once, by the number of targets on all ranks, so the
gradient does not depend on how the batch is split into micro-batches or over ranks.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from raylm.errors import Diverged
from raylm.models.family import Batch, State, Sums
from raylm.ops.cross_entropy import IGNORED
from raylm.training import hardware
from raylm.training.averaging import WeightAverage
from raylm.training.distributed import add_sums
from raylm.training.layer_norms import LayerNorms
from raylm.training.optimizers import Optimizer
from raylm.training.parallelize import Parallel
from raylm.training.sharded import local

# Dynamic loss scaling for fp16. The first two values are the defaults of torch.amp.GradScaler.
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000
MIN_LOSS_SCALE = 2.0**-10  # A gradient that overflows even at this scale has diverged.

CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
# These are all-reduced together with a family's own sums. The prefix keeps their keys apart.
GRAD_NORM_KEY = "raylm/grad_norm"
LAYER_NORMS_KEY = "raylm/layer_norms"
SIGNAL_PREFIX = "raylm/signal/"
DROPOUT_STREAM = 1  # Part of the dropout seed, to keep it apart from the seed of the batch's noise.

Signals = Callable[[], dict[str, bool]]


@dataclass(frozen=True)
class Update:
    """This rank's input for one optimizer update."""

    target_count: int  # Over all ranks.
    micro_batches: list[Batch]  # On this rank's device.


@dataclass
class Counters:
    """What a step remembers of earlier ones. Checkpoints store these fields by name."""

    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = INITIAL_LOSS_SCALE  # Only fp16 uses it.
    updates_at_scale: int = 0


@dataclass
class StepResult:
    """The outcome of a step, over all ranks. Updates that were skipped add only a warning."""

    sums: Sums = field(default_factory=dict)
    grad_norms: list[float] = field(default_factory=list)  # One for each update, before clipping.
    layer_norms: list[torch.Tensor] = field(default_factory=list)  # Likewise, if they were asked for.
    warnings: list[str] = field(default_factory=list)
    signals: set[str] = field(default_factory=set)  # The names of the signals that were raised on rank 0.

    @property
    def mean_loss(self) -> float | None:
        """The loss per target, or None if every update was skipped."""
        if not self.grad_norms:
            return None
        return float(self.sums["loss"]) / float(self.sums["targets"])

    @property
    def mean_grad_norm(self) -> float | None:
        return sum(self.grad_norms) / len(self.grad_norms) if self.grad_norms else None


class TrainStep:
    """Holds a model with its optimizer, and trains it one step at a time."""

    def __init__(self, parallel: Parallel, depends_on_micro_batches: bool = False) -> None:
        """`depends_on_micro_batches` is that of `Job`."""
        model = parallel.model
        config = parallel.config
        process_group = parallel.process_group
        self.parallel = parallel
        self.model = model
        self.config = config
        self.process_group = process_group
        self.device = parallel.device
        self.precision = parallel.precision
        self.parameters = list(model.parameters())
        self.optimizer = Optimizer(model, config.optim, process_group)
        self.average = WeightAverage(model, config.optim.average) if config.optim.average else None
        self.counters = Counters()
        self.depends_on_micro_batches = depends_on_micro_batches
        self.layer_norms = LayerNorms(model)
        # A block for a named part of the step. `raylm.training.profiling` replaces it while it traces.
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext

        # Every rank holds the carried state of the whole batch, so a run can resume at any world size.
        self.state = model.initial_state(config.train.batch_size)

        sizes = (config.train.batch_size, config.train.micro_batch_size)
        may_shrink = not depends_on_micro_batches
        self.slices = process_group.split_batch(*sizes, may_shrink=may_shrink)
        self.real_passes = len(self.slices)

        # A rank must join the collectives of passes for which it has no micro-batch. It runs them with weight zero.
        passes = process_group.most_micro_batches(*sizes, may_shrink=may_shrink) if parallel.needs_lockstep else 1
        self.slices += [slice(0, 1)] * (passes - self.real_passes)

    def load(self, sequences: Sequence[np.ndarray], step: int) -> list[Update]:
        """Turn a step's sequences into this rank's micro-batches, on its device.

        Every rank builds the whole batch from the same seed. So all ranks draw the same noise and know the total
        number of targets without communicating.
        """
        generator = np.random.default_rng([self.config.train.seed, step])
        updates = []
        for batch in self.model.updates(sequences, generator):
            target_count = int(np.count_nonzero(batch.targets.numpy() != IGNORED))
            micro_batches = [self._micro_batch(batch, part) for part in self.slices]
            updates.append(Update(target_count, micro_batches))
        return updates

    def _micro_batch(self, batch: Batch, part: slice) -> Batch:
        return batch.map(lambda tensor: hardware.copy_to_device(tensor[part], self.device))

    def step(
        self,
        updates: list[Update],
        step: int,
        lr_scale: float,
        signals: Signals = dict,
        *,
        with_layer_norms: bool = False,
    ) -> StepResult:
        """Train on the result of `load`. `step` counts the steps that are already done.

        `signals` returns flags that all ranks need to learn from rank 0, such as a request to stop. They travel with
        the loss, so they cost no collective or copy from the device of their own.
        """
        self.parallel.begin_step(step)
        if not self.model.training:
            self.model.train()
        self.optimizer.set_lr_scale(lr_scale)

        result = StepResult()
        initial_states = [{name: tensor[part] for name, tensor in self.state.items()} for part in self.slices]
        states = initial_states
        for index, update in enumerate(updates):
            if update.target_count == 0:
                continue
            local_sums, states = self._accumulate_gradients(update, states, step, index)
            with self.phase("optimizer"):
                grad_norm = self._grad_norm()

            # The norms are all-reduced with the sums, so that one copy from the device serves both. It also gives all
            # ranks the very same numbers, so they all make the same decision below.
            local_sums[GRAD_NORM_KEY] = grad_norm / self.process_group.world_size
            if with_layer_norms:
                layer_norms = self.parallel.total_norm(self.layer_norms.measure(self._loss_scale))
                local_sums[LAYER_NORMS_KEY] = layer_norms / self.process_group.world_size
            local_sums |= self._signals_as_sums(signals)
            with self.phase("exchange"):
                sums = self.process_group.all_reduce_sums(local_sums)
            result.signals |= _pop_signals(sums)
            reduced_norm = float(sums.pop(GRAD_NORM_KEY))
            reduced_layer_norms = [sums.pop(LAYER_NORMS_KEY)] if with_layer_norms else []
            loss = float(sums["loss"])

            if math.isfinite(loss) and math.isfinite(reduced_norm):
                with self.phase("optimizer"):
                    self._apply_gradients(grad_norm)
                    self.model.after_update(sums)
                add_sums(result.sums, sums | {"targets": torch.tensor(update.target_count)})
                result.grad_norms.append(reduced_norm)
                result.layer_norms += reduced_layer_norms
            else:
                where = f"step {step + 1}" if len(updates) == 1 else f"step {step + 1}, window {index + 1}"
                result.warnings += self._skip_update(where, loss_is_finite=math.isfinite(loss))
                states = initial_states  # The state that the failed update returned may hold NaNs.

            for parameter in self.parameters:
                parameter.grad = None

        self._gather_state(states)
        if self.average and result.grad_norms:  # A step whose updates were all skipped is left out of the average.
            with self.phase("optimizer"):
                self.average.update()
        return result

    def _signals_as_sums(self, signals: Signals) -> Sums:
        sums = {}
        for name, is_raised in signals().items():
            value = float(is_raised and self.process_group.is_rank_zero)
            sums[SIGNAL_PREFIX + name] = torch.full((), value, dtype=torch.float64, device=self.device)
        return sums

    def _accumulate_gradients(
        self, update: Update, states: list[State], step: int, update_index: int
    ) -> tuple[Sums, list[State]]:
        """Run forward and backward on each micro-batch. Return this rank's sums and each micro-batch's next state."""
        sums: Sums = {}
        next_states = []
        for index, (part, batch, state) in enumerate(zip(self.slices, update.micro_batches, states, strict=True)):
            weight = 1.0 if index < self.real_passes else 0.0
            # The gradients are averaged over the ranks. Multiplying by the world size turns that into a sum.
            scale = weight * self._loss_scale * self.process_group.world_size / update.target_count

            self._seed_noise(step, update_index, part)
            with self.parallel.gradient_sync(enabled=index == len(self.slices) - 1):
                with self.phase("forward"), self.parallel.autocast():
                    outcome = self.parallel.objective(batch, state)
                with self.phase("backward"):
                    (outcome.objective * scale).backward()
            add_sums(sums, {key: value * weight for key, value in outcome.sums.items()})
            next_states.append({name: tensor.detach() for name, tensor in outcome.state.items()})
        return sums, next_states

    def _seed_noise(self, step: int, update_index: int, part: slice) -> None:
        """Seed torch and each sequence from their position in the run, so it does not matter which rank has them."""
        entropy = [self.config.train.seed, DROPOUT_STREAM, step, update_index]
        seed = int(np.random.SeedSequence([*entropy, part.start]).generate_state(1)[0])
        hardware.default_generator(self.device).manual_seed(seed)
        if not self.depends_on_micro_batches:
            seeds = np.random.SeedSequence(entropy).generate_state(self.config.train.batch_size)
            self.model.separate_sequences(seeds[part].astype(np.int64))

    @property
    def _loss_scale(self) -> float:
        return self.counters.loss_scale if self.precision == "fp16" else 1.0

    def _gradients(self) -> list[torch.Tensor]:
        return [local(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def _grad_norm(self) -> torch.Tensor:
        """The L2 norm of all gradients, without the loss scale."""
        norms = torch.stack(torch._foreach_norm(self._gradients()))
        return self.parallel.total_norm(torch.linalg.vector_norm(norms)) / self._loss_scale

    def _apply_gradients(self, grad_norm: torch.Tensor) -> None:
        """Clip and unscale the gradients in one pass over them, then step the optimizer."""
        max_norm = self.config.optim.clip
        if max_norm:
            clip_factor = (max_norm / (grad_norm + CLIP_EPS)).clamp(max=1.0)
            torch._foreach_mul_(self._gradients(), clip_factor / self._loss_scale)
        elif self.precision == "fp16":
            torch._foreach_div_(self._gradients(), self._loss_scale)
        self.optimizer.step()

        counters = self.counters
        counters.skipped_in_a_row = 0
        counters.updates_at_scale += 1
        if self.precision == "fp16" and counters.updates_at_scale >= LOSS_SCALE_GROWTH_INTERVAL:
            counters.loss_scale *= 2
            counters.updates_at_scale = 0

    def _skip_update(self, where: str, *, loss_is_finite: bool) -> list[str]:
        """Count an update that is not finite and return the warnings to show. Raise if too many came in a row."""
        counters = self.counters
        counters.skipped += 1

        if self.precision == "fp16" and loss_is_finite and counters.loss_scale > MIN_LOSS_SCALE:
            # An fp16 overflow is routine: halve the loss scale and skip the update without a warning.
            counters.loss_scale /= 2
            counters.updates_at_scale = 0
            return []

        culprit = self._describe_bad_gradient() if loss_is_finite else "the loss"
        problem = f"At {where}, {culprit} is not finite"
        counters.skipped_in_a_row += 1
        max_skips = self.config.train.max_skips
        if counters.skipped_in_a_row > max_skips:
            raise Diverged(
                f"{problem}: the run has diverged. Its checkpoints are untouched. "
                f"Lower optim.lr, or allow more skipped updates than train.max_skips={max_skips}."
            )
        return [f"{problem}; the update was skipped."]

    def _describe_bad_gradient(self) -> str:
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None and not local(parameter.grad).isfinite().all():
                return f"the gradient of {name}"
        return "the gradient"

    def _gather_state(self, states: list[State]) -> None:
        """Assemble the whole batch's carried state on every rank.

        Each rank fills in its own sequences and leaves zeros elsewhere, so the sum over all ranks is the whole.
        """
        for name, previous in self.state.items():
            gathered = torch.zeros_like(previous)
            for part, state in zip(self.slices[: self.real_passes], states, strict=False):
                gathered[part] = state[name]
            self.state[name] = self.process_group.all_reduce(gathered)
        self.model.after_step(self.state)


def _pop_signals(sums: Sums) -> set[str]:
    """Remove the signals from all-reduced sums, and return the names of those that were raised."""
    values = {key: sums.pop(key) for key in list(sums) if key.startswith(SIGNAL_PREFIX)}
    return {key.removeprefix(SIGNAL_PREFIX) for key, value in values.items() if value > 0}

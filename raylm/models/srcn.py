"""The `srcn` family: a spiking recurrent columnar network.

It has one recurrent layer of leaky integrate-and-fire neurons, grouped in columns on a ring, which `raylm.ops.spiking`
simulates. A token sets the phase of the current that drives each neuron. An MLP head reads a decaying trace of the
spikes in the last columns, the motor columns. Only spikes reach the head: given the embedding too, it would learn to
bypass the neurons.

Training uses truncated backpropagation through time. Each window of `model.window` tokens is one optimizer update, and
the neurons' state carries over to the next window. Only the firing thresholds carry over to the next step.

Source: the original SRCN implementation, which all constants here come from unless their comment gives another reason.

Shapes, where steps = length × substeps:
    ids         [batch, length]
    phases      [length, batch, columns, neurons]
    strengths   [columns, neurons (receiving), partners, neurons (sending)]
    raster      [steps, batch, columns, neurons], the spikes of every sub-step
    trace       [batch, motor neurons]
    features    [batch, length, motor neurons]
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.family import TRAINING_FLOPS_PER_MULTIPLY_ADD, Family
from raylm.models.layers import advance_cache
from raylm.models.structures import Batch, Cache, Group, Outcome, State, Sums
from raylm.ops import full_precision
from raylm.ops.cross_entropy import IGNORED, head_loss
from raylm.ops.dispatch import can_read_values
from raylm.ops.neurons import Neurons
from raylm.ops.spiking import partner_columns, simulate, synapse_dtype
from raylm.settings.families import SRCNSettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

MOTOR_FRACTION = 0.54  # The head reads this fraction of the columns, the last ones.
EXCITATORY_FRACTION = 200 / 256  # This fraction of the columns, the first ones, excite. The others inhibit.
FRESH_THRESHOLD = 2.0  # Every neuron's firing threshold at the start of training.
STRENGTH_INIT_STD = 0.02  # It is divided by the square root of a neuron's number of inputs.
MIN_STRENGTH = 1e-6  # Added to each synapse's magnitude, so that none is exactly zero.
TRACE_DECAY = 2 / 3  # The fraction of the trace that remains after a sub-step.

# The synapses have a learning rate of 5e-5 and a weight decay of 5e-4 where the encoder has 3e-4 and 1e-4.
SYNAPSE_LR_SCALE = 1 / 6
SYNAPSE_DECAY_SCALE = 5.0

# The trace drops spikes that are this many sub-steps old. Their weight is below 1e-17 by then, and would go on to
# become a subnormal number, which is slow to multiply.
TRACE_HORIZON = 100


class SRCN(Family):
    sampling = Sampling(max_tokens=50, temperature=0.7, top_p=0.9, repetition_penalty=1.2)
    settings: SRCNSettings
    threshold: Tensor
    signs: Tensor

    def __init__(self, settings: SRCNSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.context = None
        columns = settings.columns
        neurons = settings.neurons
        # This rounds in floating point exactly as the original does: 250 columns give 114, and not 115.
        self.first_motor = math.floor(columns * (1 - MOTOR_FRACTION))
        motor_neurons = (columns - self.first_motor) * neurons

        self.embedding = nn.Embedding(vocabulary.size, settings.width)
        self.phases = nn.Linear(settings.width, columns * neurons, bias=False)
        self.strengths = nn.Parameter(torch.empty(columns, neurons, settings.partners, neurons))
        nn.init.normal_(self.strengths, std=STRENGTH_INIT_STD / math.sqrt(settings.partners * neurons))
        self.head = nn.Sequential(
            nn.LayerNorm(motor_neurons),
            nn.Linear(motor_neurons, settings.mlp_width),
            nn.ReLU(),
            nn.Linear(settings.mlp_width, vocabulary.size),
        )

        # The mean of the thresholds over the training batch. Evaluation, generation and any run that is initialised
        # from these weights start from it.
        self.register_buffer("threshold", torch.full((columns, neurons), FRESH_THRESHOLD))

        excitatory_columns = math.floor(columns * EXCITATORY_FRACTION)
        is_excitatory = partner_columns(columns, settings.partners) < excitatory_columns
        signs = torch.where(is_excitatory, 1.0, -1.0)
        self.register_buffer("signs", signs[:, None, :, None], persistent=False)

    def synapses(self) -> Tensor:
        """Return the synaptic weights. Their magnitudes are learned, and the sending column fixes their sign."""
        return self.signs * (self.strengths.abs() + MIN_STRENGTH)

    def window(self, ids: Tensor, state: State, position: int) -> tuple[Tensor, Tensor, State]:
        """Simulate the tokens that start at `position`. Return the features, the raster and the new state.

        A state holds the fields of `Neurons` and "trace". It must have "threshold"; any other missing entry is zero.
        """
        threshold = state["threshold"]
        neurons = Neurons(*(state.get(name, torch.zeros_like(threshold)) for name in Neurons._fields))

        product_dtype = synapse_dtype(self.strengths)
        with full_precision(ids):
            phases = self._token_phases(ids.T).unflatten(-1, threshold.shape[1:])
            raster, neurons = simulate(
                neurons,
                self.synapses(),
                phases,
                clock=self.settings.substeps * position,
                substeps=self.settings.substeps,
                compile=self.training and self.compiled is not None,
                recompute=self.recompute,
                product_dtype=product_dtype,
            )
            motor_spikes = raster[:, :, self.first_motor :].flatten(2)
            features, trace = self._trace_spikes(motor_spikes, state.get("trace"))

        # A neuron whose membrane is NaN never fires, so a diverged model would look merely silent. Adding zero times
        # the membranes passes any NaN on to the loss and the logits.
        features = features + 0 * neurons.membrane.detach().sum()
        return features, raster.detach(), {**neurons._asdict(), "trace": trace}

    def _token_phases(self, ids: Tensor) -> Tensor:
        """Map token ids [...] to phases [..., columns × neurons]."""
        if not can_read_values(ids):
            return self.phases(self.embedding(ids))
        distinct_ids, indices = ids.unique(return_inverse=True)
        return F.embedding(indices, self.phases(self.embedding(distinct_ids)))

    def _trace_spikes(self, spikes: Tensor, trace: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run trace ← TRACE_DECAY·trace + spikes over spikes [steps, batch, motor neurons].

        Return the features, which are the trace's mean over each token's sub-steps, and the final trace. Both are
        linear in the spikes, so one matrix product replaces the loop.
        """
        # decay[i, 1 + j] is the weight of sub-step j's spikes in the trace after sub-step i. Column 0 is the weight of
        # the incoming trace, which acts like spikes at sub-step −1.
        steps = torch.arange(len(spikes), device=spikes.device)
        source_steps = torch.arange(-1, len(spikes), device=spikes.device)
        age = steps[:, None] - source_steps
        is_remembered = (age >= 0) & (age < TRACE_HORIZON)
        decay = torch.where(is_remembered, TRACE_DECAY ** age.clamp(min=0).to(spikes.dtype), 0)

        # `weights` has one row for each token's mean, and a last row for the final trace.
        mean_by_token = decay.unflatten(0, (-1, self.settings.substeps)).mean(1)
        weights = torch.cat([mean_by_token, decay[-1:]])
        traces = torch.tensordot(weights[:, 1:], spikes, dims=1)
        if trace is not None:
            traces = torch.addcmul(traces, weights[:, :1, None], trace)
        return traces[:-1].transpose(0, 1), traces[-1]

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        position = advance_cache(cache, ids.shape[1], self.context)
        state = cache.layers[0] if cache else None
        if not state:
            state = self.initial_state(len(ids))

        features_by_window = []
        for window_ids in ids.split(self.settings.window, dim=1):
            features, _, state = self.window(window_ids, state, position)
            features_by_window.append(features)
            position += window_ids.shape[1]

        if cache:
            cache.layers[0] = state
        return torch.cat(features_by_window, dim=1)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def flops_per_token(self) -> float:
        """Count every synapse once in each sub-step, whether or not its sender fires."""
        synapse_uses = self.settings.substeps * self.strengths.numel()
        return super().flops_per_token() + TRAINING_FLOPS_PER_MULTIPLY_ADD * synapse_uses

    def parameter_groups(self) -> list[Group]:
        return [
            Group("encoder", [*self.embedding.parameters(), *self.phases.parameters()]),
            Group("synapses", [self.strengths], lr_scale=SYNAPSE_LR_SCALE, decay_scale=SYNAPSE_DECAY_SCALE),
            Group("head", list(self.head.parameters()), decay_scale=0.0),
        ]

    def initial_state(self, rows: int) -> State:
        return {"threshold": self.threshold.repeat(rows, 1, 1)}

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        """Make one update for each window of the sequences."""
        batch = Batch.of_next_tokens(rows, self.vocabulary.end_id)
        windows = []
        for start in range(0, batch.inputs.shape[1], self.settings.window):
            span = slice(start, start + self.settings.window)
            windows.append(Batch(batch.inputs[:, span], batch.targets[:, span], position=start))
        return windows

    def objective(self, batch: Batch, state: State) -> Outcome:
        features, raster, state = self.window(batch.inputs, state, batch.position)
        output_layer = cast(nn.Linear, self.head[-1])
        objective, loss = head_loss(
            self.head[:-1](features),
            output_layer.weight,
            batch.targets,
            bias=output_layer.bias,
            compile=self.compiled is not None,
        )
        # Multiplying the mean by the number of targets makes it a sum, which can be added up over micro-batches.
        spike_rate = raster.mean() * (batch.targets != IGNORED).sum()
        return Outcome(objective, {"loss": loss, "spike_rate": spike_rate}, state)

    def after_step(self, state: State) -> None:
        self.threshold.copy_(state["threshold"].mean(0))

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        return {
            "srcn/spike_rate": float(sums["spike_rate"] / sums["targets"]),
            "srcn/mean_threshold": float(self.threshold.mean()),
        }


# A released name, which users' stored families may import.
RECOMPUTED_TOKENS = 4

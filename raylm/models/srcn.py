"""A spiking recurrent columnar network. A token drives every neuron; an MLP reads the motor columns' spikes, only."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raylm.models.family import Batch, Cache, Family, Group, Outcome, State, Sums
from raylm.models.layers import advance
from raylm.ops import full_precision
from raylm.ops.cross_entropy import IGNORED, cross_entropy
from raylm.ops.spiking import Neurons, partners, simulate
from raylm.settings.families import SRCNSettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

FRESH_THRESHOLD = 2.0
TRACE_DECAY = 2 / 3
RECOMPUTED_TOKENS = 4  # With recomputation, the sub-steps of only so many tokens are in memory at a time.


class SRCN(Family):
    sampling = Sampling(max_tokens=50, temperature=0.7, top_p=0.9, repetition_penalty=1.2)
    settings: SRCNSettings
    threshold: Tensor

    def __init__(self, settings: SRCNSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.context = None
        columns, neurons, count = settings.columns, settings.neurons, settings.partners
        self.first_motor = math.floor(columns * (1 - 0.54))
        motor = (columns - self.first_motor) * neurons
        self.embedding = nn.Embedding(vocabulary.size, settings.width)
        self.phases = nn.Linear(settings.width, columns * neurons, bias=False)
        self.strengths = nn.Parameter(torch.empty(columns, neurons, count, neurons))
        nn.init.normal_(self.strengths, std=0.02 / math.sqrt(count * neurons))
        self.head = nn.Sequential(
            nn.LayerNorm(motor),
            nn.Linear(motor, settings.mlp_width),
            nn.ReLU(),
            nn.Linear(settings.mlp_width, vocabulary.size),
        )
        # The mean of the training rows' thresholds. Evaluation, generation and further phases start from it.
        self.register_buffer("threshold", torch.full((columns, neurons), FRESH_THRESHOLD))
        is_excitatory = partners(columns, count) < 200 * columns // 256
        self.register_buffer("signs", torch.where(is_excitatory, 1.0, -1.0)[:, None, :, None], persistent=False)

    def synapses(self) -> Tensor:
        """The sender's column fixes the sign."""
        return self.signs * (self.strengths.abs() + 1e-6)  # type: ignore[operator]

    def window(self, ids: Tensor, state: State, position: int) -> tuple[Tensor, Tensor, State]:
        """Features [rows, length, motor neurons], all spikes, and the state after. What `state` lacks is zero."""
        substeps, threshold = self.settings.substeps, state["threshold"]
        neurons = Neurons(*(state.get(name, torch.zeros_like(threshold)) for name in Neurons._fields))
        with full_precision(ids):
            phases, synapses = self._phases(ids.T).unflatten(-1, threshold.shape[1:]), self.synapses()
            recomputes, compiles = self.training and self.recompute, self.training and self.compiled is not None
            rasters = []
            for part in phases.split(RECOMPUTED_TOKENS) if recomputes else [phases]:
                arguments = (neurons, synapses, part, substeps * position, substeps, compiles)
                raster, neurons = (
                    checkpoint(simulate, *arguments, use_reentrant=False) if recomputes else simulate(*arguments)
                )
                rasters.append(raster)
                position += len(part)
            raster = torch.cat(rasters) if recomputes else rasters[0]
            features, trace = self._smoothed(raster[:, :, self.first_motor :].flatten(2), state.get("trace"))
        # A membrane that is not a number never fires, and would pass for silence. This passes it on.
        features = features + 0 * neurons.membrane.detach().sum()
        return features, raster.detach(), neurons._asdict() | {"trace": trace}

    def _phases(self, ids: Tensor) -> Tensor:
        if ids.is_cuda:  # Finding the distinct tokens would make the host wait for the device.
            return self.phases(self.embedding(ids))
        distinct, places = ids.unique(return_inverse=True)
        return nn.functional.embedding(places, self.phases(self.embedding(distinct)))

    def _smoothed(self, spikes: Tensor, trace: Tensor | None) -> tuple[Tensor, Tensor]:
        """The trace P ← ⅔·P + spikes is linear, so each token's mean of it, and its last value, are one product."""
        steps = torch.arange(len(spikes), device=spikes.device)
        ago = steps[:, None] - torch.cat([steps.new_tensor([-1]), steps])  # The first column is for the trace before.
        kept = (TRACE_DECAY ** ago.clamp(min=0).to(spikes.dtype)) * ((ago >= 0) & (ago < 100))  # No subnormal numbers.
        wanted = torch.cat([kept.unflatten(0, (-1, self.settings.substeps)).mean(1), kept[-1:]])
        smoothed = torch.tensordot(wanted[:, 1:], spikes, 1)
        if trace is not None:
            smoothed = torch.addcmul(smoothed, wanted[:, :1, None], trace)
        return smoothed[:-1].transpose(0, 1), smoothed[-1]

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        position, parts = advance(cache, ids.shape[1], self.context), []
        state = (cache.layers[0] if cache else None) or self.initial_state(len(ids))
        for part in ids.split(self.settings.window, 1):
            features, _, state = self.window(part, state, position)
            parts.append(features)
            position += part.shape[1]
        if cache:
            cache.layers[0] = state
        return torch.cat(parts, 1)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def flops_per_token(self) -> float:
        return super().flops_per_token() + 6.0 * self.settings.substeps * self.strengths.numel()

    def parameter_groups(self) -> list[Group]:
        return [
            Group("encoder", [*self.embedding.parameters(), *self.phases.parameters()]),
            Group("synapses", [self.strengths], lr_scale=1 / 6, decay_scale=5.0),
            Group("head", list(self.head.parameters()), decay_scale=0.0),
        ]

    def initial_state(self, rows: int) -> State:
        return {"threshold": self.threshold.repeat(rows, 1, 1)}

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        whole, size = Batch.of_next_tokens(rows, self.vocabulary.end_id), self.settings.window
        starts = range(0, whole.inputs.shape[1], size)
        return [replace(whole.map(lambda tensor: tensor[:, at : at + size]), position=at) for at in starts]  # noqa: B023

    def objective(self, batch: Batch, state: State) -> Outcome:
        features, raster, state = self.window(batch.inputs, state, batch.position)
        loss = cross_entropy(self.head(features), batch.targets)
        spike_rate = raster.mean() * (batch.targets != IGNORED).sum()
        return Outcome(loss, {"loss": loss.detach(), "spike_rate": spike_rate}, state)

    def after_step(self, state: State) -> None:
        self.threshold.copy_(state["threshold"].mean(0))

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        rate = float(sums["spike_rate"] / sums["targets"])
        return {"srcn/spike_rate": rate, "srcn/mean_threshold": float(self.threshold.mean())}

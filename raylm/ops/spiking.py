"""A ring of columns of leaky integrate-and-fire neurons, simulated over some tokens.

B rows, T tokens, R sub-steps a token, C columns, M neurons a column, K partners.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

AMPA_DECAY, NMDA_DECAY, LEAK, CHARGE = 0.667, 0.98, 0.9, 0.1
MOST_DRIVE, MOST_NMDA, MOST_MEMBRANE = 500.0, 1000.0, 100.0
GATE_SLOPE, GATE_OFFSET = 0.062, math.log(3.57)  # The NMDA channel opens as σ(slope·v + offset).
CURRENT, PERIOD, CYCLES = 13.0, 25, 2  # The input is 80 Hz: two cycles in 25 sub-steps of a millisecond.
ADAPTATION, TARGET_RATE, THRESHOLDS = 5e-5, 0.1, (0.1, 5.0)


class Neurons(NamedTuple):
    """Each is [B, C, M]."""

    spikes: Tensor
    membrane: Tensor
    ampa: Tensor
    nmda: Tensor
    threshold: Tensor


def angle(clock: int) -> float:
    return 2 * math.pi * CYCLES * (clock % PERIOD) / PERIOD


def partners(columns: int, count: int) -> Tensor:
    """[C, K]: the column that feeds each slot."""
    return (torch.arange(columns, device="cpu")[:, None] - count // 2 + torch.arange(count, device="cpu")) % columns


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gap: Tensor) -> Tensor:
        ctx.save_for_backward(gap)
        return (gap >= 0).to(gap.dtype)

    @staticmethod
    def backward(ctx: Any, d_spikes: Tensor) -> Tensor:
        return d_spikes / (1 + ctx.saved_tensors[0].abs()) ** 2


def substep_plain(neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int) -> Neurons:
    spikes, membrane, ampa, nmda, threshold = neurons
    heard = spikes[:, partners(synapses.shape[0], synapses.shape[2])]
    drive = torch.einsum("cikj,bckj->bci", synapses, heard).clamp(-MOST_DRIVE, MOST_DRIVE)
    exciting, inhibiting = drive.clamp(min=0), drive.clamp(max=0)  # At exactly 0, both pass the gradient.
    ampa = AMPA_DECAY * ampa + exciting
    nmda = (NMDA_DECAY * nmda + exciting * torch.sigmoid(GATE_SLOPE * membrane + GATE_OFFSET)).clamp(max=MOST_NMDA)
    current = ampa + nmda + inhibiting + CURRENT * torch.sin(angle(clock) + phases)
    membrane = ((1 - spikes) * (LEAK * membrane + CHARGE * current)).clamp(-MOST_MEMBRANE, MOST_MEMBRANE)
    spikes = _Fire.apply(membrane - threshold)
    threshold = (threshold + ADAPTATION * (spikes.detach() - TARGET_RATE)).clamp(*THRESHOLDS)
    return Neurons(spikes, membrane, ampa, nmda, threshold)


def simulate_plain(
    neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int, substeps: int
) -> tuple[Tensor, Neurons]:
    """`synapses` is [C, M, K, M] and `phases` [T, B, C, M]. Returns all spikes, [T·R, B, C, M], and the last state."""
    raster: list[Tensor] = []
    for token_phases in phases.unbind():
        for _ in range(substeps):
            neurons = substep_plain(neurons, synapses, token_phases, clock + len(raster))
            raster.append(neurons.spikes)
    return torch.stack(raster), neurons


def simulate(
    neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int, substeps: int, compile: bool = False
) -> tuple[Tensor, Neurons]:
    """`simulate_plain` with a backward pass written by hand, which forms the synapses' gradient in one product."""
    steps = _compiled_steps() if compile else (_forward_step, _backward_step)
    raster, *rest = _Simulation.apply(synapses, phases, clock, substeps, steps, *neurons)
    return raster, Neurons(raster[-1], *rest)


@cache
def _compiled_steps() -> tuple[Callable[..., Any], ...]:
    return torch.compile(_forward_step, dynamic=False), torch.compile(_backward_step, dynamic=False)


def _forward_step(drive: Tensor, phase: Tensor, *neurons: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The next state, and what the way back needs."""
    spikes, membrane, ampa, nmda, threshold = neurons
    clipped = drive.clamp(-MOST_DRIVE, MOST_DRIVE)
    exciting = clipped.clamp(min=0)
    gate = (membrane * GATE_SLOPE).add_(GATE_OFFSET).sigmoid_()
    ampa = torch.add(exciting, ampa, alpha=AMPA_DECAY)
    unclipped_nmda = (exciting * gate).add_(nmda, alpha=NMDA_DECAY)
    nmda = unclipped_nmda.clamp(max=MOST_NMDA)
    current = (ampa + nmda).add_(clipped.clamp(max=0)).add_(phase.sin(), alpha=CURRENT)
    charged = current.mul_(CHARGE).add_(membrane, alpha=LEAK)
    membrane = torch.addcmul(charged, charged, spikes, value=-1).clamp_(-MOST_MEMBRANE, MOST_MEMBRANE)
    gap = membrane - threshold
    spikes = gap.clone().ge_(0)  # In place, a comparison gives numbers: far faster on a CPU than booleans are.
    threshold = torch.add(threshold, spikes - TARGET_RATE, alpha=ADAPTATION).clamp_(*THRESHOLDS)
    return (spikes, membrane, ampa, nmda, threshold), (drive, gate, unclipped_nmda, charged, gap)


def _backward_step(phase: Tensor, spikes_before: Tensor, *saved_and_slopes: Tensor) -> tuple[Tensor, ...]:
    """The slopes of the drive, of the phase, and of the state before."""
    drive, gate, unclipped_nmda, charged, gap, d_spikes, d_membrane, d_ampa, d_nmda = saved_and_slopes
    awake = 1 - spikes_before
    d_unclipped = torch.addcdiv(d_membrane, d_spikes, gap.abs().add_(1).square_())
    d_unclipped *= (charged * awake).abs_().le_(MOST_MEMBRANE)
    d_current = (d_unclipped * awake).mul_(CHARGE)
    d_ampa = d_ampa + d_current
    d_gated = (d_nmda + d_current).mul_(unclipped_nmda.clone().le_(MOST_NMDA))
    d_nmda, d_gated = d_gated * NMDA_DECAY, d_gated * gate
    d_drive = (d_ampa + d_gated).mul_(drive.clone().ge_(0)).addcmul_(d_current, drive.clone().le_(0))
    d_drive *= drive.abs().le_(MOST_DRIVE)
    d_membrane = (d_current * (LEAK / CHARGE)).addcmul_(
        d_gated * drive.clamp(0, MOST_DRIVE), 1 - gate, value=GATE_SLOPE
    )
    d_phase = phase.cos().mul_(d_current).mul_(CURRENT)
    return d_drive, d_phase, (d_unclipped * charged).neg_(), d_membrane, d_ampa * AMPA_DECAY, d_nmda


class _Ring:
    """Values of all columns at many sub-steps, with the ends wrapped round, so that K neighbours are one slice."""

    def __init__(self, steps: int, like: Tensor, count: int, before: int) -> None:
        rows, self.columns, self.size = like.shape
        self.count, self.before = count, before
        self.all = like.new_empty(steps, rows, self.columns + count - 1, self.size)
        self.own = self.all[:, :, before : before + self.columns]

    def put(self, step: int, values: Tensor) -> None:
        wrapped = [values[:, self.columns - self.before :], values, values[:, : self.count - 1 - self.before]]
        torch.cat(wrapped, 1, out=self.all[step])

    def neighbours(self, steps: int | slice) -> Tensor:
        """[C, steps × B, K·M], without a copy."""
        rows = self.all[steps].flatten(0, -3)
        return rows.as_strided((self.columns, len(rows), self.count * self.size), (self.size, rows.stride(0), 1))


def _by_row(by_column: Tensor) -> Tensor:
    return by_column.transpose(0, 1).contiguous()


class _Simulation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, synapses: Tensor, phases: Tensor, clock: int, substeps: int, steps: Any, *state: Tensor
    ) -> Any:
        count, total = synapses.shape[2], len(phases) * substeps
        state = tuple(tensor.detach().contiguous() for tensor in state)
        phases, weights = phases.detach(), synapses.flatten(2).mT.contiguous()
        spikes = _Ring(total + 1, state[0], count, count // 2)
        spikes.put(0, state[0])
        saved: list[Any] = []
        for step in range(total):
            drive = _by_row(spikes.neighbours(step) @ weights)
            state, needed = steps[0](drive, phases[step // substeps] + angle(clock + step), *state)
            spikes.put(step + 1, state[0])
            saved += needed if any(ctx.needs_input_grad) else []
        ctx.save_for_backward(synapses, phases, spikes.all, *saved)
        ctx.clock, ctx.substeps, ctx.step = clock, substeps, steps[1]
        ctx.mark_non_differentiable(state[4])
        return spikes.own[1:], *state[1:]

    @staticmethod
    def backward(ctx: Any, d_raster: Tensor, *d_state: Tensor) -> tuple[Tensor | None, ...]:
        synapses, phases, wrapped_spikes, *saved = ctx.saved_tensors
        phases = phases.detach()
        (columns, _, count, _), total = synapses.shape, len(d_raster)
        spikes = _Ring(0, phases[0], count, count // 2)
        spikes.all = wrapped_spikes
        # Column p is heard by the columns p − (K − 1 − ⌊K/2⌋) + j, each in its slot K − 1 − j.
        before = count - 1 - count // 2
        slots = torch.arange(count, device=synapses.device)
        hearers = (torch.arange(columns, device=synapses.device)[:, None] - before + slots) % columns
        outgoing = synapses[hearers, :, count - 1 - slots].flatten(1, 2)  # [C, K·M, M]
        d_drives, d_phases = _Ring(total, phases[0], count, before), torch.zeros_like(phases)
        d_spikes, slopes = torch.zeros_like(phases[0]), [slope.contiguous() for slope in d_state[:3]]
        for step in reversed(range(total)):
            token = step // ctx.substeps
            spikes_before = wrapped_spikes[step, :, count // 2 : count // 2 + columns].detach()
            d_drive, d_phase, d_spikes, *slopes = ctx.step(
                phases[token] + angle(ctx.clock + step),
                spikes_before,
                *saved[5 * step : 5 * step + 5],
                d_spikes.add_(d_raster[step]),
                *slopes,
            )
            d_drives.put(step, d_drive)
            d_phases[token].add_(d_phase)
            d_spikes += (d_drives.neighbours(step) @ outgoing).transpose(0, 1)
        d_synapses = d_drives.own.flatten(0, 1).permute(1, 2, 0) @ spikes.neighbours(slice(total))
        return d_synapses.view_as(synapses), d_phases, None, None, None, d_spikes, *slopes, None

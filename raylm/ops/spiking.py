"""Simulates the recurrent layer of the `srcn` family: columns of spiking neurons, arranged on a ring.

Each column receives the spikes of its nearest columns on the ring, its partners. Each token drives every neuron with a
sinusoidal current for a few sub-steps, and sets only the phase of that current. `clock` counts the sub-steps since the
start of the sequence.

Source: the original SRCN implementation. `raylm.ops.neurons` has its constants.

Shapes, where steps = length × substeps:
    fields of Neurons   [batch, columns, neurons]
    synapses            [columns, neurons (receiving), partners, neurons (sending)]
    phases              [length, batch, columns, neurons]
    raster              [steps, batch, columns, neurons], the spikes of every sub-step
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from raylm.ops.compiling import compile_function
from raylm.ops.dispatch import use_fast_path
from raylm.ops.neurons import (
    AMPA_DECAY,
    CURRENT_GAIN,
    GATE_OFFSET,
    GATE_SLOPE,
    INPUT_AMPLITUDE,
    MAX_DRIVE,
    MAX_MEMBRANE,
    MAX_NMDA,
    MEMBRANE_DECAY,
    NMDA_DECAY,
    TARGET_RATE,
    THRESHOLD_RANGE,
    THRESHOLD_STEP,
    Activations,
    NeuronGradients,
    Neurons,
    backward_step,
    forward_step,
)

# The input current oscillates at 80 Hz, which is 2 cycles in a period of 25 sub-steps of a millisecond.
CYCLES = 2
PERIOD = 25


def input_angle(clock: int) -> float:
    """Return the input current's angle before a token's phase is added. The modulo keeps it precise in long runs."""
    return 2 * math.pi * CYCLES * (clock % PERIOD) / PERIOD


def partner_columns(columns: int, count: int) -> Tensor:
    """Return [columns, count] indices: the columns that send to each column. They include the column itself."""
    first_partner = torch.arange(columns, device="cpu")[:, None] - count // 2
    return (first_partner + torch.arange(count, device="cpu")) % columns


class _Fire(torch.autograd.Function):
    """A step function of the membrane potential minus the threshold.

    Its true derivative is zero, so the backward pass uses the surrogate of Zenke and Ganguli, "SuperSpike" (2018).
    """

    @staticmethod
    def forward(ctx: Any, gap: Tensor) -> Tensor:
        ctx.save_for_backward(gap)
        return (gap >= 0).to(gap.dtype)

    @staticmethod
    def backward(ctx: Any, grad_spikes: Tensor) -> Tensor:
        (gap,) = ctx.saved_tensors
        return grad_spikes / (1 + gap.abs()) ** 2


def substep_plain(neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int) -> Neurons:
    """Advance by one sub-step. `phases` are those of one token, [batch, columns, neurons]."""
    spikes, membrane, ampa, nmda, threshold = neurons
    columns, _, partner_count, _ = synapses.shape

    incoming = spikes[:, partner_columns(columns, partner_count)]
    drive = torch.einsum("cikj,bckj->bci", synapses, incoming).clamp(-MAX_DRIVE, MAX_DRIVE)
    # The drive is exactly 0 early in every sequence. Both clamps pass the gradient there, which a ReLU would not.
    excitation = drive.clamp(min=0)
    inhibition = drive.clamp(max=0)

    ampa = AMPA_DECAY * ampa + excitation
    gate = torch.sigmoid(GATE_SLOPE * membrane + GATE_OFFSET)
    nmda = (NMDA_DECAY * nmda + excitation * gate).clamp(max=MAX_NMDA)
    current = ampa + nmda + inhibition + INPUT_AMPLITUDE * torch.sin(input_angle(clock) + phases)

    # A neuron that has just fired spends one sub-step at zero.
    membrane = (1 - spikes) * (MEMBRANE_DECAY * membrane + CURRENT_GAIN * current)
    membrane = membrane.clamp(-MAX_MEMBRANE, MAX_MEMBRANE)
    spikes = _Fire.apply(membrane - threshold)
    threshold = (threshold + THRESHOLD_STEP * (spikes.detach() - TARGET_RATE)).clamp(*THRESHOLD_RANGE)
    return Neurons(spikes=spikes, membrane=membrane, ampa=ampa, nmda=nmda, threshold=threshold)


def simulate_plain(
    neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int, substeps: int
) -> tuple[Tensor, Neurons]:
    """Run `substeps` sub-steps for each token. Return the raster and the final state."""
    raster = []
    for token_phases in phases.unbind():
        for _ in range(substeps):
            neurons = substep_plain(neurons, synapses, token_phases, clock)
            raster.append(neurons.spikes)
            clock += 1
    return torch.stack(raster), neurons


def simulate(
    neurons: Neurons, synapses: Tensor, phases: Tensor, clock: int, substeps: int, compile: bool = False
) -> tuple[Tensor, Neurons]:
    """Compute `simulate_plain` with a hand-written backward pass, which forms the synapses' gradient in one product.

    With `compile`, the element-wise part of each sub-step is compiled.
    """
    if not use_fast_path("spiking", phases):
        return simulate_plain(neurons, synapses, phases, clock, substeps)

    raster, membrane, ampa, nmda, threshold = _Simulation.apply(synapses, phases, clock, substeps, compile, *neurons)
    return raster, Neurons(spikes=raster[-1], membrane=membrane, ampa=ampa, nmda=nmda, threshold=threshold)


@cache
def _compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    return compile_function(step, dynamic=False)


class _RingHistory:
    """A value for each neuron at each sub-step, stored so that a column's neighbours on the ring are one slice.

    `padded` is [steps, batch, columns + window − 1, neurons]. It repeats the last `left` columns before the first, and
    the first `right` columns after the last, so that no window has to wrap around.
    """

    def __init__(self, padded: Tensor, window: int, left: int) -> None:
        self.padded = padded
        self.window = window
        self.left = left
        self.right = window - 1 - left
        self.columns = padded.shape[2] - (window - 1)
        self.values = padded[:, :, left : left + self.columns]  # The view without the repeated columns.

    @classmethod
    def empty(cls, steps: int, like: Tensor, window: int, left: int) -> "_RingHistory":
        batch, columns, neurons = like.shape
        return cls(like.new_empty(steps, batch, columns + window - 1, neurons), window, left)

    def put(self, step: int, values: Tensor) -> None:
        last_columns = values[:, self.columns - self.left :]
        first_columns = values[:, : self.right]
        torch.cat([last_columns, values, first_columns], 1, out=self.padded[step])

    def windows(self, steps: int | slice) -> Tensor:
        """Return each column's window of neighbours as a view [columns, steps × batch, window × neurons]."""
        padded = self.padded[steps].flatten(0, -3)
        neurons = padded.shape[-1]
        return padded.as_strided(
            size=(self.columns, len(padded), self.window * neurons),
            stride=(neurons, padded.stride(0), 1),
        )


def _outgoing_synapses(synapses: Tensor, left: int) -> Tensor:
    """Regroup the synapses by the sending column, as [columns, partners × neurons (receiving), neurons (sending)].

    Column p sends to the columns p − left + j, for each j below the number of partners. Among the partners of such a
    column, p has the index partners − 1 − j.
    """
    columns, _, partner_count, _ = synapses.shape
    offsets = torch.arange(partner_count, device=synapses.device)
    receivers = (torch.arange(columns, device=synapses.device)[:, None] - left + offsets) % columns
    return synapses[receivers, :, partner_count - 1 - offsets].flatten(1, 2)


class _Simulation(torch.autograd.Function):
    """All sub-steps as a single autograd node. It returns the raster, and then the final state without its spikes."""

    @staticmethod
    def forward(
        ctx: Any, synapses: Tensor, phases: Tensor, clock: int, substeps: int, compile: bool, *state: Tensor
    ) -> tuple[Tensor, ...]:
        step_function = _compiled(forward_step) if compile else forward_step
        partner_count = synapses.shape[2]
        steps = len(phases) * substeps
        phases = phases.detach()
        neurons = Neurons(*(tensor.detach().contiguous() for tensor in state))
        incoming = synapses.flatten(2).mT.contiguous()  # [columns, partners × neurons (sending), neurons (receiving)]

        # Entry n holds the spikes before sub-step n, so there is one more entry than there are sub-steps.
        spikes = _RingHistory.empty(steps + 1, like=neurons.spikes, window=partner_count, left=partner_count // 2)
        spikes.put(0, neurons.spikes)
        saved: list[Tensor] = []
        for step in range(steps):
            drive = (spikes.windows(step) @ incoming).transpose(0, 1).contiguous()
            angles = phases[step // substeps] + input_angle(clock + step)
            neurons, activations = step_function(drive, angles, neurons)
            spikes.put(step + 1, neurons.spikes)
            if any(ctx.needs_input_grad):
                saved.extend(activations)

        ctx.save_for_backward(synapses, phases, spikes.padded, *saved)
        ctx.clock = clock
        ctx.substeps = substeps
        ctx.compile = compile
        ctx.mark_non_differentiable(neurons.threshold)
        return spikes.values[1:], neurons.membrane, neurons.ampa, neurons.nmda, neurons.threshold

    @staticmethod
    def backward(
        ctx: Any,
        grad_raster: Tensor,
        grad_membrane: Tensor,
        grad_ampa: Tensor,
        grad_nmda: Tensor,
        _grad_threshold: Tensor,
    ) -> tuple[Tensor | None, ...]:
        step_function = _compiled(backward_step) if ctx.compile else backward_step
        synapses, phases, padded_spikes, *saved = ctx.saved_tensors
        phases = phases.detach()
        partner_count = synapses.shape[2]
        steps = len(grad_raster)
        saved_per_step = len(Activations._fields)
        spikes = _RingHistory(padded_spikes, window=partner_count, left=partner_count // 2)

        # Gradients flow from receivers to senders, so their windows are the mirror image of the spikes' windows.
        grad_drives = _RingHistory.empty(steps, like=phases[0], window=partner_count, left=spikes.right)
        outgoing = _outgoing_synapses(synapses, left=spikes.right)
        grad_phases = torch.zeros_like(phases)
        grad_state = NeuronGradients(
            spikes=torch.zeros_like(phases[0]),
            membrane=grad_membrane.contiguous(),
            ampa=grad_ampa.contiguous(),
            nmda=grad_nmda.contiguous(),
        )

        for step in reversed(range(steps)):
            token = step // ctx.substeps
            angles = phases[token] + input_angle(ctx.clock + step)
            spikes_before = spikes.values[step].detach()
            activations = Activations(*saved[saved_per_step * step : saved_per_step * (step + 1)])

            grad_state.spikes.add_(grad_raster[step])
            grad_drive, grad_angles, grad_state = step_function(angles, spikes_before, activations, grad_state)
            grad_drives.put(step, grad_drive)
            grad_phases[token].add_(grad_angles)
            grad_state.spikes.add_((grad_drives.windows(step) @ outgoing).transpose(0, 1))

        grad_drives_by_column = grad_drives.values.flatten(0, 1).permute(1, 2, 0)  # [columns, neurons, steps × batch]
        grad_synapses = grad_drives_by_column @ spikes.windows(slice(steps))
        return grad_synapses.view_as(synapses), grad_phases, None, None, None, *grad_state, None


# Released names, which users' stored families may import.
ADAPTATION = THRESHOLD_STEP
CHARGE = CURRENT_GAIN
CURRENT = INPUT_AMPLITUDE
LEAK = MEMBRANE_DECAY
MOST_DRIVE = MAX_DRIVE
MOST_MEMBRANE = MAX_MEMBRANE
MOST_NMDA = MAX_NMDA
THRESHOLDS = THRESHOLD_RANGE
angle = input_angle
partners = partner_columns

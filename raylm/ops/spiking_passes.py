"""The forward and backward passes of `raylm.ops.spiking`'s fast path, as plain functions of tensors.

Reading the synapses takes most of the time, so each sub-step reads them once in each direction. Their gradient is one
product for the whole window. Activation checkpointing keeps each sub-step's synaptic input, and repeats only the
element-wise work.

`raylm.ops.spiking` gives the shapes. `angles` [steps] holds the input current's angle at each sub-step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raylm.ops.compiling import compile_function
from raylm.ops.neurons import Activations, NeuronGradients, Neurons, backward_step, forward_step

RECOMPUTED_STEPS = 16  # With activation checkpointing, the activations of this many sub-steps are in memory at a time.


class Options(NamedTuple):
    substeps: int
    dtype: torch.dtype  # Of the products with the synapses. The neurons' state keeps its own type.
    compile: bool  # Whether to compile the element-wise part of a sub-step.
    recompute: bool
    needs_gradients: bool


@cache
def _step_function(step: Callable[..., Any], compile: bool) -> Callable[..., Any]:
    return compile_function(step, dynamic=False) if compile else step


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
    def empty(cls, steps: int, like: Tensor, window: int, left: int, dtype: torch.dtype) -> "_RingHistory":
        batch, columns, neurons = like.shape
        return cls(like.new_empty(steps, batch, columns + window - 1, neurons, dtype=dtype), window, left)

    def put(self, step: int, values: Tensor) -> None:
        values = values.to(self.padded.dtype)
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


def forward_pass(options: Options, synapses: Tensor, phases: Tensor, angles: Tensor, *state: Tensor) -> list[Tensor]:
    """Return the raster, the final state without its spikes, and then the tensors that `backward_pass` needs."""
    step_function = _step_function(forward_step, options.compile)
    partner_count = synapses.shape[2]
    neurons = Neurons(*state)
    # This is [columns, partners × neurons (sending), neurons (receiving)].
    incoming = synapses.flatten(2).mT.to(options.dtype, memory_format=torch.contiguous_format, copy=True)

    # Entry n holds the spikes before sub-step n, so there is one more entry than there are sub-steps.
    spikes = _RingHistory.empty(len(angles) + 1, neurons.spikes, partner_count, partner_count // 2, options.dtype)
    spikes.put(0, neurons.spikes)
    keeps_drives = options.needs_gradients and options.recompute
    drives = phases.new_empty(len(angles) if keeps_drives else 0, *phases.shape[1:], dtype=options.dtype)
    saved: list[Tensor] = []

    for step, angle in enumerate(angles):
        drive = (spikes.windows(step) @ incoming).transpose(0, 1).contiguous()
        if keeps_drives:
            drives[step] = drive
            if step % RECOMPUTED_STEPS == 0:
                saved.extend(neurons)
        neurons, activations = step_function(drive.to(phases.dtype), phases[step // options.substeps] + angle, neurons)
        spikes.put(step + 1, neurons.spikes)
        if options.needs_gradients and not options.recompute:
            saved.extend(activations)

    raster = spikes.values[1:].to(phases.dtype)
    kept_spikes = spikes.padded.to(torch.uint8) if keeps_drives else spikes.padded  # A spike is 0 or 1.
    return [raster, neurons.membrane, neurons.ampa, neurons.nmda, neurons.threshold, kept_spikes, drives, *saved]


def _last_activations_first(
    options: Options, phases: Tensor, angles: Tensor, drives: Tensor, saved: Sequence[Tensor]
) -> Iterator[Activations]:
    """Yield each sub-step's activations in reverse order. `saved` holds either them or some earlier states."""
    fields = len(Neurons._fields) if options.recompute else len(Activations._fields)
    entries = [saved[start : start + fields] for start in range(0, len(saved), fields)]
    if not options.recompute:
        yield from (Activations(*entry) for entry in reversed(entries))
        return

    step_function = _step_function(forward_step, options.compile)
    for index in reversed(range(len(entries))):
        neurons = Neurons(*entries[index])
        recomputed = []
        for step in range(index * RECOMPUTED_STEPS, min((index + 1) * RECOMPUTED_STEPS, len(angles))):
            angle = phases[step // options.substeps] + angles[step]
            neurons, activations = step_function(drives[step].to(phases.dtype), angle, neurons)
            recomputed.append(activations)
        yield from reversed(recomputed)


def backward_pass(
    options: Options,
    grad_raster: Tensor,
    grad_membrane: Tensor,
    grad_ampa: Tensor,
    grad_nmda: Tensor,
    synapses: Tensor,
    phases: Tensor,
    angles: Tensor,
    padded_spikes: Tensor,
    drives: Tensor,
    *saved: Tensor,
) -> list[Tensor]:
    """Return the gradients of the synapses, of the phases, and of the initial state without its thresholds."""
    step_function = _step_function(backward_step, options.compile)
    partner_count = synapses.shape[2]
    steps = len(angles)
    spikes = _RingHistory(padded_spikes.to(options.dtype), window=partner_count, left=partner_count // 2)

    # Gradients flow from receivers to senders, so their windows are the mirror image of the spikes' windows.
    grad_drives = _RingHistory.empty(steps, phases[0], partner_count, left=spikes.right, dtype=options.dtype)
    outgoing = _outgoing_synapses(synapses.to(options.dtype), left=spikes.right)
    grad_phases = torch.zeros_like(phases)
    grad_state = NeuronGradients(
        spikes=torch.zeros_like(phases[0]),
        membrane=grad_membrane.contiguous(),
        ampa=grad_ampa.contiguous(),
        nmda=grad_nmda.contiguous(),
    )

    all_activations = _last_activations_first(options, phases, angles, drives, saved)
    for step, activations in zip(reversed(range(steps)), all_activations, strict=True):
        token = step // options.substeps
        spikes_before = spikes.values[step].to(phases.dtype)
        grad_state.spikes.add_(grad_raster[step])
        grad_drive, grad_angles, grad_state = step_function(
            phases[token] + angles[step], spikes_before, activations, grad_state
        )
        grad_drives.put(step, grad_drive)
        grad_phases[token].add_(grad_angles)
        grad_state.spikes.add_((grad_drives.windows(step) @ outgoing).transpose(0, 1))

    grad_drives_by_column = grad_drives.values.flatten(0, 1).permute(1, 2, 0)  # [columns, neurons, steps × batch]
    grad_synapses = grad_drives_by_column @ spikes.windows(slice(steps))
    return [grad_synapses.view_as(synapses).to(synapses.dtype), grad_phases, *grad_state]

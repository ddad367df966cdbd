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
from typing import Any

import torch
from torch import Tensor

from raylm.ops import full_precision, matmul_dtype
from raylm.ops.cuda_graph import replay
from raylm.ops.dispatch import device_type, use_fast_path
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
    Neurons,
)
from raylm.ops.spiking_passes import Options, backward_pass, forward_pass
from raylm.ops.trials import Trial, TrialSetup

# The input current oscillates at 80 Hz, which is 2 cycles in a period of 25 sub-steps of a millisecond.
CYCLES = 2
PERIOD = 25

# Launching a sub-step's kernels takes the host some 100 µs, in which an H100 can move 300 MB. A CUDA graph saves that
# time, so it helps only if a sub-step moves less: the synapses, and about this many tensors of the state's size.
MAX_GRAPHED_BYTES = 300e6
STATE_TENSORS_PER_SUBSTEP = 20

TRIAL_SYNAPSE_CUTOFF = 2.0  # In standard deviations, which keeps one synapse in twenty.
TRIAL_TOLERANCE = 3e-2  # Among millions of spikes, rounding in the neurons still flips a few.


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
    neurons: Neurons,
    synapses: Tensor,
    phases: Tensor,
    clock: int,
    substeps: int,
    compile: bool = False,
    *,
    recompute: bool = False,
    product_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Neurons]:
    """Compute `simulate_plain` with the hand-written passes of `raylm.ops.spiking_passes`.

    With `compile`, the element-wise part of each sub-step is compiled. With `recompute`, the backward pass repeats that
    part to save memory. `product_dtype` is the type in which the synapses are read, if that is not their own.
    """
    if not use_fast_path("spiking", phases):
        return simulate_plain(neurons, synapses, phases, clock, substeps)

    needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (synapses, phases, *neurons))
    is_small = synapses.nbytes + STATE_TENSORS_PER_SUBSTEP * neurons.spikes.nbytes < MAX_GRAPHED_BYTES
    # Evaluation and generation have too many different shapes to capture.
    as_graph = needs_gradients and is_small and use_fast_path("cuda_graph", phases)
    options = Options(
        substeps=substeps,
        dtype=product_dtype or synapses.dtype,
        compile=compile,
        recompute=recompute or as_graph,  # A graph's outputs are copied, so there should be few.
        needs_gradients=needs_gradients,
    )

    clocks = torch.arange(clock, clock + len(phases) * substeps, device=phases.device)
    angles = (2 * math.pi * CYCLES * (clocks % PERIOD).double() / PERIOD).to(phases.dtype)
    with full_precision(phases):
        raster, *state = _Simulation.apply(options, as_graph, synapses, phases, angles, *neurons)
    return raster, Neurons(raster[-1], *state)


def _call(function: Callable[..., list[Tensor]], options: Options, *tensors: Tensor) -> list[Tensor]:
    return function(options, *tensors)


class _Simulation(torch.autograd.Function):
    """All sub-steps as a single autograd node. It returns the raster, and then the final state without its spikes."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, as_graph: bool, synapses: Tensor, phases: Tensor, angles: Tensor, *state: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.options = options
        ctx.call = replay if as_graph else _call
        inputs = [tensor.detach().contiguous() for tensor in (synapses, phases, angles, *state)]
        raster, membrane, ampa, nmda, threshold, *saved = ctx.call(forward_pass, options, *inputs)
        ctx.save_for_backward(synapses, phases, angles, *saved)
        ctx.mark_non_differentiable(threshold)
        return raster, membrane, ampa, nmda, threshold

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = [tensor.detach() for tensor in ctx.saved_tensors]
        without_threshold = grad_outputs[:-1]
        grad_synapses, grad_phases, *grad_state = ctx.call(backward_pass, ctx.options, *without_threshold, *saved)
        return None, None, grad_synapses, grad_phases, None, *grad_state, None


def synapse_dtype(weights: Tensor) -> torch.dtype:
    """Return the type in which to read the synapses under the current autocast setting.

    On a GPU, bf16 halves the bytes to read, and it holds a spike exactly. fp16 would lose the weakest synapses.
    """
    if device_type(weights) == "cuda" and matmul_dtype(weights) == torch.bfloat16:
        return torch.bfloat16
    return weights.dtype


def trial(setup: TrialSetup) -> Trial:
    batch, columns, neurons, partners = setup.size(small=(2, 6, 16, 3), cpu=(16, 16, 64, 4), gpu=(16, 160, 384, 8))
    tokens, substeps = 2, 4
    shape = (batch, columns, neurons)

    # A rounding error can flip a spike, which changes all that follows. So each neuron gets few and coarse synapses,
    # whose sums are exact in any order and in any precision.
    noise = setup.randn(columns, neurons, partners, neurons)
    synapses = torch.where(noise.abs() > TRIAL_SYNAPSE_CUTOFF, noise.sign() / 4, 0)
    spikes = (setup.randn(*shape) > 1).to(noise.dtype)
    currents = [setup.randn(*shape).abs() for _ in range(3)]
    inputs = (synapses, setup.randn(tokens, *shape), spikes, *currents)
    threshold = torch.full_like(spikes, 1.0)

    def fast(synapses: Tensor, phases: Tensor, *state: Tensor) -> tuple[Tensor, Neurons]:
        start = Neurons(*state, threshold)  # type: ignore[call-arg]
        return simulate(start, synapses, phases, 0, substeps, recompute=True, product_dtype=synapse_dtype(synapses))

    def twin(synapses: Tensor, phases: Tensor, *state: Tensor) -> tuple[Tensor, Neurons]:
        with full_precision(phases):
            return simulate_plain(Neurons(*state, threshold), synapses, phases, 0, substeps)  # type: ignore[call-arg]

    description = f"{batch} × {tokens} tokens, {columns} columns of {neurons}"
    return Trial(fast, twin, inputs, description, TRIAL_TOLERANCE)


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

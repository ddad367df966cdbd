"""The leaky integrate-and-fire neuron of the `srcn` family: its constants, its state, and one sub-step of it.

`raylm.ops.spiking.substep_plain` states the equations most clearly, so read that first. The two steps here are the
element-wise part of its fast path, with the derivatives written by hand. All constants are those of the original SRCN
implementation. A sub-step stands for one millisecond.

Shapes: every tensor is [batch, columns, neurons].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Excitation flows into a fast current (AMPA) and a slow one (NMDA). These fractions of them remain after a sub-step.
AMPA_DECAY = 0.667
NMDA_DECAY = 0.98

# The NMDA channel opens with the membrane potential v, as 1 / (1 + exp(−0.062·v) / 3.57) = sigmoid(slope·v + offset).
# This is the magnesium block of Jahr and Stevens (1990).
GATE_SLOPE = 0.062
GATE_OFFSET = math.log(3.57)

# In each sub-step, membrane ← MEMBRANE_DECAY·membrane + CURRENT_GAIN·current.
MEMBRANE_DECAY = 0.9
CURRENT_GAIN = 0.1
INPUT_AMPLITUDE = 13.0  # Of the sinusoidal current through which a token drives each neuron.

# Clipping at these bounds keeps runaway excitation finite.
MAX_DRIVE = 500.0
MAX_NMDA = 1000.0
MAX_MEMBRANE = 100.0

# Each neuron's threshold drifts, within its range, so that the neuron fires in TARGET_RATE of all sub-steps.
TARGET_RATE = 0.1
THRESHOLD_STEP = 5e-5
THRESHOLD_RANGE = (0.1, 5.0)


class Neurons(NamedTuple):
    """The state of all neurons after a sub-step."""

    spikes: Tensor  # 1 where the neuron has just fired, and 0 elsewhere.
    membrane: Tensor  # The membrane potential.
    ampa: Tensor
    nmda: Tensor
    threshold: Tensor  # The potential at which the neuron fires.


class Activations(NamedTuple):
    """What the backward pass needs from one sub-step."""

    drive: Tensor  # The net synaptic input, before clipping.
    gate: Tensor  # How far the NMDA channel is open.
    unclipped_nmda: Tensor
    charged: Tensor  # The new membrane potential, before the reset and the clipping.
    gap: Tensor  # The new membrane potential minus the threshold.


class NeuronGradients(NamedTuple):
    """The gradients of a `Neurons` state. The threshold has none."""

    spikes: Tensor
    membrane: Tensor
    ampa: Tensor
    nmda: Tensor


def forward_step(drive: Tensor, angle: Tensor, before: Neurons) -> tuple[Neurons, Activations]:
    """Advance by one sub-step, given the net synaptic input and the angle of the input current."""
    clipped_drive = drive.clamp(-MAX_DRIVE, MAX_DRIVE)
    excitation = clipped_drive.clamp(min=0)
    inhibition = clipped_drive.clamp(max=0)

    ampa = torch.add(excitation, before.ampa, alpha=AMPA_DECAY)
    gate = (before.membrane * GATE_SLOPE).add_(GATE_OFFSET).sigmoid_()
    unclipped_nmda = (excitation * gate).add_(before.nmda, alpha=NMDA_DECAY)
    nmda = unclipped_nmda.clamp(max=MAX_NMDA)

    current = (ampa + nmda).add_(inhibition).add_(angle.sin(), alpha=INPUT_AMPLITUDE)
    charged = current.mul_(CURRENT_GAIN).add_(before.membrane, alpha=MEMBRANE_DECAY)
    membrane = torch.addcmul(charged, charged, before.spikes, value=-1)  # A neuron that has just fired resets to 0.
    membrane.clamp_(-MAX_MEMBRANE, MAX_MEMBRANE)

    gap = membrane - before.threshold
    spikes = gap.clone().ge_(0)  # An in-place comparison gives floats, which are far faster on a CPU than booleans.
    threshold = torch.add(before.threshold, spikes - TARGET_RATE, alpha=THRESHOLD_STEP).clamp_(*THRESHOLD_RANGE)

    after = Neurons(spikes=spikes, membrane=membrane, ampa=ampa, nmda=nmda, threshold=threshold)
    return after, Activations(drive=drive, gate=gate, unclipped_nmda=unclipped_nmda, charged=charged, gap=gap)


def backward_step(
    angle: Tensor, spikes_before: Tensor, saved: Activations, grad_after: NeuronGradients
) -> tuple[Tensor, Tensor, NeuronGradients]:
    """Differentiate `forward_step`. Return the gradients of its drive, its angle and the state before it.

    The in-place comparisons make masks of 0 and 1, which stop the gradient wherever a value was clipped.
    """
    # A spike passes its gradient to the membrane through the surrogate derivative 1 / (1 + |gap|)².
    not_reset = 1 - spikes_before
    grad_unclipped = torch.addcdiv(grad_after.membrane, grad_after.spikes, saved.gap.abs().add_(1).square_())
    grad_unclipped *= (saved.charged * not_reset).abs_().le_(MAX_MEMBRANE)
    grad_current = (grad_unclipped * not_reset).mul_(CURRENT_GAIN)

    grad_ampa = grad_after.ampa + grad_current
    grad_nmda = (grad_after.nmda + grad_current).mul_(saved.unclipped_nmda.clone().le_(MAX_NMDA))
    grad_excitation_by_nmda = grad_nmda * saved.gate

    # A drive of exactly 0 gets the gradient of both excitation and inhibition, as in the plain twin.
    grad_drive = (grad_ampa + grad_excitation_by_nmda).mul_(saved.drive.clone().ge_(0))
    grad_drive.addcmul_(grad_current, saved.drive.clone().le_(0))
    grad_drive *= saved.drive.abs().le_(MAX_DRIVE)

    # The old membrane potential acts through its own decay and through the NMDA gate.
    excitation = saved.drive.clamp(0, MAX_DRIVE)
    grad_membrane = grad_current * (MEMBRANE_DECAY / CURRENT_GAIN)
    grad_membrane.addcmul_(grad_excitation_by_nmda * excitation, 1 - saved.gate, value=GATE_SLOPE)

    grad_angle = angle.cos().mul_(grad_current).mul_(INPUT_AMPLITUDE)
    grad_before = NeuronGradients(
        spikes=(grad_unclipped * saved.charged).neg_(),  # By the reset only. The caller adds the synapses' part.
        membrane=grad_membrane,
        ampa=grad_ampa * AMPA_DECAY,
        nmda=grad_nmda * NMDA_DECAY,
    )
    return grad_drive, grad_angle, grad_before

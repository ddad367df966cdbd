"""The baseline of `throughput` for `srcn`: the same model, computed in the way of the original implementation.

The original recomputes each token's activations in the backward pass, projects the token's embedding again in every
sub-step, and reads the loss back to the host after every token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raylm.models.family import Batch
from raylm.models.srcn import SRCN, TRACE_DECAY
from raylm.ops.neurons import Neurons
from raylm.ops.spiking import substep_plain


def forward_and_backward(model: SRCN, batch: Batch) -> None:
    threshold = model.initial_state(len(batch.inputs))["threshold"]  # [batch, columns, neurons]
    zeros = torch.zeros_like(threshold)
    neurons = Neurons(spikes=zeros, membrane=zeros, ampa=zeros, nmda=zeros, threshold=threshold)
    trace = torch.zeros_like(threshold[:, model.first_motor :]).flatten(1)  # [batch, motor neurons]
    synapses = model.synapses()

    total_loss = torch.zeros((), device=threshold.device)
    for position in range(batch.inputs.shape[1]):
        ids = batch.inputs[:, position]
        logits, trace, neurons = checkpoint(
            _simulate_token, model, ids, position, synapses, trace, neurons, use_reentrant=False
        )
        total_loss = total_loss + F.cross_entropy(logits, batch.targets[:, position])
        total_loss.item()
    total_loss.backward()


def _simulate_token(
    model: SRCN, ids: Tensor, position: int, synapses: Tensor, trace: Tensor, neurons: Neurons
) -> tuple[Tensor, Tensor, Neurons]:
    """Run the sub-steps of one token of each sequence. Return the logits, the new trace and the new neurons."""
    substeps = model.settings.substeps
    traces = []
    for substep in range(substeps):
        phases = model.phases(model.embedding(ids)).view_as(neurons.threshold)
        neurons = substep_plain(neurons, synapses, phases, clock=substeps * position + substep)
        motor_spikes = neurons.spikes[:, model.first_motor :].flatten(1)
        trace = TRACE_DECAY * trace + motor_spikes
        traces.append(trace)
    logits = model.head(torch.stack(traces).mean(0))
    return logits, trace, neurons

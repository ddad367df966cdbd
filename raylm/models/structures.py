"""The values that pass between a `Family` and the code that trains it or samples from it.

Import them from `raylm` or from `raylm.models.family`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raylm.models.rows import is_prompted, target_mask
from raylm.ops.cross_entropy import IGNORED

# Named totals, such as a loss and a count. raylm adds them up over micro-batches and ranks, and they are divided only
# afterwards, so that the way in which a batch is split changes no result.
Sums = dict[str, Tensor]

# What a recurrent model carries from one update to the next. The first dimension of each tensor is the batch.
State = dict[str, Tensor]

# What one layer keeps between calls in decoding, such as its keys and values.
LayerCache = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of one optimizer update, or of one micro-batch of it."""

    inputs: Tensor  # [batch, length] token ids.
    targets: Tensor  # [batch, length] token ids, with IGNORED at positions that do not count.
    position: int = 0  # Where the inputs start in their sequences, if a sequence is split over several updates.
    is_padded: bool = False  # Whether the sequences of the whole update differ in length.

    @classmethod
    def of_next_tokens(cls, rows: Sequence[np.ndarray], padding: int) -> Batch:
        """Make a batch in which each token's target is the next token of its sequence.

        `rows` are sequences of token ids. Shorter ones are padded on the right: the inputs with the id `padding`, and
        the targets with IGNORED. The tokens of a prompt are inputs, and their targets are IGNORED too.
        """
        longest = max(len(sequence) for sequence in rows)
        tokens = np.full((len(rows), longest), IGNORED, np.int64)
        for index, sequence in enumerate(rows):
            tokens[index, : len(sequence)] = sequence

        inputs = np.where(tokens[:, :-1] == IGNORED, padding, tokens[:, :-1])
        targets = tokens[:, 1:].copy()
        for index, sequence in enumerate(rows):
            if is_prompted(sequence):
                targets[index, np.flatnonzero(~target_mask(sequence)[1:])] = IGNORED
        is_padded = any(len(sequence) < longest for sequence in rows)
        return cls(torch.from_numpy(inputs), torch.from_numpy(targets), is_padded=is_padded)

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Return a copy with `change` applied to the inputs and to the targets."""
        return replace(self, inputs=change(self.inputs), targets=change(self.targets))


class Outcome(NamedTuple):
    """What `Family.objective` returns for one micro-batch."""

    objective: Tensor  # What to minimise, summed over the targets. The loop divides by their count in the whole update.
    sums: Sums  # Detached totals. They must include "loss", the logged loss, which is also summed over the targets.
    state: State  # What the same sequences start from in the next update.


class Group(NamedTuple):
    """Parameters that share a learning rate and a weight decay."""

    name: str
    parameters: list[nn.Parameter]
    lr_scale: float = 1.0  # Multiplies the run's learning rate.
    decay_scale: float = 1.0  # Multiplies the run's weight decay.


@dataclass
class Cache:
    """The KV cache of a Transformer, or the state of a recurrent network, during decoding."""

    length: int = 0  # How many positions the cache covers.
    layers: dict[int, LayerCache] = field(default_factory=lambda: defaultdict(dict))  # By layer index; empty at first.

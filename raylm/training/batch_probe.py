"""Finding out by trial whether a user's family trains differently when its batch is cut into other micro-batches.

It does if it draws from torch's random state, as `nn.Dropout` does, or if it mixes sequences, as batch statistics do.
"""

import math
from collections import Counter

import numpy as np
import torch

from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch, Family
from raylm.training import hardware

MAX_PARAMETERS = 200_000_000  # The trial runs on the CPU, where a larger model would take minutes.
SEQUENCES = 2
WEIGHT_NOISE = 0.02  # A layer that starts at zero would hide what the layers before it do.
TOLERANCE = 3e-6  # About ten times the rounding error of a sum of losses in float32.


def depends_on_micro_batches(blueprint: Blueprint) -> bool:
    """Return False only if the trial ran and found no dependence. Fixed micro-batches are right for any model."""
    if blueprint.build(device="meta").parameter_count() > MAX_PARAMETERS:
        return True
    with hardware.torch_settings(torch.device("cpu"), threads=None), torch.no_grad():
        try:
            return not _passes_trial(blueprint)
        except Exception:  # The family may need a GPU. If it has a bug, training will show that.
            return True


def _passes_trial(blueprint: Blueprint) -> bool:
    torch.default_generator.manual_seed(0)
    model = blueprint.build().train()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=WEIGHT_NOISE)
    generator = np.random.default_rng(0)
    batch = model.updates(_random_sequences(blueprint, generator), generator)[0]

    # A layer that runs twice in one pass would get the same dropout mask twice from its seeds.
    calls: Counter[torch.nn.Module] = Counter()
    hooks = [module.register_forward_pre_hook(lambda layer, _: calls.update([layer])) for module in model.modules()]
    random_state = torch.get_rng_state()
    together = _objective(model, batch, slice(0, SEQUENCES))
    for hook in hooks:
        hook.remove()
    if any(count > 1 and getattr(layer, "dropout_seeds", None) is not None for layer, count in calls.items()):
        return False

    apart = sum(_objective(model, batch, slice(index, index + 1)) for index in range(SEQUENCES))
    return torch.equal(torch.get_rng_state(), random_state) and math.isclose(together, apart, rel_tol=TOLERANCE)


def _random_sequences(blueprint: Blueprint, generator: np.random.Generator) -> list[np.ndarray]:
    """Where the layout allows it, their lengths differ, which exposes a mean that should be a sum."""
    if blueprint.settings.layout(blueprint.vocabulary.is_text) == "windows":
        lengths = [blueprint.seq_len + 1] * SEQUENCES
    else:
        lengths = [max(2, (blueprint.seq_len - 1) // (index + 1)) for index in range(SEQUENCES)]
    return [generator.integers(blueprint.vocabulary.scored_size, size=length) for length in lengths]


def _objective(model: Family, batch: Batch, part: slice) -> float:
    state = {name: tensor[part] for name, tensor in model.initial_state(SEQUENCES).items()}
    model.separate_sequences(np.arange(SEQUENCES)[part])
    return float(model.objective(batch.map(lambda tensor: tensor[part]), state).objective)

"""The FLOPs that training spends on a token, for a model that has no formula for them.

A new copy of the model runs its `objective` on a few random sequences, and `raylm.ops.flop_counting` counts the
products. As in the built-in families' formulas, the backward pass is taken to cost twice the forward pass.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raylm.errors import UserError
from raylm.models.family import Family
from raylm.ops import dispatch
from raylm.ops.flop_counting import counting_flops
from raylm.terminal import warn

if TYPE_CHECKING:
    from raylm.models.blueprint import Blueprint

PASSES_PER_UPDATE = 3  # The forward pass, and the gradients of the inputs and of the weights.
SEQUENCES = 2  # Batch statistics need more than one.

# Up to this product of parameters and tokens, the count takes about a second on real tensors. Beyond it, fake tensors
# are tried first. They have no values, so they are fast at any size, but code that reads a value fails on them.
MAX_QUICK_WORK = 2e10
MAX_REAL_PARAMETERS = 500_000_000

_counts: dict[str, float] = {}  # By the `repr` of the blueprint.


def counted_flops_per_token(blueprint: Blueprint) -> float:
    """Count once in each process. If the model cannot run on a CPU, warn and estimate from its linear layers."""
    key = repr(blueprint)
    if key not in _counts:
        _counts[key] = _count_or_estimate(blueprint)
    return _counts[key]


def _count_or_estimate(blueprint: Blueprint) -> float:
    outline = blueprint.build(device="meta")
    parameters = outline.parameter_count()
    attempts = []
    if parameters * SEQUENCES * blueprint.seq_len > MAX_QUICK_WORK:
        attempts.append(True)
    if parameters <= MAX_REAL_PARAMETERS:
        attempts.append(False)

    for on_fake_tensors in attempts:
        try:
            return count_flops_per_token(blueprint, on_fake_tensors=on_fake_tensors)
        except UserError:
            raise
        except Exception as error:  # The model may need a GPU. If it has a bug, training will show that.
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    warn(
        f"This model's FLOPs could not be counted on the CPU ({reason}). They are estimated from its weights, which "
        "may be too low. For a right MFU and total, write flops_per_token in a subclass of raylm.Family."
    )
    return type(outline).flops_per_token(outline)


def count_flops_per_token(blueprint: Blueprint, *, on_fake_tensors: bool = False) -> float:
    """Run one step's forward passes on a new copy of the model, and return three times their FLOPs per token."""
    if getattr(blueprint.settings, "mask_documents", None):
        # The built-in formulas count attention as causal with or without this mask.
        blueprint = replace(blueprint, settings=blueprint.settings.model_copy(update={"mask_documents": None}))
    tensors: AbstractContextManager[Any] = nullcontext()
    if on_fake_tensors:
        from torch._subclasses.fake_tensor import FakeTensorMode

        tensors = FakeTensorMode(allow_non_fake_inputs=True)
        if blueprint.source is not None:
            # Other text makes another module, so no fake tensor stays behind in a cache that training will use.
            blueprint = replace(blueprint, source=blueprint.source + "\n")

    # A simulation spreads the tokens evenly over experts. The fused loss would add its backward pass to the count.
    with dispatch.simulating("cpu"), dispatch.twins_only(["head_loss"]), torch.random.fork_rng(devices=[]):
        with tensors:
            model = blueprint.build()
        return PASSES_PER_UPDATE * _forward_flops(model, tensors) / (SEQUENCES * blueprint.seq_len)


def _forward_flops(model: Family, tensors: AbstractContextManager[Any]) -> float:
    # A piece gains a start token. Any other sequence loses its last token, which is only a target.
    is_piece = model.settings.layout(model.vocabulary.is_text) == "pieces"
    length = model.seq_len - 1 if is_piece and not model.is_causal else model.seq_len + 1
    generator = np.random.default_rng(0)
    sequences = list(generator.integers(model.vocabulary.size, size=(SEQUENCES, length)))

    model.train().begin_step(0)
    model.requires_grad_(False)
    batches = model.updates(sequences, generator)
    with tensors, torch.compiler.set_stance("force_eager"), counting_flops() as counter:
        state = model.initial_state(SEQUENCES)
        for batch in batches:
            state = model.objective(batch, state).state
    return counter.total

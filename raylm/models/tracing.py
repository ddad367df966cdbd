"""Running a model once to learn what a built-in family states by hand: its FLOPs, and which matrices Muon trains.

A new copy of the model runs its `objective` on a few random sequences. `raylm.ops.flop_counting` counts the products,
and `raylm.models.matrix_use` notes the weights in them. As in the built-in families' formulas, the backward pass is
taken to cost twice the forward pass.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.models.matrix_use import MatrixUse, hidden_layer_weights
from raylm.ops import dispatch
from raylm.ops.flop_counting import counting_flops
from raylm.terminal import warn

PASSES_PER_UPDATE = 3  # The forward pass, and the gradients of the inputs and of the weights.
SEQUENCES = 2  # Batch statistics need more than one.

# Up to this product of parameters and tokens, a trace takes about a second on real tensors. Beyond it, fake tensors are
# tried first. They have no values, so they are fast at any size, but code that reads a value fails on them.
MAX_QUICK_WORK = 2e10
MAX_REAL_PARAMETERS = 500_000_000


class Trace(NamedTuple):
    flops_per_token: float
    hidden_matrices: frozenset[str]  # The names of parameters.


_traces: dict[str, Trace] = {}  # By the `repr` of the blueprint.


def traced(blueprint: Blueprint) -> Trace:
    """Trace once in each process. If the model cannot run on a CPU, warn and estimate from its layers."""
    key = repr(blueprint)
    if key not in _traces:
        _traces[key] = _trace_or_estimate(blueprint)
    return _traces[key]


def _trace_or_estimate(blueprint: Blueprint) -> Trace:
    outline = blueprint.build(device="meta")
    parameters = outline.parameter_count()
    attempts = []
    if parameters * SEQUENCES * blueprint.seq_len > MAX_QUICK_WORK or parameters > MAX_REAL_PARAMETERS:
        attempts.append(True)
    if parameters <= MAX_REAL_PARAMETERS:
        attempts.append(False)

    for on_fake_tensors in attempts:
        try:
            return trace(blueprint, on_fake_tensors=on_fake_tensors)
        except UserError:
            raise
        except Exception as error:  # The model may need a GPU. If it has a bug, training will show that.
            first_line = str(error).partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line}"
    warn(
        f"This model could not be run on the CPU to count its operations ({reason}). Its FLOPs and Muon's matrices are "
        "guessed from its layers. To state them, write flops_per_token and hidden_matrices in a subclass of Family."
    )
    # The formula of `gpt` calls `hidden_matrices`, which `raylm.models.own` has made ask for this very trace.
    vars(outline).pop("hidden_matrices", None)
    return Trace(type(outline).flops_per_token(outline), hidden_layer_weights(outline))


def trace(blueprint: Blueprint, *, on_fake_tensors: bool = False) -> Trace:
    """Run one step's forward passes on a new copy of the model."""
    if getattr(blueprint.settings, "mask_documents", None) and blueprint.settings.built_in_family:
        # The built-in formulas count attention as causal with or without this mask.
        blueprint = replace(blueprint, settings=blueprint.settings.model_copy(update={"mask_documents": None}))
    tensors: AbstractContextManager[Any] = nullcontext()
    if on_fake_tensors:
        from torch._subclasses.fake_tensor import FakeTensorMode

        tensors = FakeTensorMode(allow_non_fake_inputs=True)
        # Other text makes another module, so no fake tensor stays behind in a cache that training will use.
        blueprint = blueprint.with_sources({key: source + "\n" for key, source in blueprint.sources.items()})

    # A simulation spreads the tokens evenly over experts. The fused loss would add its backward pass to the count.
    with dispatch.simulating("cpu"), dispatch.twins_only(["head_loss"]), torch.random.fork_rng(devices=[]):
        with tensors:
            model = blueprint.build()
        return _trace_step(model, tensors)


def _trace_step(model: Family, tensors: AbstractContextManager[Any]) -> Trace:
    # A piece gains a start token. Any other sequence loses its last token, which is only a target.
    is_piece = model.settings.layout(model.vocabulary.is_text) == "pieces"
    length = model.seq_len - 1 if is_piece and not model.is_causal else model.seq_len + 1
    generator = np.random.default_rng(0)
    sequences = list(generator.integers(model.vocabulary.scored_size, size=(SEQUENCES, length)))

    model.train().begin_step(0)
    model.requires_grad_(False)
    batches = model.updates(sequences, generator)
    with tensors, torch.compiler.set_stance("force_eager"), MatrixUse(model) as use, counting_flops() as counter:
        state = model.initial_state(SEQUENCES)
        for batch in batches:
            state = model.objective(batch, state).state
    return Trace(PASSES_PER_UPDATE * counter.total / (SEQUENCES * model.seq_len), use.hidden_matrices())

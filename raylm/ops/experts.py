"""The output of a mixture-of-experts layer: for each token, the weighted sum of the experts that it chose.

There are three ways to compute it:
    mix_experts_plain     Masked: every expert runs on every token. The shapes are fixed, but work is wasted.
    mix_experts           Sorted: each expert runs on its own tokens. The host must read how many those are, which is
                          free on a CPU, but stalls a GPU and splits a compiled graph.
    mix_experts_grouped   Sorted, with grouped matrix products, which read those counts on the GPU.

Source: Shazeer et al., "Outrageously Large Neural Networks: The Sparsely-Gated Mixture-of-Experts Layer" (2017).
Experts have no capacity limit here, so no token is dropped.

Shapes, where each token chooses k experts:
    x, result   [tokens, width]
    chosen      [tokens, k], the indices of the experts
    weights     [tokens, k]
    gate_up     [experts, 2 × hidden, width], each SwiGLU expert's gate matrix and then its up matrix
    down        [experts, width, hidden]
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import dispatch, matmul_dtype
from raylm.ops.dispatch import use_fast_path
from raylm.ops.trials import Trial, TrialSetup

Expert = Callable[[Tensor], Tensor]

# The experts to run, by index. If a token chose an expert that is not in the mapping, that choice adds nothing.
Experts = Mapping[int, Expert]

# The limits of the CUDA kernel behind `F.grouped_mm`, which is for bf16 only (see GroupedBlas.cpp and GroupMM.cu in
# PyTorch). On other GPUs and in other types, PyTorch loops over the groups, and stalls the host for every product.
GROUPED_GPU_GENERATIONS = (9, 10)  # Major compute capabilities: H100 and H200, and B200.
GROUPED_MAX_EXPERTS = 1023
GROUPED_SIZE_MULTIPLE = 8  # Each row of a matrix must start at a multiple of 16 bytes.


def mix_experts_plain(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run every expert on every token, with a weight of zero for the tokens that did not choose it."""
    terms = [masked_expert(x, chosen, weights, index, expert) for index, expert in experts.items()]
    return torch.stack(terms).sum(0)


def masked_expert(x: Tensor, chosen: Tensor, weights: Tensor, index: int | Tensor, expert: Expert) -> Tensor:
    """Return one expert's term of the sum. If `index` is a tensor, one compiled graph serves every expert."""
    weight = torch.where(chosen == index, weights, 0).sum(1, keepdim=True)
    return expert(x) * weight


@torch.compiler.disable  # The shapes depend on the data, so each batch would be compiled again.
def mix_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, expert_count: int = 0) -> Tensor:
    """Compute `mix_experts_plain` with the choices sorted by expert, so that each expert runs on its own tokens only.

    An expert that no token chose still runs, on an empty tensor. Its gradient is then zero and not None, so every rank
    updates the same parameters. If `experts` leaves some out, a simulation needs `expert_count`, the number of all.
    """
    if not use_fast_path("mix_experts", x):
        return mix_experts_plain(x, chosen, weights, experts)

    # A choice is an index into the flattened [tokens, k] table.
    flat_chosen = chosen.flatten()
    loads = _read_loads(flat_chosen, expert_count or max(experts) + 1)
    choices_by_expert = flat_chosen.argsort(stable=True).split(loads)
    choices = torch.cat([choices_by_expert[index] for index in experts])
    token_indices = choices // chosen.shape[1]

    inputs = x.index_select(0, token_indices).split([loads[index] for index in experts])
    outputs = torch.cat([expert(tokens) for expert, tokens in zip(experts.values(), inputs, strict=True)])
    weighted = outputs * weights.flatten().index_select(0, choices)[:, None]
    return weighted.new_zeros(x.shape).index_add_(0, token_indices, weighted)


def _read_loads(flat_chosen: Tensor, expert_count: int) -> list[int]:
    """Count the choices of each expert. A simulation has no values to count, so it assumes an even load."""
    if dispatch.is_simulating():
        return [len(part) for part in flat_chosen.tensor_split(expert_count)]
    return torch.bincount(flat_chosen, minlength=expert_count).tolist()


def use_grouped_products(x: Tensor, expert_count: int, hidden: int) -> bool:
    """Say whether to call `mix_experts_grouped` on inputs like `x` [..., width]. Ask this outside compiled code."""
    return (
        matmul_dtype(x) == torch.bfloat16
        and dispatch.gpu_generation(x) in GROUPED_GPU_GENERATIONS
        and expert_count <= GROUPED_MAX_EXPERTS
        and x.shape[-1] % GROUPED_SIZE_MULTIPLE == 0
        and hidden % GROUPED_SIZE_MULTIPLE == 0
        and use_fast_path("grouped_experts", x)
    )


def mix_experts_grouped(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Compute `mix_experts_plain` for all experts with two grouped products. No shape depends on the routing."""
    tokens, k = chosen.shape
    expert_count = len(down)
    expert_indices = torch.arange(expert_count, device=x.device)
    dtype = matmul_dtype(x)  # Autocast does not cover `F.grouped_mm`.

    # There is one row for each choice, and then a row of zeros for each expert. That keeps every group from being
    # empty, since a B200 leaves garbage in an empty group's weight gradient (PyTorch issue 172439).
    rows = F.pad(x.to(dtype).repeat_interleave(k, dim=0), (0, 0, 0, expert_count))
    row_experts = torch.cat([chosen.flatten(), expert_indices])
    order = row_experts.argsort(stable=True)
    group_ends = (row_experts <= expert_indices[:, None]).sum(1, dtype=torch.int32)

    sorted_rows = _move_rows(rows, destinations=order.argsort())
    gate, up = F.grouped_mm(sorted_rows, gate_up.to(dtype).mT, offs=group_ends).chunk(2, dim=1)
    sorted_outputs = F.grouped_mm(F.silu(gate) * up, down.to(dtype).mT, offs=group_ends)
    outputs = _move_rows(sorted_outputs, destinations=order)[: tokens * k]
    return (outputs.unflatten(0, (tokens, k)) * weights[:, :, None]).sum(1)


def _move_rows(rows: Tensor, destinations: Tensor) -> Tensor:
    """Permute the rows. Unlike indexing, this needs no atomic additions in the backward pass."""
    return torch.empty_like(rows).index_copy_(0, destinations, rows)


def trial(setup: TrialSetup) -> Trial:
    return _trial_of(partial(_mix_stacked, mix_experts), setup)


def grouped_trial(setup: TrialSetup) -> Trial:
    return _trial_of(mix_experts_grouped, setup)


def _trial_of(fast: Callable[..., Tensor], setup: TrialSetup) -> Trial:
    tokens, width, hidden = setup.size(small=(99, 64, 32), cpu=(2048, 128, 64), gpu=(16384, 1024, 1024))
    expert_count = 6
    x = setup.randn(tokens, width)
    scores = setup.randn(tokens, expert_count).sigmoid()
    scores[:, 1] = 0  # No token chooses this expert, so its gradient must be zero.
    weights, chosen = scores.topk(2)
    gate_up = setup.randn(expert_count, 2 * hidden, width) / width**0.5
    down = setup.randn(expert_count, width, hidden) / hidden**0.5
    return Trial(
        fast=fast,
        twin=partial(_mix_stacked, mix_experts_plain),
        inputs=(x, chosen, weights, gate_up, down),
        shape=f"{tokens} tokens × {width}, 2 of {expert_count} experts of {hidden}",
    )


def _mix_stacked(
    mix: Callable[..., Tensor], x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Call `mix_experts` or its twin with the arguments of `mix_experts_grouped`."""
    experts = [partial(_swiglu, *matrices) for matrices in zip(gate_up, down, strict=True)]
    return mix(x, chosen, weights, dict(enumerate(experts)))


def _swiglu(gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    gate, up = F.linear(x, gate_up).chunk(2, dim=1)
    return F.linear(F.silu(gate) * up, down)

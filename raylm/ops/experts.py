"""The output of a mixture-of-experts layer: for each token, the weighted sum of the experts that it chose.

Source: Shazeer et al., "Outrageously Large Neural Networks: The Sparsely-Gated Mixture-of-Experts Layer" (2017).
Experts have no capacity limit here, so no token is dropped.

Shapes, where each token chooses k experts:
    x, result   [tokens, width]
    chosen      [tokens, k], the indices of the experts
    weights     [tokens, k]
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from raylm.ops.dispatch import use_fast_path

# The experts to run, by index. If a token chose an expert that is not in the mapping, that choice adds nothing.
Experts = Mapping[int, Callable[[Tensor], Tensor]]


def mix_experts_plain(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run every expert on every token, with a weight of zero for the tokens that did not choose it."""
    terms = []
    for index, expert in experts.items():
        weight = torch.where(chosen == index, weights, 0).sum(1, keepdim=True)
        terms.append(expert(x) * weight)
    return torch.stack(terms).sum(0)


@torch.compiler.disable  # The shapes depend on the data, so each batch would be compiled again.
def mix_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Compute `mix_experts_plain` with the choices sorted by expert, so that each expert runs on its own tokens only.

    An expert that no token chose still runs, on an empty tensor. Its gradient is then zero and not None, so every rank
    updates the same parameters.
    """
    if not use_fast_path("mix_experts", x):
        return mix_experts_plain(x, chosen, weights, experts)

    # A choice is an index into the flattened [tokens, k] table.
    flat_chosen = chosen.flatten()
    loads = torch.bincount(flat_chosen, minlength=max(experts) + 1).tolist()
    choices_by_expert = flat_chosen.argsort(stable=True).split(loads)
    choices = torch.cat([choices_by_expert[index] for index in experts])
    token_indices = choices // chosen.shape[1]

    inputs = x.index_select(0, token_indices).split([loads[index] for index in experts])
    outputs = torch.cat([expert(tokens) for expert, tokens in zip(experts.values(), inputs, strict=True)])
    weighted = outputs * weights.flatten().index_select(0, choices)[:, None]
    return weighted.new_zeros(x.shape).index_add_(0, token_indices, weighted)

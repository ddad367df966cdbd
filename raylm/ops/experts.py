"""Sending tokens to the experts that they chose."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Experts = Mapping[int, Callable[[Tensor], Tensor]]  # Those that take part, by their index.


def mix_experts_plain(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """x is [tokens, width]; `chosen` and `weights` are [tokens, k]. Every expert sees every token."""
    terms = [expert(x) * (weights * (chosen == index)).sum(1, keepdim=True) for index, expert in experts.items()]
    return torch.stack(terms).sum(0)


@torch.compiler.disable  # The shapes depend on the data.
def mix_experts(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """`mix_experts_plain` with the choices sorted by expert, so that each sees its own tokens only.

    An expert without tokens still runs, on none: its gradient is then zero rather than absent, on every worker alike.
    """
    by_expert = chosen.flatten().argsort(stable=True)
    loads = torch.bincount(chosen.flatten(), minlength=max(experts) + 1).tolist()
    parts = by_expert.split(loads)
    choices = torch.cat([parts[index] for index in experts])
    tokens = choices // chosen.shape[1]
    inputs = x.index_select(0, tokens).split([loads[index] for index in experts])
    outputs = torch.cat([expert(part) for expert, part in zip(experts.values(), inputs, strict=True)])
    outputs = outputs * weights.flatten().index_select(0, choices)[:, None]
    return outputs.new_zeros(x.shape).index_add_(0, tokens, outputs)

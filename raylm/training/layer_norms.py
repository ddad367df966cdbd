"""The L2 norms of each layer's weights and gradient, which `train.log_layer_norms` adds to the metrics log."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from raylm.training.sharded import local


class LayerNorms:
    """A layer is an entry of a list of modules, such as `blocks.3`, or else a module that has parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.layers: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            self.layers[_layer_of(name)].append(parameter)

    @torch.no_grad()
    def measure(self, loss_scale: float) -> Tensor:
        """Return the norms of this rank's weights and gradients, [layers, 2]. A frozen layer's gradient is 0."""
        norms = []
        for parameters in self.layers.values():
            weight_norm = _norm(list(parameters))
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            grad_norm = _norm(gradients) / loss_scale if gradients else torch.zeros_like(weight_norm)
            norms += [weight_norm, grad_norm]
        return torch.stack(norms).view(-1, 2)

    def as_metrics(self, norms: Tensor) -> dict[str, float]:
        metrics = {}
        for layer, (weight_norm, grad_norm) in zip(self.layers, norms.tolist(), strict=True):
            metrics[f"layers/{layer}/weight_norm"] = weight_norm
            metrics[f"layers/{layer}/grad_norm"] = grad_norm
        return metrics


def _layer_of(parameter_name: str) -> str:
    parts = parameter_name.split(".")
    for position, part in enumerate(parts):
        if part.isdigit():
            return ".".join(parts[: position + 1])
    return ".".join(parts[:-1]) or parameter_name


def _norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors])))

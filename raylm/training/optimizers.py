"""A family's parameter groups under the optimizer that the settings name."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raylm.models.family import Family
from raylm.ops.orthogonalize import orthogonalize
from raylm.settings.config import OptimSettings

STACK_ELEMENTS = 1 << 26  # Muon treats matrices of one shape together, up to this much memory.


class Assignment(NamedTuple):
    name: str
    optimizer: str
    parameters: list[nn.Parameter]
    lr: float
    weight_decay: float


def assign_parameters(model: Family, optim: OptimSettings) -> list[Assignment]:
    """The family's groups, parted further where Muon or the embeddings' rate applies to some of a group."""
    hidden = set(model.hidden_matrices() if optim.name == "muon" else [])
    tables = set(model.input_tables() if optim.embedding_lr_scale != 1 else [])
    usual = "adamw" if optim.name == "muon" else optim.name
    assignments = []
    for group in model.parameter_groups():
        kinds = [
            (" matrices", "muon", optim.muon_lr_scale, [p for p in group.parameters if p in hidden]),
            (" embeddings", usual, optim.embedding_lr_scale, [p for p in group.parameters if p in tables]),
            ("", usual, 1.0, [p for p in group.parameters if p not in hidden and p not in tables]),
        ]
        for suffix, optimizer, scale, parameters in kinds:
            if parameters:
                lr, decay = optim.lr * group.lr_scale * scale, optim.weight_decay * group.decay_scale
                assignments.append(Assignment(group.name + suffix, optimizer, parameters, lr, decay))
    return assignments


class Optimizer:
    def __init__(self, model: Family, optim: OptimSettings) -> None:
        groups = defaultdict(list)
        for it in assign_parameters(model, optim):
            groups[it.optimizer].append({"params": it.parameters, "peak": it.lr, "weight_decay": it.weight_decay})
        self.parts = {name: _build(name, listed, optim) for name, listed in groups.items()}

    def set_lr_scale(self, scale: float) -> None:
        for part in self.parts.values():
            for group in part.param_groups:
                group["lr"] = group["peak"] * scale

    def step(self) -> None:
        for part in self.parts.values():
            part.step()

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """By parameter name and without rates, so that a branch may group and schedule as it likes."""
        names = {parameter: name for name, parameter in model.named_parameters()}
        saved: dict[str, Any] = {}
        for part in self.parts.values():
            parameters = _parameters(part)
            saved |= {names[parameters[index]]: state for index, state in part.state_dict()["state"].items()}
        return saved

    def load_state_dict(self, model: nn.Module, saved: dict[str, Any]) -> None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        for part in self.parts.values():
            state = {index: saved[names[p]] for index, p in enumerate(_parameters(part)) if names[p] in saved}
            part.load_state_dict(part.state_dict() | {"state": state})


def _parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _build(name: str, groups: list[dict[str, Any]], optim: OptimSettings) -> torch.optim.Optimizer:
    if name == "muon":
        return Muon(groups, optim.lr, optim.momentum)
    if name == "sgd":
        return torch.optim.SGD(groups, optim.lr, optim.momentum)
    if name == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, optim.lr, optim.betas, optim.eps)
    return torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised.

    torch's own takes one matrix at a time, and always in bfloat16, which many CPUs multiply 15 to 40 times slower.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, alike in by_shape.items():
                count = max(1, STACK_ELEMENTS // shape.numel())
                for start in range(0, len(alike), count):
                    self._step_stack(alike[start : start + count], group)

    def _step_stack(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients: list[Any] = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        updates = orthogonalize(torch.stack(torch._foreach_lerp(gradients, momenta, group["momentum"])))
        rows, columns = matrices[0].shape
        if group["weight_decay"]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, updates.unbind(), alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

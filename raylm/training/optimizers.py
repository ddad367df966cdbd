"""Assigning a model's parameters to optimizers, and stepping and saving those optimizers as one.

To add an optimizer, add its name to `OptimSettings.name` and an entry to `OPTIMIZERS` below.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raylm.models.family import Family
from raylm.settings.config import OptimSettings
from raylm.training.distributed import ProcessGroup
from raylm.training.muon import Muon

ParamGroups = list[dict[str, Any]]


def _build_adamw(groups: ParamGroups, optim: OptimSettings, process_group: ProcessGroup) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps, fused=True)


def _build_adamw8bit(groups: ParamGroups, optim: OptimSettings, process_group: ProcessGroup) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps)


def _build_muon(groups: ParamGroups, optim: OptimSettings, process_group: ProcessGroup) -> torch.optim.Optimizer:
    return Muon(groups, lr=optim.lr, momentum=optim.momentum, process_group=process_group)


def _build_sgd(groups: ParamGroups, optim: OptimSettings, process_group: ProcessGroup) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, lr=optim.lr, momentum=optim.momentum)


class OptimizerKind(NamedTuple):
    build: Callable[[ParamGroups, OptimSettings, ProcessGroup], torch.optim.Optimizer]
    state_bytes: int  # The optimizer's state for each float32 parameter. `raylm plan` estimates memory from it.


OPTIMIZERS = {
    "adamw": OptimizerKind(_build_adamw, state_bytes=8),
    "adamw8bit": OptimizerKind(_build_adamw8bit, state_bytes=2),
    "muon": OptimizerKind(_build_muon, state_bytes=4),
    "sgd": OptimizerKind(_build_sgd, state_bytes=4),
}


class Assignment(NamedTuple):
    """Parameters with the optimizer, peak learning rate and weight decay that train them."""

    name: str
    optimizer: str
    parameters: list[nn.Parameter]
    lr: float
    weight_decay: float


def assign_parameters(
    model: Family, optim: OptimSettings, muon_matrices: set[Tensor] | None = None
) -> list[Assignment]:
    """Split each of the family's parameter groups into Muon's matrices, the embedding tables and the rest."""
    uses_muon = optim.name == "muon"
    if muon_matrices is None:
        muon_matrices = set(model.hidden_matrices()) if uses_muon else set()
    embeddings = set(model.input_tables()) if optim.embedding_lr_scale != 1 else set()
    # Muon only trains hidden matrices. It leaves all other parameters to AdamW.
    default_optimizer = "adamw" if uses_muon else optim.name

    assignments = []
    for group in model.parameter_groups():
        lr = optim.lr * group.lr_scale
        weight_decay = optim.weight_decay * group.decay_scale
        matrices = [parameter for parameter in group.parameters if parameter in muon_matrices]
        tables = [parameter for parameter in group.parameters if parameter in embeddings]
        taken = {*matrices, *tables}
        rest = [parameter for parameter in group.parameters if parameter not in taken]
        table_lr = lr * optim.embedding_lr_scale
        assignments += [
            Assignment(f"{group.name} matrices", "muon", matrices, lr * optim.muon_lr_scale, weight_decay),
            Assignment(f"{group.name} embeddings", default_optimizer, tables, table_lr, weight_decay),
            Assignment(group.name, default_optimizer, rest, lr, weight_decay),
        ]
    return [assignment for assignment in assignments if assignment.parameters]


class Optimizer:
    """All torch optimizers of one model, such as Muon and AdamW, behind one `step`."""

    def __init__(self, model: Family, optim: OptimSettings, process_group: ProcessGroup) -> None:
        self._optim = optim
        self._process_group = process_group
        self._build(assign_parameters(model, optim))

    def _build(self, assignments: list[Assignment]) -> None:
        groups_by_optimizer = defaultdict(list)
        for assignment in assignments:
            group = {"params": assignment.parameters, "peak_lr": assignment.lr, "weight_decay": assignment.weight_decay}
            groups_by_optimizer[assignment.optimizer].append(group)
        self.optimizers = [
            OPTIMIZERS[name].build(groups, self._optim, self._process_group)
            for name, groups in groups_by_optimizer.items()
        ]

    def set_lr_scale(self, scale: float) -> None:
        """Set each group's learning rate to this fraction of its peak."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * scale

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Each parameter's optimizer state, by the parameter's name.

        Groups and learning rates are left out, so a run that branches off with `train.resume_from` may change them.
        """
        state_by_name = {}
        for optimizer in self.optimizers:
            names = _parameter_names(optimizer, model)
            for index, state in optimizer.state_dict()["state"].items():
                state_by_name[names[index]] = state
        return state_by_name

    def load_state_dict(self, model: Family, state_by_name: dict[str, Any]) -> None:
        if self._optim.name == "muon":
            self._keep_stored_assignment(model, state_by_name)
        for optimizer in self.optimizers:
            names = _parameter_names(optimizer, model)
            # A parameter that has been frozen so far has no state yet.
            state = {index: state_by_name[name] for index, name in enumerate(names) if name in state_by_name}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _keep_stored_assignment(self, model: Family, state_by_name: dict[str, Any]) -> None:
        """A parameter stays with the optimizer that has trained it so far.

        The first release gave Muon only the `nn.Linear` weights of a user's family, and its runs go on as they began.
        """
        assigned = set(model.hidden_matrices())
        stored: set[Tensor] = {
            parameter
            for name, parameter in model.named_parameters()
            if ("momentum" in state_by_name[name] if state_by_name.get(name) else parameter in assigned)
        }
        if stored != assigned:
            self._build(assign_parameters(model, self._optim, stored))


def _parameter_names(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[str]:
    """The names of an optimizer's parameters, in the order in which its state dict numbers them."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    return [name_of[parameter] for group in optimizer.param_groups for parameter in group["params"]]

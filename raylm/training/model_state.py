"""Running a model for a test, and then putting back all that this changed."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from raylm.training import hardware
from raylm.training.sharded import local

# Torch's own bookkeeping, which FSDP rearranges in every pass.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training", "_buffers"}


class ModelState:
    """What a forward pass may change, apart from the weights.

    That is the buffers, such as BatchNorm's statistics, the modules' attributes, such as a carried state or a count of
    calls, and the states of random generators.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._attributes = {module: _attributes_of(module) for module in model.modules()}
        values = [value for attributes in self._attributes.values() for value in attributes.values()]
        self._containers = [(value, copy.copy(value)) for value in values if isinstance(value, list | dict)]

        loose_tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in [*model.buffers(), *loose_tensors]]

        generators = [value for value in values if isinstance(value, torch.Generator)]
        generators += [torch.default_generator, hardware.default_generator(device)]
        self._generators = [(generator, generator.get_state()) for generator in generators]
        numpy_generators = [value.bit_generator for value in values if isinstance(value, np.random.Generator)]
        self._numpy_generators = [(generator, generator.state) for generator in numpy_generators]
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state()

    @torch.no_grad()
    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            for name in _attributes_of(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)
        for tensor, values in self._tensors:
            # An expanded tensor cannot be written to, and need not be. A sparse one cannot be compared.
            if tensor.layout != torch.strided or not torch.equal(tensor, values):
                tensor.copy_(values)

        for generator, state in self._generators:
            generator.set_state(state)
        for numpy_generator, numpy_state in self._numpy_generators:
            numpy_generator.state = numpy_state
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCH_ATTRIBUTES}


@contextmanager
def restoring(model: nn.Module, device: torch.device) -> Iterator[ModelState]:
    """A block after which the model is as it was before, weights included. Their copy is kept on the CPU."""
    state = ModelState(model, device)
    weights = [(parameter, local(parameter).detach().to("cpu", copy=True)) for parameter in model.parameters()]
    try:
        yield state
    finally:
        with torch.no_grad():
            for parameter, values in weights:
                local(parameter).copy_(values)
        state.restore()

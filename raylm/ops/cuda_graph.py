"""Replaying a function's GPU kernels as one CUDA graph, for work that consists of very many small kernels.

The function takes hashable options and tensors, and returns a list of tensors. It must not use autograd, read a value
on the host or draw random numbers. Its twin is the function itself, with which each new graph is compared.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from raylm.ops.dispatch import give_notice, is_simulating
from raylm.ops.trials import TOLERANCES, Trial, TrialSetup, describe_exception, relative_error

Function = Callable[..., list[Tensor]]

MAX_GRAPHS = 16  # Each keeps its memory. A run needs one for each pass and each shape of a micro-batch.
TOLERANCE = TOLERANCES[torch.bfloat16]  # The function may compute in any precision, and this is the lowest.


def replay(function: Function, options: Hashable, *tensors: Tensor) -> list[Tensor]:
    """Return `function(options, *tensors)`. The first call with these options and shapes captures the graph."""
    if is_simulating():
        return function(options, *tensors)
    return _replayer_for(function, options, _signature(tensors)).run(tensors)


def _signature(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


class _Replayer:
    """Captures a graph at its first call, and compares it with the function on those inputs.

    The trial below shows only that graphs work on this device. This shows that the function at hand can be captured.
    """

    def __init__(self, function: Function, options: Hashable, signature: tuple[Any, ...]) -> None:
        self.twin = partial(function, options)
        self.capture = partial(_Graph, function, options, signature)
        self.graph: _Graph | None = None
        self.is_tried = False

    def run(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        if not self.is_tried:
            self.is_tried = True
            failure = self._try_graph(tensors)
            if failure:
                give_notice("cuda_graph", failure)
        return self.graph.run(tensors) if self.graph else self.twin(*tensors)

    def _try_graph(self, tensors: tuple[Tensor, ...]) -> str | None:
        """Keep the graph if it works, and otherwise return the reason."""
        try:
            graph = self.capture()
            found = graph.run(tensors)
        except RuntimeError as error:
            return describe_exception(error)

        # On the graph's own inputs, the twin runs the same kernels. Other rounding could flip a spike.
        expected = self.twin(*graph.inputs)
        # In fp16, the first gradients may overflow in both.
        pairs = zip(found, expected, strict=True)
        errors = (relative_error(ours.nan_to_num(), theirs.nan_to_num()) for ours, theirs in pairs)
        if not all(error <= TOLERANCE for error in errors):
            return "its replay differs from a plain call"
        self.graph = graph
        return None


class _Graph:
    """A graph works on fixed addresses, so inputs are copied in and outputs are copied out."""

    def __init__(self, function: Function, options: Hashable, signature: tuple[Any, ...]) -> None:
        self.inputs = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in signature]
        self.graph = torch.cuda.CUDAGraph()

        # Compiling and cuBLAS's first allocations cannot be captured, so one call on the same stream comes first.
        stream = torch.cuda.Stream(self.inputs[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(options, *self.inputs)
        torch.cuda.current_stream().wait_stream(stream)

        # Other threads use the GPU meanwhile, to load batches and to watch collectives. "thread_local" allows that.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = function(options, *self.inputs)

    def run(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        torch._foreach_copy_(self.inputs, list(tensors))
        self.graph.replay()
        return [output.clone() for output in self.outputs]


_replayer_for = lru_cache(maxsize=MAX_GRAPHS)(_Replayer)


def _recurrence(steps: int, state: Tensor, weight: Tensor) -> list[Tensor]:
    with torch.autocast(state.device.type, enabled=False):
        for _ in range(steps):
            state = (state @ weight).tanh() + state / 2
    return [state]


def trial(setup: TrialSetup) -> Trial:
    steps, width = setup.size(small=(4, 32), cpu=(128, 64), gpu=(128, 64))
    inputs = (setup.randn(16, width), setup.randn(width, width) / width)
    graph = _Graph(_recurrence, steps, _signature(inputs))

    def twice(call: Function, state: Tensor, weight: Tensor) -> list[Tensor]:
        """The second call must see its new input, and must leave the first call's output alone."""
        return call(state, weight) + call(-2 * state, weight)

    return Trial(
        fast=partial(twice, lambda *tensors: graph.run(tensors)),
        twin=partial(twice, partial(_recurrence, steps)),
        inputs=inputs,
        shape=f"{steps} steps of 16 × {width}",
        has_gradients=False,
    )

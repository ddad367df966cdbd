"""Replaying a function's GPU kernels as one CUDA graph, for work that consists of very many small kernels.

The function takes hashable options and tensors, and returns a list of tensors. It must not use autograd, read a value
on the host or draw random numbers. Its twin is the function itself.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from raylm.ops.dispatch import is_simulating
from raylm.ops.trials import Trial, TrialSetup

Function = Callable[..., list[Tensor]]

MAX_GRAPHS = 16  # Each keeps its memory. A run needs one for each pass and each shape of a micro-batch.


def replay(function: Function, options: Hashable, *tensors: Tensor) -> list[Tensor]:
    """Return `function(options, *tensors)`. The first call with these options and shapes captures the graph."""
    if is_simulating():
        return function(options, *tensors)
    signature = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
    return _graph_for(function, options, signature).run(tensors)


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


_graph_for = lru_cache(maxsize=MAX_GRAPHS)(_Graph)


def _recurrence(steps: int, state: Tensor, weight: Tensor) -> list[Tensor]:
    with torch.autocast(state.device.type, enabled=False):
        for _ in range(steps):
            state = (state @ weight).tanh() + state / 2
    return [state]


def trial(setup: TrialSetup) -> Trial:
    steps, width = setup.size(small=(4, 32), cpu=(128, 64), gpu=(128, 64))
    inputs = (setup.randn(16, width), setup.randn(width, width) / width)

    def twice(call: Callable[..., list[Tensor]], state: Tensor, weight: Tensor) -> list[Tensor]:
        """The second call must see its new input, and must leave the first call's output alone."""
        return call(steps, state, weight) + call(steps, -2 * state, weight)

    return Trial(
        fast=lambda *inputs: twice(lambda *arguments: replay(_recurrence, *arguments), *inputs),
        twin=lambda *inputs: twice(_recurrence, *inputs),
        inputs=inputs,
        shape=f"{steps} steps of 16 × {width}",
        has_gradients=False,
    )

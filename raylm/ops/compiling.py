"""The one call to `torch.compile`, and the trial which shows that compiling works on a device.

Compiling needs a C++ compiler on a CPU, and Triton and a C compiler on a GPU. A cluster's image may lack them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops.trials import Trial, TrialSetup


def compile_function(function: Callable[..., Any], *, dynamic: bool | None = None) -> Callable[..., Any]:
    """Compile a function. `dynamic` is `torch.compile`'s argument."""
    compiled = torch.compile(function, dynamic=dynamic)

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Under DDP, the compiler cuts a graph at each gradient bucket so that communication can overlap with it.
        # raylm compiles one block at a time, which overlaps already, so the cuts would only prevent fusion.
        with torch._dynamo.config.patch(optimize_ddp=False):
            return compiled(*arguments, **keywords)

    return call


def _small_mlp(x: Tensor, weight: Tensor) -> Tensor:
    return F.silu(F.linear(x, weight)) * x


def trial(setup: TrialSetup) -> Trial:
    tokens, width = setup.size(small=(64, 64), cpu=(1024, 128), gpu=(16384, 768))
    inputs = (setup.randn(tokens, width), setup.randn(width, width) / width**0.5)
    return Trial(compile_function(_small_mlp, dynamic=False), _small_mlp, inputs, f"{tokens} tokens × {width}")

"""The one call to `torch.compile`, and the trial which shows that compiling works on a device.

Compiling needs a C++ compiler on a CPU, and Triton and a C compiler on a GPU. A cluster's image may lack them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch import config as functorch_config

from raylm.ops import onednn
from raylm.ops.trials import Trial, TrialSetup


def compile_function(
    function: Callable[..., Any], *, dynamic: bool | None = None, with_onednn: bool = False
) -> Callable[..., Any]:
    """Compile a function. `dynamic` is `torch.compile`'s argument, and `raylm.ops.onednn` explains `with_onednn`."""
    compiled = torch.compile(function, dynamic=dynamic, options=_onednn_options() if with_onednn else None)

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Under DDP, the compiler cuts a graph at each gradient bucket so that communication can overlap with it.
        # raylm compiles one block at a time, which overlaps already, so the cuts would only prevent fusion.
        without_cuts = torch._dynamo.config.patch(optimize_ddp=False)
        # Saving a graph to the autograd cache reads freed memory if the graph returns a view of a batched product, and
        # so crashes now and then (`_unsafe_view_ViewMeta` in torch 2.13). Compiled kernels have a cache of their own.
        without_autograd_cache = functorch_config.patch(enable_autograd_cache=False)
        with without_cuts, without_autograd_cache:
            return compiled(*arguments, **keywords)

    return call


@cache
def _onednn_options() -> dict[str, Any]:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files  # Importing it takes seconds.

    class OneDNNProducts(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            onednn.replace_products(graph)

        def uuid(self) -> bytes:  # This is part of the key in the compiler's cache.
            return get_hash_for_files((onednn.__file__,))

    return {"post_grad_custom_post_pass": OneDNNProducts()}


def _small_mlp(x: Tensor, weight: Tensor) -> Tensor:
    return F.silu(F.linear(x, weight)) * x


def trial(setup: TrialSetup) -> Trial:
    tokens, width = setup.size(small=(64, 64), cpu=(1024, 128), gpu=(16384, 768))
    inputs = (setup.randn(tokens, width), setup.randn(width, width) / width**0.5)
    return Trial(compile_function(_small_mlp, dynamic=False), _small_mlp, inputs, f"{tokens} tokens × {width}")

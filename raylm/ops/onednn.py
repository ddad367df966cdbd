"""A float32 matrix product through oneDNN, the library that torch's compiler uses for inference on x86 CPUs.

Torch's usual product goes through MKL, which on AMD CPUs reaches about half of oneDNN's speed. oneDNN builds a kernel
for each new shape, so only compiled runs use it. The loss calls it, and the compiler puts it in place of the products
in a block's forward and backward passes. Its twin is `F.linear`.

Shapes: x is [tokens, in], weight is [out, in], bias is [out], and the result is [tokens, out].
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops.trials import Trial, TrialSetup


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# Torch has oneDNN's product as an op already, but its compiler accepts that one only with frozen weights.
@torch.library.custom_op("raylm::onednn_mm", mutates_args=())
def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, right.T)


@_onednn_mm.register_fake
def _empty_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def replace_products(graph: torch.fx.Graph) -> None:
    """A pass for the compiler, which sends each float32 product of two matrices on a CPU through oneDNN."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
        result = node.meta["val"]
        if result.is_cpu and result.dtype == torch.float32:
            node.target = torch.ops.raylm.onednn_mm.default


def trial(setup: TrialSetup) -> Trial:
    tokens, width, vocab_size = setup.size(small=(16, 64, 1001), cpu=(256, 256, 8192), gpu=(256, 256, 8192))
    inputs = (setup.randn(tokens, width), setup.randn(vocab_size, width), setup.randn(vocab_size))

    def both_products(linear: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        logits = linear(x, weight, bias)
        return logits, linear(logits, weight.T)

    fast = partial(both_products, onednn_linear)
    twin = partial(both_products, F.linear)
    return Trial(fast, twin, inputs, f"{tokens} tokens × {width}, {vocab_size} ids", has_gradients=False)

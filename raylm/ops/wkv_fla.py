"""RWKV-7's recurrence through the Triton kernel of flash-linear-attention, which the extra `fla` installs.

`raylm.ops.wkv` has the recurrence, its shapes, this path's twin and its trial.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raylm.ops import matmul_dtype, upcast
from raylm.ops.dispatch import is_simulating

# Triton compiles another kernel for each head size, and the trial proves only this one. All official models have it.
HEAD_SIZE = 64
# At its end, the kernel's backward pass holds about as much as this many float32 inputs. This is read from the
# allocations in `ChunkDPLRDeltaRuleFunction.backward` of fla-core 0.6.2.
BACKWARD_WORKSPACE = 20


def wkv_fla(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `wkv_plain` with products in autocast's precision. The decay and the state stay in float32."""
    batch, _, heads, head_size = r.shape
    dtype = matmul_dtype(r)
    r, k, v, a, b = (tensor.to(dtype) for tensor in (r, k, v, a, b))
    log_decay = upcast(log_decay)
    if state is None:
        # Without a state, Triton would compile other kernels than those that the trial has run.
        state = log_decay.new_zeros(batch, heads, head_size, head_size)

    # The library's state is the transpose of ours: its rows are key channels.
    initial_state = upcast(state).mT.contiguous()
    if is_simulating():
        y, final_state = _SimulatedKernel.apply(r, log_decay, k, v, a, b, initial_state)
    else:
        # The options `safe_gate` and `lower_bound` are left off. They invert a triangular matrix by a power series in
        # float16, which can be wrong by a tenth when a key repeats at a high write rate, as in a run of equal tokens.
        y, final_state = _import_kernel()(
            r=r,
            w=log_decay,
            k=k,
            v=v,
            a=a,
            b=b,
            scale=1.0,
            initial_state=initial_state,
            output_final_state=True,
        )
    return y, final_state.mT


def _import_kernel() -> Callable[..., tuple[Tensor, Tensor]]:
    from fla.ops.rwkv7 import chunk_rwkv7  # The library is optional, and takes seconds to import.

    return chunk_rwkv7


class _SimulatedKernel(torch.autograd.Function):
    """Takes the kernel's place on fake tensors. It computes nothing, but needs the same memory."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        r, *_, state = inputs
        return torch.empty_like(r), torch.empty_like(state)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, _grad_state: Tensor) -> tuple[Tensor, ...]:
        _workspace = grad_y.new_empty(BACKWARD_WORKSPACE, *grad_y.shape, dtype=torch.float32)
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors)

"""Attention in which the value heads are smaller than the query and key heads, as in latent attention.

FlashAttention needs one head size for all three, on a CPU as on a GPU, so the values are padded with zeros for it. The
kernels of cuDNN and of memory-efficient attention take unequal sizes. For them, padding only adds work, and on a B200
it rules out cuDNN, which takes queries of 192 only with values of 128. See sdp_utils.cpp in PyTorch.
"""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from raylm.ops import dispatch, matmul_dtype
from raylm.ops.trials import Trial, TrialSetup

PROBE_LENGTH = 128  # Any length will do at which every kernel applies.


def pad_values(v: Tensor, qk_size: int) -> Tensor:
    """Pad v [..., value_size] with zeros to the queries' head size. The attention's result then ends in zeros too."""
    missing = qk_size - v.shape[-1]
    return F.pad(v, (0, missing)) if missing > 0 else v


def should_pad_values(like: Tensor, qk_size: int, value_size: int) -> bool:
    """Say whether attention on this tensor's device is better with `pad_values`. Ask this outside compiled code."""
    if value_size >= qk_size:
        return False
    # A simulation pads too, or its CPU tensors would take the unfused kernel, which stores every attention score.
    if dispatch.is_simulating() or dispatch.gpu_generation(like) is None:
        return True
    if _padding_gains_a_kernel(like.device, matmul_dtype(like), qk_size, value_size):
        return True
    return not dispatch.use_fast_path("unpadded_values", like)


@cache
def _padding_gains_a_kernel(device: torch.device, dtype: torch.dtype, qk_size: int, value_size: int) -> bool:
    """Ask PyTorch which kernels it would choose, since that depends on the GPU and on the version of cuDNN."""
    qk = torch.empty(1, 1, PROBE_LENGTH, qk_size, device=device, dtype=dtype)
    v = torch.empty(1, 1, PROBE_LENGTH, value_size, device=device, dtype=dtype)
    unpadded_kernel = torch._fused_sdp_choice(qk, qk, v, is_causal=True)
    padded_kernel = torch._fused_sdp_choice(qk, qk, qk, is_causal=True)
    return unpadded_kernel not in (padded_kernel, SDPBackend.CUDNN_ATTENTION.value)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, *, pad: bool) -> Tensor:
    """All tensors are [batch, length, heads, head size]."""
    value_size = v.shape[-1]
    if pad:
        v = pad_values(v, q.shape[-1])
    attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
    return attended.transpose(1, 2)[..., :value_size]


def trial(setup: TrialSetup) -> Trial:
    batch, length, heads = setup.size(small=(2, 128, 2), cpu=(2, 256, 4), gpu=(4, 2048, 12))
    qk_size = 192
    value_size = 128
    return Trial(
        fast=partial(_causal_attention, pad=False),
        twin=partial(_causal_attention, pad=True),
        inputs=tuple(setup.randn(batch, length, heads, size) for size in (qk_size, qk_size, value_size)),
        shape=f"{batch} × {length} tokens, {heads} heads of {qk_size} and {value_size}",
    )

"""The cross-entropy loss, and a fast path that fuses it with the output projection (the model's head).

The logits are usually the largest tensor in a training step. `head_loss` computes them for one chunk of tokens at a
time, so they never all exist at once. Losses are sums and not means: the training loop divides by the number of
targets on all ranks.

Two options change the objective:
    cap       Soft-caps the logits as cap·tanh(logits / cap), as in Gemma 2.
    penalty   Adds penalty / 2 times the square of each position's largest logit. This is RWKV's "L2Wrap".

Shapes:
    features  [..., width]
    weight    [vocab_size, width]
    logits    [..., vocab_size]
    targets   [...], token ids or IGNORED
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import dispatch, full_precision, matmul_dtype, upcast
from raylm.ops.dispatch import use_fast_path

IGNORED = -1  # The target at a position that does not count towards the loss, such as padding.
CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**28, "other": 2**24}
MIN_CHUNK_TOKENS = 128  # However large the vocabulary is, a chunk must make an efficient matrix product.


def tokens_per_chunk(vocab_size: int, device: torch.device) -> int:
    """Return how many tokens' logits to compute at a time on this device."""
    return max(MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["other"]) // vocab_size)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Squash the logits smoothly into (−cap, cap). Without a cap, return them unchanged."""
    if not cap:
        return logits
    return cap * torch.tanh(upcast(logits) / cap)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy in nats, summed over all targets that are not IGNORED."""
    return F.cross_entropy(upcast(logits).flatten(0, -2), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def head_loss_plain(
    features: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None, penalty: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return two sums over the targets: the objective to minimise, and the cross-entropy alone, detached.

    The two differ only by the penalty.
    """
    logits = soft_cap(upcast(F.linear(features, weight)), cap)
    loss = cross_entropy(logits, targets)
    largest = torch.where(targets != IGNORED, logits.max(-1).values, 0)
    objective = loss + penalty / 2 * largest.square().sum()
    return objective, loss.detach()


def head_loss(
    features: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None, penalty: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Compute `head_loss_plain` one chunk of tokens at a time."""
    if not use_fast_path("head_loss", features):
        return head_loss_plain(features, weight, targets, cap, penalty)

    dtype = matmul_dtype(features)
    features = features.flatten(0, -2)
    targets = targets.flatten()
    if dispatch.can_read_values(targets):
        is_counted = targets != IGNORED
        if not is_counted.all():
            features = features[is_counted]
            targets = targets[is_counted]

    with full_precision(features):
        return _HeadLoss.apply(features, weight, targets, cap, penalty, dtype)


class _HeadLoss(torch.autograd.Function):
    """The forward pass computes each chunk's gradients while it has the logits. The backward pass only scales them.

    Matrix products run in `dtype`, and everything else in at least float32.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, cap: float, penalty: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        cast_weight = weight.to(dtype)
        masks = (targets != IGNORED).to(weight.dtype)[:, None]  # 1 where the target counts, and 0 elsewhere.
        targets = targets.clamp(min=0)[:, None]  # Ignored targets need a valid index too.

        loss = weight.new_zeros(())
        largest_squared = weight.new_zeros(())
        grad_features = torch.empty_like(features)
        grad_weight = torch.zeros_like(weight)

        chunk_size = tokens_per_chunk(len(weight), weight.device)
        for start in range(0, len(features), chunk_size):
            chunk = slice(start, start + chunk_size)
            inputs = features[chunk].to(dtype)
            target = targets[chunk]
            mask = masks[chunk]

            logits = upcast(inputs @ cast_weight.T)
            if cap:
                logits.div_(cap).tanh_().mul_(cap)
            log_probs = logits.log_softmax(-1)
            loss -= (log_probs.gather(1, target) * mask).sum()

            # The cross-entropy's gradient is softmax(logits) − one_hot(target).
            grad_logits = log_probs.exp_().scatter_add_(1, target, -mask)
            if penalty:
                largest, largest_index = _largest_logit(logits)
                largest_squared += (largest.square() * mask).sum()
                grad_logits.scatter_add_(1, largest_index, penalty * largest)
            if cap:  # The soft cap's derivative is 1 − (capped logit / cap)².
                grad_logits.addcmul_(grad_logits, logits.square_(), value=-1 / cap**2)

            # Masking the [tokens, width] side of each product saves a pass over the much larger logits.
            grad_logits = grad_logits.to(dtype)
            grad_features[chunk] = (grad_logits @ cast_weight) * mask
            if dtype == weight.dtype:
                grad_weight.addmm_(grad_logits.T, inputs * mask)
            else:
                grad_weight += grad_logits.T @ (inputs * mask.to(dtype))

        ctx.save_for_backward(grad_features, grad_weight)
        ctx.mark_non_differentiable(loss)
        return loss + penalty / 2 * largest_squared, loss

    @staticmethod
    def backward(ctx: Any, grad_objective: Tensor, _grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_features, grad_weight = ctx.saved_tensors
        return grad_features * grad_objective, grad_weight * grad_objective, None, None, None, None


def _largest_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's largest logit and its index, both as [tokens, 1]."""
    if not dispatch.can_read_values(logits):
        return logits.max(-1, keepdim=True)
    index = torch.from_numpy(logits.numpy().argmax(-1))[:, None]
    return logits.gather(1, index), index


# Released names, which users' stored families may import.
capped = soft_cap
chunk_tokens = tokens_per_chunk

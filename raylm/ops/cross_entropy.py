"""The output product and the loss, a chunk of tokens at a time, so that all logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import full_precision, product_dtype, wide

IGNORED = -1  # A target that does not count.
# Logits in a chunk. A CPU wants them to stay in its cache, a GPU wants few launches.
CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}


def chunk_tokens(vocab_size: int, device: torch.device) -> int:
    return max(128, CHUNK_LOGITS.get(device.type, 1 << 24) // vocab_size)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(wide(logits) / cap) if cap else logits


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The sum over all targets that count."""
    return F.cross_entropy(wide(logits).flatten(0, -2), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def head_loss_plain(
    features: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None, penalty: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Two sums over the targets: the objective, and its cross-entropy alone.

    The objective adds `penalty` / 2 times each position's squared largest logit.
    """
    logits = capped(wide(F.linear(features, weight)), cap)
    loss = cross_entropy(logits, targets)
    largest = logits.max(-1).values * (targets != IGNORED)
    return loss + penalty / 2 * largest.square().sum(), loss.detach()


def head_loss(
    features: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None, penalty: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`head_loss_plain` in chunks."""
    dtype = product_dtype(features)
    features, targets = features.flatten(0, -2), targets.flatten()
    if not targets.is_cuda and not (counted := targets != IGNORED).all():  # On a GPU, the host would have to wait.
        features, targets = features[counted], targets[counted]
    with full_precision(features):
        return _HeadLoss.apply(features, weight, targets, cap, penalty, dtype)


class _HeadLoss(torch.autograd.Function):
    """Each chunk's gradient is worked out while its logits are at hand. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, cap: float, penalty: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        matrix = weight.to(dtype)
        d_features, d_weight = torch.empty_like(features), torch.zeros_like(weight)
        counts = (targets != IGNORED).to(weight.dtype)[:, None]
        targets = targets.clamp(min=0)[:, None]
        loss, squares = weight.new_zeros(()), weight.new_zeros(())
        size = chunk_tokens(len(weight), weight.device)
        for start in range(0, len(features), size):
            chunk = slice(start, start + size)
            inputs, target, count = features[chunk].to(dtype), targets[chunk], counts[chunk]
            logits = wide(inputs @ matrix.T)
            if cap:
                logits.div_(cap).tanh_().mul_(cap)
            log_p = logits.log_softmax(-1)
            loss -= (log_p.gather(1, target) * count).sum()
            slope = log_p.exp_().scatter_add_(1, target, -count)  # [tokens, vocabulary]
            if penalty:
                largest, where = _largest(logits)
                squares += (largest.square() * count).sum()
                slope.scatter_add_(1, where, penalty * largest)
            if cap:
                slope.addcmul_(slope, logits.square_(), value=-1 / cap**2)
            # Ignored positions are zeroed on the narrow side of each product, which spares a pass over the logits.
            slope = slope.to(dtype)
            d_features[chunk] = (slope @ matrix) * count
            if dtype == weight.dtype:
                d_weight.addmm_(slope.T, inputs * count)
            else:
                d_weight += slope.T @ (inputs * count.to(dtype))
        ctx.save_for_backward(d_features, d_weight)
        ctx.mark_non_differentiable(loss)
        return loss + penalty / 2 * squares, loss

    @staticmethod
    def backward(ctx: Any, d_objective: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_features, d_weight = ctx.saved_tensors
        return d_features * d_objective, d_weight * d_objective, None, None, None, None


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.device.type != "cpu":
        return logits.max(-1, keepdim=True)
    where = torch.from_numpy(logits.numpy().argmax(-1))[:, None]  # NumPy's search is vectorised; torch's is not.
    return logits.gather(1, where), where

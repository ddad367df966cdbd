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
    bias      [vocab_size]
    logits    [..., vocab_size]
    targets   [...], token ids or IGNORED
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import full_precision, matmul_dtype, upcast
from raylm.ops.dispatch import can_read_values, device_type, use_fast_path
from raylm.ops.onednn import onednn_linear
from raylm.ops.softmax_gradient import (
    TokenLosses,
    compiled_softmax_gradient,
    softmax_gradient_kernel,
    softmax_gradient_plain,
)
from raylm.ops.trials import Trial, TrialSetup

IGNORED = -1  # The target at a position that does not count towards the loss, such as padding.

# How many logits are computed at a time. On a CPU they should fit in the cache. On a GPU, larger chunks mean fewer
# passes over the weight and its gradient.
CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**28, "other": 2**24}
MIN_CHUNK_TOKENS = 128  # However large the vocabulary is, a chunk must make an efficient matrix product.

# A GPU's fastest matrix products need aligned sizes, so the vocabulary is padded to a multiple of this inside the op.
GPU_VOCAB_MULTIPLE = 64
# In fp16, a chunk's weight gradient is scaled to stay below this. The type's largest value is 65,504.
FP16_GRADIENT_LIMIT = 2.0**14


def tokens_per_chunk(vocab_size: int, device: torch.device) -> int:
    """Return how many tokens' logits to compute at a time on this device."""
    logits = CHUNK_LOGITS.get(device_type(device), CHUNK_LOGITS["other"])
    return max(MIN_CHUNK_TOKENS, logits // vocab_size)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Squash the logits smoothly into (−cap, cap). Without a cap, return them unchanged."""
    if not cap:
        return logits
    return cap * torch.tanh(upcast(logits) / cap)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy in nats, summed over all targets that are not IGNORED."""
    return F.cross_entropy(upcast(logits).flatten(0, -2), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def head_loss_plain(
    features: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None = None,
    penalty: float = 0.0,
    *,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return two sums over the targets: the objective to minimise, and the cross-entropy alone, detached.

    The two differ only by the penalty.
    """
    logits = soft_cap(upcast(F.linear(features, weight, bias)), cap)
    loss = cross_entropy(logits, targets)
    largest = torch.where(targets != IGNORED, logits.max(-1).values, 0)
    objective = loss + penalty / 2 * largest.square().sum()
    return objective, loss.detach()


@torch.compiler.disable  # The compiler would unroll the loop over the chunks.
def head_loss(
    features: Tensor,
    weight: Tensor,
    targets: Tensor,
    cap: float | None = None,
    penalty: float = 0.0,
    *,
    bias: Tensor | None = None,
    compile: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute `head_loss_plain` one chunk of tokens at a time.

    On a GPU, one kernel does all the work on a chunk's logits. On a CPU, `compile` makes such a kernel.
    """
    if not use_fast_path("head_loss", features):
        return head_loss_plain(features, weight, targets, cap, penalty, bias=bias)

    features = features.flatten(0, -2)
    targets = targets.flatten()
    if can_read_values(targets):
        is_counted = targets != IGNORED
        if not is_counted.all():
            features = features[is_counted]
            targets = targets[is_counted]

    vocab_size = len(weight)
    padding = 0
    softmax_gradient: Callable[..., TokenLosses] = softmax_gradient_plain
    if use_fast_path("softmax_kernel", features):
        softmax_gradient = partial(softmax_gradient_kernel, vocab_size=vocab_size)
        padding = -vocab_size % GPU_VOCAB_MULTIPLE
    elif compile and use_fast_path("softmax_compiled", features):
        softmax_gradient = compiled_softmax_gradient()
    linear = onednn_linear if compile and use_fast_path("onednn", features) else F.linear

    options = _Options(
        linear, softmax_gradient, cap=cap, penalty=penalty, dtype=matmul_dtype(features), padding=padding
    )
    with full_precision(features):
        return _HeadLoss.apply(features, weight, bias, targets, options)


class _Options(NamedTuple):
    linear: Callable[..., Tensor]
    softmax_gradient: Callable[..., TokenLosses]
    cap: float | None
    penalty: float
    dtype: torch.dtype  # Of the matrix products. Everything else runs in at least float32.
    padding: int  # How many unused ids to add to the vocabulary.


class _HeadLoss(torch.autograd.Function):
    """The forward pass computes each chunk's gradients while it has the logits. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: _Options
    ) -> tuple[Tensor, Tensor]:
        vocab_size = len(weight)
        cast_weight = _cast_and_pad(weight, options)
        cast_bias = None if bias is None else _cast_and_pad(bias, options)
        masks = (targets != IGNORED).to(weight.dtype)[:, None]  # 1 where the target counts, and 0 elsewhere.
        targets = targets.clamp(min=0)[:, None]  # Ignored targets need a valid index too.

        loss = weight.new_zeros(())
        largest_squared = weight.new_zeros(())
        grad_features = torch.empty_like(features)
        grad_weight = weight.new_zeros(cast_weight.shape)
        grad_bias = None if bias is None else weight.new_zeros(len(cast_weight), 1)

        chunk_size = tokens_per_chunk(vocab_size, weight.device)
        for start in range(0, len(features), chunk_size):
            chunk = slice(start, start + chunk_size)
            inputs = features[chunk].to(options.dtype)
            mask = masks[chunk]

            logits = options.linear(inputs, cast_weight, cast_bias)
            losses, largest, grad_logits = options.softmax_gradient(
                logits, targets[chunk], options.cap, options.penalty
            )
            loss += (losses * mask).sum()
            if largest is not None and options.penalty:
                largest_squared += (largest.square() * mask).sum()

            # Masking the [tokens, width] side of each product saves a pass over the much larger logits.
            grad_features[chunk] = options.linear(grad_logits, cast_weight.T) * mask
            cast_mask = mask.to(options.dtype)
            _add_product(grad_weight, grad_logits, inputs * cast_mask)
            if grad_bias is not None:
                _add_product(grad_bias, grad_logits, cast_mask)
            del logits, grad_logits  # Otherwise they would still be held while the next chunk's are made.

        if grad_bias is not None:
            grad_bias = grad_bias[:vocab_size, 0]
        ctx.save_for_backward(grad_features, grad_weight[:vocab_size], grad_bias)
        ctx.mark_non_differentiable(loss)
        return loss + options.penalty / 2 * largest_squared, loss

    @staticmethod
    def backward(ctx: Any, grad_objective: Tensor, _grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * grad_objective for saved in ctx.saved_tensors]
        return *gradients, None, None


def _cast_and_pad(parameter: Tensor, options: _Options) -> Tensor:
    cast = parameter.to(options.dtype)
    if not options.padding:
        return cast
    return torch.cat([cast, cast.new_zeros(options.padding, *cast.shape[1:])])


def _add_product(total: Tensor, grad_logits: Tensor, inputs: Tensor) -> None:
    """Add grad_logitsᵀ·inputs, which is a sum over the chunk's tokens, to `total`."""
    if inputs.dtype == total.dtype:
        total.addmm_(grad_logits.T, inputs)
    elif inputs.dtype == torch.float16:
        # This runs before the loss scale is applied, so the scale could not prevent an overflow here. A logit's
        # gradient is at most about 1, so the sum of the inputs' magnitudes bounds the product.
        bound = inputs.abs().sum(0, dtype=total.dtype).amax()
        divisor = (bound / FP16_GRADIENT_LIMIT).clamp(min=1)
        total.addcmul_(grad_logits.T @ (inputs / divisor), divisor)
    else:
        total += grad_logits.T @ inputs


def trial(setup: TrialSetup) -> Trial:
    tokens, width, vocab_size = setup.size(small=(64, 64, 1001), cpu=(2048, 128, 8192), gpu=(8192, 768, 50257))
    inputs = (
        setup.randn(tokens, width),
        setup.randn(vocab_size, width) * (2 / width**0.5),
        setup.randint(IGNORED, vocab_size, tokens),
    )
    shape = f"{tokens} tokens × {width}, {vocab_size} ids"
    return Trial(partial(head_loss, cap=15.0), partial(head_loss_plain, cap=15.0), inputs, shape)


# Released names, which users' stored families may import.
capped = soft_cap
chunk_tokens = tokens_per_chunk

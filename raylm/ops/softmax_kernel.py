"""The Triton kernel behind `raylm.ops.softmax_gradient.softmax_gradient_kernel`. Read the plain twin there first.

One program handles one token. Its first loop finds the softmax's denominator in a single pass, by the method of Milakov
and Gimelshein, "Online normalizer calculation for softmax" (2018). Its second loop replaces each logit by its gradient.
All arithmetic is in float32, whatever the type of the logits.
"""

# Triton reads an annotation as the type of a kernel's argument, so only the compile-time constants have one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

# With these, each thread handles 16 logits at a time, which is two loads of 16 bytes in half precision.
BLOCK_SIZE = 4096
WARPS = 8


@triton.jit
def _soft_cap(logits, cap, has_cap: tl.constexpr):
    logits = logits.to(tl.float32)
    if has_cap:
        logits = cap * (2 * tl.sigmoid(logits * (2 / cap)) - 1)  # This is tanh, which Triton's core language lacks.
    return logits


@triton.jit
def softmax_gradient(
    logits_pointer,
    targets_pointer,
    losses_pointer,
    largest_pointer,
    cap,
    penalty,
    vocab_size: tl.constexpr,
    padded_size: tl.constexpr,
    has_cap: tl.constexpr,
    has_penalty: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row_pointer = logits_pointer + token * padded_size
    target = tl.load(targets_pointer + token).to(tl.int32)
    target_logit = _soft_cap(tl.load(row_pointer + target), cap, has_cap)

    largest = tl.full((), float("-inf"), tl.float32)
    largest_column = tl.full((), 0, tl.int32)
    total = tl.full((), 0, tl.float32)  # The sum of exp(logit − largest) so far.
    for start in range(0, vocab_size, block_size):
        columns = start + tl.arange(0, block_size)
        # Loads are masked by the padded size, because only an aligned bound lets Triton load 16 bytes at once.
        logits = _soft_cap(tl.load(row_pointer + columns, mask=columns < padded_size, other=0), cap, has_cap)
        logits = tl.where(columns < vocab_size, logits, float("-inf"))
        block_largest = tl.max(logits, 0)
        if has_penalty:
            largest_column = tl.where(block_largest > largest, start + tl.argmax(logits, 0), largest_column)
        new_largest = tl.maximum(largest, block_largest)
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest), 0)
        largest = new_largest

    log_total = largest + tl.log(total)
    tl.store(losses_pointer + token, log_total - target_logit)
    tl.store(largest_pointer + token, largest)
    tl.debug_barrier()  # Every thread must have read the target's logit before any thread overwrites it.

    for start in range(0, padded_size, block_size):
        columns = start + tl.arange(0, block_size)
        logits = _soft_cap(tl.load(row_pointer + columns, mask=columns < padded_size, other=0), cap, has_cap)
        gradient = tl.exp(logits - log_total) - tl.where(columns == target, 1.0, 0.0)
        if has_penalty:
            gradient += tl.where(columns == largest_column, penalty * largest, 0.0)
        if has_cap:
            gradient *= 1 - logits * logits * (1 / (cap * cap))
        gradient = tl.where(columns < vocab_size, gradient, 0.0)
        tl.store(row_pointer + columns, gradient.to(logits_pointer.dtype.element_ty), mask=columns < padded_size)


def launch(
    logits: Tensor, targets: Tensor, losses: Tensor, largest: Tensor, *, cap: float, penalty: float, vocab_size: int
) -> None:
    """Overwrite `logits` with their gradient, and fill `losses` and `largest`. A `cap` of 0 means none."""
    assert logits.is_contiguous()
    tokens, padded_size = logits.shape
    softmax_gradient[(tokens,)](
        logits,
        targets.contiguous(),
        losses,
        largest,
        float(cap),
        float(penalty),
        vocab_size=vocab_size,
        padded_size=padded_size,
        has_cap=bool(cap),
        has_penalty=bool(penalty),
        block_size=BLOCK_SIZE,
        num_warps=WARPS,
    )

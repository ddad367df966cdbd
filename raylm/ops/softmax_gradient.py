"""The part of the loss that works on logits: the soft cap, the softmax, and the gradient of both.

It is bound by memory traffic, so the fast forms touch the logits as few times as they can. There are three:

    softmax_gradient_plain    runs one PyTorch kernel after another, in place where it can
    softmax_gradient_kernel   is a Triton kernel for GPUs, which reads the logits twice and overwrites them once
    compiled_softmax_gradient is the same fusion for CPUs, made by `torch.compile`

`raylm.ops.cross_entropy` explains `cap` and `penalty`. All three forms may overwrite the logits.

Shapes:
    logits    [tokens, vocab_size]
    targets   [tokens, 1], all of them valid token ids
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from raylm.ops import upcast
from raylm.ops.compiling import compile_function
from raylm.ops.dispatch import can_read_values
from raylm.ops.trials import Trial, TrialSetup


class TokenLosses(NamedTuple):
    losses: Tensor  # [tokens, 1]: the cross-entropy.
    largest: Tensor | None  # [tokens, 1]: the largest capped logit. It may be None if there is no penalty.
    grad_logits: Tensor  # The objective's gradient, with the shape and type of the logits.


def softmax_gradient_plain(logits: Tensor, targets: Tensor, cap: float | None, penalty: float) -> TokenLosses:
    capped = upcast(logits)
    if cap:
        capped.div_(cap).tanh_().mul_(cap)
    log_probs = capped.log_softmax(-1)
    losses = -log_probs.gather(1, targets)

    # The cross-entropy's gradient is softmax(logits) − one_hot(target).
    gradient = log_probs.exp_().scatter_add_(1, targets, torch.full_like(losses, -1))
    largest = None
    if penalty:
        largest, largest_index = _largest_logit(capped)
        gradient.scatter_add_(1, largest_index, penalty * largest)
    if cap:  # The soft cap's derivative is 1 − (capped logit / cap)².
        gradient.addcmul_(gradient, capped.square_(), value=-1 / cap**2)
    return TokenLosses(losses, largest, gradient.to(logits.dtype))


def _largest_logit(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's largest logit and its index, both as [tokens, 1]."""
    if not can_read_values(logits):
        return logits.max(-1, keepdim=True)
    # On a CPU, NumPy's argmax is vectorised and PyTorch's is not.
    index = torch.from_numpy(logits.numpy().argmax(-1))[:, None]
    return logits.gather(1, index), index


def _fusable(logits: Tensor, targets: Tensor, cap: float | None, penalty: float) -> TokenLosses:
    """The plain form again, without the scatters and gathers at which the compiler would stop fusing."""
    capped = upcast(logits)
    if cap:
        capped = cap * (2 * torch.sigmoid(capped * (2 / cap)) - 1)  # This is tanh, with a faster kernel.
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
    is_target = columns == targets.int()

    largest = capped.amax(1, keepdim=True)
    exponentials = (capped - largest).exp()
    total = exponentials.sum(1, keepdim=True)
    target_logits = torch.where(is_target, capped, 0).sum(1, keepdim=True)
    losses = largest + total.log() - target_logits

    probabilities = exponentials * (1 / total)
    gradient = torch.where(is_target, probabilities - 1, probabilities)
    if penalty:
        first_largest = torch.where(capped == largest, columns, len(columns)).amin(1, keepdim=True)
        gradient = torch.where(columns == first_largest, gradient + penalty * largest, gradient)
    if cap:
        gradient = gradient * (1 - (capped * (1 / cap)).square())
    return TokenLosses(losses, largest, logits.copy_(gradient))


@cache
def compiled_softmax_gradient() -> Callable[[Tensor, Tensor, float | None, float], TokenLosses]:
    return compile_function(_fusable)


def softmax_gradient_kernel(
    logits: Tensor, targets: Tensor, cap: float | None, penalty: float, vocab_size: int
) -> TokenLosses:
    """The logits may have columns of padding after the first `vocab_size`. Their gradient is zero."""
    losses, largest = _kernel_op(logits, targets, cap or 0.0, penalty, vocab_size)
    return TokenLosses(losses, largest, logits)


# As a custom op, the kernel also runs on the fake tensors with which `raylm plan` follows a step.
@torch.library.custom_op("raylm::softmax_gradient_", mutates_args=("logits",))
def _kernel_op(logits: Tensor, targets: Tensor, cap: float, penalty: float, vocab_size: int) -> tuple[Tensor, Tensor]:
    from raylm.ops import softmax_kernel  # It imports Triton, which only the CUDA builds of torch bring along.

    losses, largest = _empty_outputs(logits)
    softmax_kernel.launch(logits, targets, losses, largest, cap=cap, penalty=penalty, vocab_size=vocab_size)
    return losses, largest


@_kernel_op.register_fake
def _empty_outputs(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(len(logits), 1, dtype=torch.float32)
    return losses, torch.empty_like(losses)


# Both options are on in a trial, and the penalty is far larger than in training so that a mistake in it shows.
TRIAL_CAP = 15.0
TRIAL_PENALTY = 0.05
TRIAL_LOGIT_STD = 4.0


def _trial_of(fast: Callable[[Tensor, Tensor], TokenLosses], setup: TrialSetup, *, padding: int) -> Trial:
    tokens, vocab_size = setup.size(small=(16, 9001), cpu=(256, 8192), gpu=(4096, 50257))
    logits = (TRIAL_LOGIT_STD * setup.randn(tokens, vocab_size + padding)).to(setup.dtype)

    def twin(logits: Tensor, targets: Tensor) -> TokenLosses:
        result = softmax_gradient_plain(logits[:, :vocab_size], targets, TRIAL_CAP, TRIAL_PENALTY)
        return result._replace(grad_logits=torch.nn.functional.pad(result.grad_logits, (0, padding)))

    inputs = (logits, setup.randint(0, vocab_size, tokens, 1))
    return Trial(fast, twin, inputs, f"{tokens} tokens × {vocab_size} ids", has_gradients=False)


def kernel_trial(setup: TrialSetup) -> Trial:
    padding = 47  # This makes GPT-2's vocabulary a multiple of 64.

    def fast(logits: Tensor, targets: Tensor) -> TokenLosses:
        return softmax_gradient_kernel(logits, targets, TRIAL_CAP, TRIAL_PENALTY, logits.shape[1] - padding)

    return _trial_of(fast, setup, padding=padding)


def compiled_trial(setup: TrialSetup) -> Trial:
    def fast(logits: Tensor, targets: Tensor) -> TokenLosses:
        return compiled_softmax_gradient()(logits, targets, TRIAL_CAP, TRIAL_PENALTY)

    return _trial_of(fast, setup, padding=0)

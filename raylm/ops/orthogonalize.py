"""Approximate orthogonalization by Newton-Schulz iteration, which the Muon optimizer applies to its updates.

The result has the singular vectors of the input, and singular values that are all close to 1.

Source: Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).

Shapes: the plain twin takes one matrix [rows, columns], and the fast path a stack [matrices, rows, columns].
"""

import torch
from torch import Tensor

from raylm.ops import full_precision
from raylm.ops.dispatch import device_type, use_fast_path
from raylm.ops.trials import Trial, TrialSetup

# Each step maps a singular value s to a·s + b·s³ + c·s⁵. Muon's coefficients make that curve steep at zero, so five
# steps suffice. The price is that the values end between about 0.7 and 1.2 and not at exactly 1.
STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MIN_NORM = 1e-7  # Keeps a matrix of zeros from being divided by zero.

# Fifteen chained products in bfloat16 leave an error of a few percent, which does not matter to Muon.
BFLOAT16_TOLERANCE = 0.1


def orthogonalize_plain(matrix: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=MIN_NORM)  # The iteration needs singular values of at most 1.
    for _ in range(STEPS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _one_by_one(matrices: Tensor) -> Tensor:
    return torch.stack([orthogonalize_plain(matrix) for matrix in matrices])


def orthogonalize_flops(rows: int, columns: int) -> int:
    """Count the FLOPs of the fast path's three products in each step, for one matrix."""
    short, long = sorted((rows, columns))
    return STEPS * 2 * short * short * (2 * long + short)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Compute `orthogonalize_plain` for a whole stack of matrices, in batched products."""
    if not use_fast_path("orthogonalize", matrices):
        return _one_by_one(matrices)

    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp(min=MIN_NORM)
    if _should_use_bfloat16(x):
        x = x.bfloat16()

    # Transposing a tall matrix makes its Gram matrix the smaller of the two possible ones.
    is_tall = matrices.shape[1] > matrices.shape[2]
    if is_tall:
        x = x.mT

    a, b, c = COEFFICIENTS
    for _ in range(STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b·gram + c·gram²
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a·x + polynomial·x

    if is_tall:
        x = x.mT
    return x.to(matrices.dtype)


def _should_use_bfloat16(x: Tensor) -> bool:
    """A GPU multiplies much faster in bfloat16, and Muon needs only a rough result."""
    if device_type(x) != "cuda" or x.dtype != torch.float32:
        return False
    is_simulated = not x.is_cuda
    return is_simulated or torch.cuda.is_bf16_supported(including_emulation=False)


def trial(setup: TrialSetup) -> Trial:
    count, rows, columns = setup.size(small=(2, 96, 32), cpu=(4, 512, 128), gpu=(1, 3072, 768))
    matrices = setup.randn(count, rows, columns)

    def fast(matrices: Tensor) -> Tensor:
        with full_precision(matrices):  # An optimizer runs outside autocast.
            return orthogonalize(matrices)

    def twin(matrices: Tensor) -> Tensor:
        with full_precision(matrices):
            return _one_by_one(matrices)

    tolerance = BFLOAT16_TOLERANCE if _should_use_bfloat16(matrices) else None
    return Trial(fast, twin, (matrices,), f"{count} × {rows} × {columns}", tolerance, has_gradients=False)

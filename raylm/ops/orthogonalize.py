"""Approximate orthogonalization by Newton-Schulz iteration, which the Muon optimizer applies to its updates.

The result has the singular vectors of the input, and singular values that are all close to 1.

Source: Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).

Shapes: the plain twin takes one matrix [rows, columns], and the fast path a stack [matrices, rows, columns].
"""

import torch
from torch import Tensor

from raylm.ops.dispatch import use_fast_path

# Each step maps a singular value s to a·s + b·s³ + c·s⁵. Muon's coefficients make that curve steep at zero, so five
# steps suffice. The price is that the values end between about 0.7 and 1.2 and not at exactly 1.
STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MIN_NORM = 1e-7  # Keeps a matrix of zeros from being divided by zero.


def orthogonalize_plain(matrix: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=MIN_NORM)  # The iteration needs singular values of at most 1.
    for _ in range(STEPS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def orthogonalize(matrices: Tensor) -> Tensor:
    """Compute `orthogonalize_plain` for a whole stack of matrices, in batched products."""
    if not use_fast_path("orthogonalize", matrices):
        return torch.stack([orthogonalize_plain(matrix) for matrix in matrices])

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
    return x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(including_emulation=False)

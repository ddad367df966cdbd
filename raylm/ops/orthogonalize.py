"""The matrix nearest to a given one whose singular values are all about 1."""

import torch
from torch import Tensor

STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Muon's quintic: steep at zero, at the price of ending in 0.7…1.2.


def orthogonalize_plain(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration."""
    a, b, c = COEFFICIENTS
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(STEPS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def orthogonalize(matrices: Tensor) -> Tensor:
    """`orthogonalize_plain` for a stack, on the short side; in bfloat16 on a GPU, where that is faster."""
    a, b, c = COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    x = x.mT if is_tall else x
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)

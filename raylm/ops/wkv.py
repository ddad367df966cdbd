"""RWKV-7's recurrence. For each head, with d = exp(log_decay):  S ← S·(diag(d) + aᵀb) + vᵀk,  y = r·Sᵀ.

Inputs are [rows, length, heads, size]. The state S is [rows, heads, value channel, key channel].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# Within a chunk, keys are divided by the decay so far. A decay is above 0.545, so that factor stays under 3e8;
# from 128 steps on it could overflow float32.
CHUNK = 32


def wkv_plain(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Token by token. Returns y and the last state."""
    if state is None:
        state = r.new_zeros(r.shape[0], r.shape[2], r.shape[3], r.shape[3])
    outputs = []
    steps = (tensor.unsqueeze(-2).unbind(1) for tensor in (r, log_decay.exp(), k, v, a, b))  # As row vectors.
    for r_t, d_t, k_t, v_t, a_t, b_t in zip(*steps, strict=True):
        state = state * d_t + (state @ a_t.mT) @ b_t + v_t.mT @ k_t
        outputs.append((state @ r_t.mT)[..., 0])
    return torch.stack(outputs, 1), state


@torch.compiler.disable  # The compiler would unroll the loop anew for each length.
def wkv(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`wkv_plain` as matrix products over chunks. Only what involves the state is left in a loop."""
    rows, length, heads, size = r.shape
    if length == 1:
        return wkv_plain(r, log_decay, k, v, a, b, state)
    steps = min(CHUNK, length)

    def chunked(tensor: Tensor) -> Tensor:
        """[chunks, rows × heads, steps, size]. Zeros at the end leave the state as it is."""
        if length % steps:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, -length % steps))
        return tensor.unflatten(1, (-1, steps)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()

    r, log_decay, k, v, a, b = map(chunked, (r, log_decay, k, v, a, b))
    ones = torch.ones(steps, steps, dtype=r.dtype, device=r.device)
    so_far = ones.tril() @ log_decay
    kept, undone = so_far.exp(), (-so_far).exp()
    r, a, b, k = r * kept, a * (so_far - log_decay).exp(), b * undone, k * undone

    # u = a·Sᵀ, what each step reads off the state, depends on the earlier u of its chunk: a triangular system.
    inverse = torch.linalg.solve_triangular(-(a @ b.mT), ones.tril().triu(), upper=False, unitriangular=True)
    u_from_state, u_from_chunk = inverse @ a, (inverse @ ((a @ k.mT) * ones.tril(-1))) @ v
    written, last_kept = v.mT @ k, kept[:, :, -1:]

    state = r.new_zeros(rows * heads, size, size) if state is None else state.flatten(0, 1)
    states, us = [], []
    for from_state, from_chunk, b_c, written_c, kept_c in zip(
        u_from_state, u_from_chunk, b, written, last_kept, strict=True
    ):
        states.append(state)
        us.append(torch.baddbmm(from_chunk, from_state, state.mT))
        state = torch.baddbmm(state + written_c, us[-1].mT, b_c) * kept_c

    y = r @ torch.stack(states).mT + ((r @ b.mT) * ones.tril()) @ torch.stack(us) + ((r @ k.mT) * ones.tril()) @ v
    y = y.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return y[:, :length], state.unflatten(0, (rows, heads))

"""RWKV-7's recurrence, known as WKV. Each head keeps a matrix S, which every token updates and then reads:

    S ← S·(diag(exp(log_decay)) + aᵀb) + vᵀk
    y = r·Sᵀ

All vectors are rows. The term vᵀk writes a value under a key, the term aᵀb removes what was stored under a key, and the
receptance r is the query.

Source: Peng et al., "RWKV-7 'Goose' with Expressive Dynamic State Evolution" (2025).

Shapes:
    r, log_decay, k, v, a, b, y   [batch, length, heads, head_size]
    state (S)                     [batch, heads, head_size (value channel), head_size (key channel)]
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops.dispatch import use_fast_path

# Tokens in a chunk. Within a chunk, keys are divided by the decay so far. RWKV-7's decays are above 0.545, so that
# factor stays under 3e8. From 128 tokens on, it could overflow float32.
CHUNK = 32


def wkv_plain(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run the recurrence token by token, from `state` or from zero. Return y and the final state."""
    batch, _, heads, head_size = r.shape
    if state is None:
        state = r.new_zeros(batch, heads, head_size, head_size)

    # Each input becomes one row vector [batch, heads, 1, head_size] for each token.
    by_token = [tensor.unsqueeze(-2).unbind(1) for tensor in (r, log_decay.exp(), k, v, a, b)]
    outputs = []
    for r_t, decay_t, k_t, v_t, a_t, b_t in zip(*by_token, strict=True):
        state = state * decay_t + (state @ a_t.mT) @ b_t + v_t.mT @ k_t
        outputs.append((state @ r_t.mT)[..., 0])
    return torch.stack(outputs, 1), state


@torch.compiler.disable  # The compiler would unroll the loop again for each length.
def wkv(
    r: Tensor, log_decay: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute `wkv_plain` with matrix products over chunks of tokens.

    Only the terms that involve the state at a chunk's start need a loop, and that loop takes one step for each chunk.
    """
    batch, length, heads, head_size = r.shape
    if length == 1 or not use_fast_path("wkv", r):
        return wkv_plain(r, log_decay, k, v, a, b, state)

    chunk_size = min(CHUNK, length)
    r, log_decay, k, v, a, b = (_split_into_chunks(tensor, chunk_size) for tensor in (r, log_decay, k, v, a, b))
    ones = torch.ones(chunk_size, chunk_size, dtype=r.dtype, device=r.device)
    causal = ones.tril()
    strictly_causal = ones.tril(-1)
    identity = causal.triu()

    # Fold the decay into the vectors. A product of a reader (r or a) at token t with a writer (b or k) at an earlier
    # token s then carries exactly the decay between s and t. `a` reads the state before its own token's decay.
    log_decay_so_far = causal @ log_decay
    decay_so_far = log_decay_so_far.exp()
    inverse_decay = (-log_decay_so_far).exp()
    r = r * decay_so_far
    a = a * (log_decay_so_far - log_decay).exp()
    b = b * inverse_decay
    k = k * inverse_decay

    # u = a·Sᵀ is what each token reads from the state in order to remove it. It depends on the earlier u of its chunk,
    # which gives a triangular system. The solution is u = u_from_state·Sᵀ + u_from_chunk, with S at the chunk's start.
    inverse = torch.linalg.solve_triangular(-(a @ b.mT), identity, upper=False, unitriangular=True)
    u_from_state = inverse @ a
    u_from_chunk = (inverse @ ((a @ k.mT) * strictly_causal)) @ v
    written = v.mT @ k
    chunk_decay = decay_so_far[:, :, -1:]

    state = r.new_zeros(batch * heads, head_size, head_size) if state is None else state.flatten(0, 1)
    start_states = []
    u_by_chunk = []
    chunks = zip(u_from_state, u_from_chunk, b, written, chunk_decay, strict=True)
    for from_state, from_chunk, b_in_chunk, written_in_chunk, decay_in_chunk in chunks:
        start_states.append(state)
        u = torch.baddbmm(from_chunk, from_state, state.mT)
        u_by_chunk.append(u)
        state = torch.baddbmm(state + written_in_chunk, u.mT, b_in_chunk) * decay_in_chunk

    y_from_state = r @ torch.stack(start_states).mT
    y_from_removals = ((r @ b.mT) * causal) @ torch.stack(u_by_chunk)
    y_from_writes = ((r @ k.mT) * causal) @ v
    y = _join_chunks(y_from_state + y_from_removals + y_from_writes, batch, heads)
    return y[:, :length], state.unflatten(0, (batch, heads))


def _split_into_chunks(tensor: Tensor, chunk_size: int) -> Tensor:
    """Reshape [batch, length, heads, head_size] to [chunks, batch × heads, chunk_size, head_size].

    The last chunk is padded with zeros, which leave the state unchanged.
    """
    remainder = tensor.shape[1] % chunk_size
    if remainder:
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, chunk_size - remainder))
    return tensor.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()


def _join_chunks(tensor: Tensor, batch: int, heads: int) -> Tensor:
    """Undo `_split_into_chunks`, except for its padding."""
    return tensor.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)

"""RWKV-7's recurrence, known as WKV. Each head keeps a matrix S, which every token updates and then reads:

    S ← S·(diag(exp(log_decay)) + aᵀb) + vᵀk
    y = r·Sᵀ

All vectors are rows. The term vᵀk writes a value under a key, the term aᵀb removes what was stored under a key, and the
receptance r is the query. Where `starts` is true, a new document begins: S is set to zero before that token.

There are three forms, each the twin of the next: `wkv_plain` goes token by token, `wkv_chunked` uses matrix products
over chunks of tokens, and `raylm.ops.wkv_fla` calls a GPU kernel. `wkv` chooses among them.

Source: Peng et al., "RWKV-7 'Goose' with Expressive Dynamic State Evolution" (2025).

Shapes:
    r, log_decay, k, v, a, b, y   [batch, length, heads, head_size]
    state (S)                     [batch, heads, head_size (value channel), head_size (key channel)]
    starts                        [batch, length], boolean
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raylm.ops import full_precision, upcast
from raylm.ops.dispatch import device_type, use_fast_path
from raylm.ops.flop_counting import FLOPS_PER_MULTIPLY_ADD, counted_as
from raylm.ops.trials import TOLERANCES, Trial, TrialSetup
from raylm.ops.wkv_fla import HEAD_SIZE, wkv_fla

MIN_LOG_DECAY = -math.exp(-0.5)  # RWKV-7 keeps each decay between 0.545 and 1, which the chunked form relies on.
# Tokens in a chunk. Within a chunk, keys are divided by the decay so far. RWKV-7's decays are above 0.545, so that
# factor stays under 3e8. From 128 tokens on, it could overflow float32.
CHUNK = 32
STATE_PRODUCTS = 4  # For each token, `wkv_plain` makes this many products of the state's size.


def wkv_plain(
    r: Tensor,
    log_decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the recurrence token by token, from `state` or from zero. Return y and the final state."""
    batch, _, heads, head_size = r.shape
    if state is None:
        state = r.new_zeros(batch, heads, head_size, head_size)

    # Each input becomes one row vector [batch, heads, 1, head_size] for each token.
    by_token = [tensor.unsqueeze(-2).unbind(1) for tensor in (r, log_decay.exp(), k, v, a, b)]
    outputs = []
    for position, (r_t, decay_t, k_t, v_t, a_t, b_t) in enumerate(zip(*by_token, strict=True)):
        if starts is not None:
            state = state.masked_fill(starts[:, position, None, None, None], 0)
        state = state * decay_t + (state @ a_t.mT) @ b_t + v_t.mT @ k_t
        outputs.append((state @ r_t.mT)[..., 0])
    return torch.stack(outputs, 1), state


@torch.compiler.disable  # The compiler would unroll the loop again for each length.
def wkv(
    r: Tensor,
    log_decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `wkv_plain` in the fastest form that serves. `log_decay` must lie between MIN_LOG_DECAY and 0.

    The state has at least float32 precision, also under autocast. Only the GPU kernel returns y in half precision.
    That kernel cannot reset the state at positions that only the device knows, so it is not used with `starts`.
    """
    # The chunked form does about twice the products of the recurrence itself, and the extra ones are not the model's.
    with counted_as(FLOPS_PER_MULTIPLY_ADD * STATE_PRODUCTS * r.numel() * r.shape[-1]):
        return _in_fastest_form(r, log_decay, k, v, a, b, state, starts)


def _in_fastest_form(
    r: Tensor,
    log_decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _, length, _, head_size = r.shape
    if starts is None and length > 1 and head_size == HEAD_SIZE and use_fast_path("wkv_fla", r):
        return wkv_fla(r, log_decay, k, v, a, b, state)

    inputs = (r, log_decay, k, v, a, b, state)
    if length == 1 or not use_fast_path("wkv", r):
        return _in_full_precision(partial(wkv_plain, starts=starts), *inputs)
    if device_type(r) == "cpu" or not torch.is_grad_enabled():
        return wkv_chunked(*inputs, starts)
    # The chunked form's intermediate values are about as large as all other activations of a block together. A GPU is
    # short of memory, so there the backward pass computes them again, as the kernel's does.
    return checkpoint(wkv_chunked, *inputs, starts, use_reentrant=False, preserve_rng_state=False)


def wkv_chunked(
    r: Tensor,
    log_decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `wkv_plain` with matrix products over chunks of tokens, in at least float32."""
    return _in_full_precision(partial(_by_chunks, starts=starts), r, log_decay, k, v, a, b, state)


def _in_full_precision(
    form: Callable[..., tuple[Tensor, Tensor]], r: Tensor, *others: Tensor | None
) -> tuple[Tensor, Tensor]:
    with full_precision(r):
        return form(upcast(r), *(None if tensor is None else upcast(tensor) for tensor in others))


def _by_chunks(
    r: Tensor,
    log_decay: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Only the terms that involve the state at a chunk's start need a loop, which takes one step for each chunk."""
    batch, length, heads, head_size = r.shape
    chunk_size = min(CHUNK, length)
    r, log_decay, k, v, a, b = (_split_into_chunks(tensor, chunk_size) for tensor in (r, log_decay, k, v, a, b))
    ones = torch.ones(chunk_size, chunk_size, dtype=r.dtype, device=r.device)
    causal = ones.tril()
    strictly_causal = ones.tril(-1)
    identity = causal.triu()

    reads_state = None
    writes_state = None
    is_reset = None
    if starts is not None:
        # Number the documents within each chunk. Number 0 is the one that goes on from the chunk before.
        starts = starts[:, :, None, None].expand(-1, -1, heads, -1)
        document = _split_into_chunks(starts, chunk_size).cumsum(2)  # [chunks, batch × heads, chunk_size, 1]
        in_same_document = document == document.mT
        causal = causal * in_same_document
        strictly_causal = strictly_causal.bool() & in_same_document
        # Only document 0 reads the state at the chunk's start, and only the last document leaves anything in it.
        last_document = document[:, :, -1:]
        reads_state = document == 0
        writes_state = document == last_document
        is_reset = last_document > 0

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
    removals = a @ b.mT if starts is None else (a @ b.mT) * strictly_causal  # The solver reads only the lower triangle.
    inverse = torch.linalg.solve_triangular(-removals, identity, upper=False, unitriangular=True)
    u_from_state = inverse @ _only_where(reads_state, a)
    u_from_chunk = (inverse @ ((a @ k.mT) * strictly_causal)) @ v
    written = v.mT @ _only_where(writes_state, k)
    chunk_decay = decay_so_far[:, :, -1:]

    state = r.new_zeros(batch * heads, head_size, head_size) if state is None else state.flatten(0, 1)
    start_states = []
    u_by_chunk = []
    chunks = zip(u_from_state, u_from_chunk, _only_where(writes_state, b), written, chunk_decay, strict=True)
    for index, (from_state, from_chunk, b_in_chunk, written_in_chunk, decay_in_chunk) in enumerate(chunks):
        start_states.append(state)
        u = torch.baddbmm(from_chunk, from_state, state.mT)
        u_by_chunk.append(u)
        if is_reset is not None:
            state = state.masked_fill(is_reset[index], 0)
        state = torch.baddbmm(state + written_in_chunk, u.mT, b_in_chunk) * decay_in_chunk

    y_from_state = _only_where(reads_state, r) @ torch.stack(start_states).mT
    y_from_removals = ((r @ b.mT) * causal) @ torch.stack(u_by_chunk)
    y_from_writes = ((r @ k.mT) * causal) @ v
    y = _join_chunks(y_from_state + y_from_removals + y_from_writes, batch, heads)
    # Compiled code that reads y depends on its layout, so that must be the same with and without padding.
    y = y[:, :length].clone(memory_format=torch.contiguous_format)
    return y, state.unflatten(0, (batch, heads))


def _only_where(mask: Tensor | None, tensor: Tensor) -> Tensor:
    return tensor if mask is None else tensor * mask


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


def trial(setup: TrialSetup) -> Trial:
    # The twin keeps a state for every token, so even the largest size is far below a real micro-batch.
    batch, length, heads = setup.size(small=(2, 70, 2), cpu=(4, 256, 2), gpu=(4, 512, 12))
    inputs, shape = _trial_inputs(setup, batch, length, heads)
    tolerance = TOLERANCES[inputs[0].dtype]  # Autocast does not apply to either form.
    return Trial(wkv_chunked, partial(_in_full_precision, wkv_plain), inputs, shape, tolerance)


def fla_trial(setup: TrialSetup) -> Trial:
    # The kernel tunes itself on its first input and keeps the result, so the small size is not very small.
    batch, length, heads = setup.size(small=(4, 500, 12), cpu=(2, 70, 2), gpu=(8, 2048, 12))
    inputs, shape = _trial_inputs(setup, batch, length, heads)
    return Trial(wkv_fla, wkv_chunked, inputs, shape)


def _trial_inputs(setup: TrialSetup, batch: int, length: int, heads: int) -> tuple[tuple[Tensor, ...], str]:
    """Return inputs like the model's, and their shape in words."""
    r, k, v, key, write_rate, decay = setup.randn(6, batch, length, heads, HEAD_SIZE)
    # The channels range from almost no decay to the fastest, at which a chunked form is closest to overflowing.
    log_decay = MIN_LOG_DECAY * torch.sigmoid(decay + torch.linspace(-8, 8, HEAD_SIZE, device=setup.device))
    key = F.normalize(key, dim=-1)
    state = setup.randn(batch, heads, HEAD_SIZE, HEAD_SIZE)
    inputs = (r, log_decay, k / HEAD_SIZE**0.5, v, -key, key * write_rate.sigmoid(), state)
    return inputs, f"{batch} × {length} tokens, {heads} heads of {HEAD_SIZE}"

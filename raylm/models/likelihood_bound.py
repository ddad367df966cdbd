"""A bound on the likelihood that a masked-denoising model gives to a text.

Such a model can write n tokens one at a time in any order. The mean of the log-probability over all n! orders is a
lower bound on the log-probability under a random order, by Jensen's inequality. That mean is a sum over k from 1 to n:
mask a random set of k tokens, and take the mean log-probability of those k.

Sources: Uria et al., "A Deep and Tractable Density Estimator" (2014), for the sum; Nie et al., "Large Language
Diffusion Models" (LLaDA, 2025), for estimating it with k spread evenly over the draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from raylm.models.batching import PassSize, batches_by_length
from raylm.models.likelihood import Request, Score, Scores, score_targets
from raylm.ops.cross_entropy import IGNORED

if TYPE_CHECKING:
    from raylm.models.denoiser import Denoiser

# How many masks estimate the bound. A split's many sequences average out the noise of a few, but each of a task's
# continuations is compared with others by itself.
DRAWS_PER_SEQUENCE = 3
DRAWS_PER_REQUEST = 32
SEED = 31415
REQUESTS_AT_ONCE = 256  # This bounds the memory that their masks take.


class Draw(NamedTuple):
    """The bound is the sum over the draws of the weight times the masked tokens' summed log-probability."""

    is_masked: np.ndarray  # [length], boolean.
    weight: float


def all_draws(length: int) -> list[Draw]:
    """Return all 2ⁿ − 1 masks of n tokens, which give the bound exactly."""
    draws = []
    for bits in range(1, 2**length):
        is_masked = (bits >> np.arange(length)) % 2 == 1
        count = bits.bit_count()
        draws.append(Draw(is_masked, weight=1 / (count * math.comb(length, count))))
    return draws


def random_draws(length: int, draw_count: int, random: np.random.Generator) -> list[Draw]:
    """Return masks that give an unbiased estimate of the bound. Each takes k from its own equal part of 1…n."""
    draws = []
    for part in range(draw_count):
        count = 1 + (part * length + int(random.integers(length))) // draw_count
        is_masked = random.permutation(length) < count
        draws.append(Draw(is_masked, weight=length / (count * draw_count)))
    return draws


def bound_sequences(model: Denoiser, rows: Sequence[np.ndarray], numbers: Sequence[int]) -> float:
    """Estimate the bound on the log-probability of these sequences together. `numbers` seed their masks."""
    draws_by_row = [
        random_draws(len(sequence), DRAWS_PER_SEQUENCE, np.random.default_rng([SEED, number]))
        for sequence, number in zip(rows, numbers, strict=True)
    ]
    total = 0.0
    for draws in zip(*draws_by_row, strict=True):  # Each pass has one draw of every sequence.
        scores = score_targets(model, model.masked(rows, [draw.is_masked for draw in draws]))
        for draw, (log_probability, _) in zip(draws, scores, strict=True):
            total += draw.weight * log_probability
    return total


def bound_requests(model: Denoiser, requests: Sequence[Request], before_pass: Callable[[], object]) -> Scores:
    """Yield a lower bound for each request. Only the continuation is masked.

    A continuation is greedy if filling its masks from left to right, each with the likeliest token, gives it.
    """
    for first in range(0, len(requests), REQUESTS_AT_ONCE):
        some = requests[first : first + REQUESTS_AT_ONCE]
        rows = [np.array([*context, *continuation][-model.longest_continuation :]) for context, continuation in some]
        lengths = [len(continuation) for _, continuation in some]
        bounds = _bounds(model, rows, lengths, before_pass)
        are_greedy = _are_greedy(model, rows, lengths, before_pass)
        yield from enumerate(zip(bounds, are_greedy, strict=True), start=first)


def _bounds(
    model: Denoiser, rows: list[np.ndarray], lengths: list[int], before_pass: Callable[[], object]
) -> list[float]:
    """Bound the log-probability of the last `lengths` tokens of each sequence."""
    draws = [(row, draw) for row, length in enumerate(lengths) for draw in _request_draws(rows[row], length)]
    scores = _score_ends(model, [(rows[row], draw.is_masked) for row, draw in draws], before_pass)
    bounds = [0.0] * len(rows)
    for (row, draw), (log_probability, _) in zip(draws, scores, strict=True):
        bounds[row] += draw.weight * log_probability
    return bounds


def _request_draws(sequence: np.ndarray, length: int) -> list[Draw]:
    """Return the masks for a sequence's last `length` tokens. They depend on nothing but the request itself."""
    if 2**length - 1 <= DRAWS_PER_REQUEST:
        return all_draws(length)
    # Continuations of one length that begin alike, as most minimal pairs do, get the same masks. Much of the noise then
    # cancels when they are compared.
    through_first_token = sequence[: len(sequence) - length + 1].tolist()
    return random_draws(length, DRAWS_PER_REQUEST, np.random.default_rng([SEED, length, *through_first_token]))


def _are_greedy(
    model: Denoiser, rows: list[np.ndarray], lengths: list[int], before_pass: Callable[[], object]
) -> list[bool]:
    """Reveal one token in each round, in those continuations that have been predicted correctly so far."""
    are_greedy = [True] * len(rows)
    for revealed in range(max(lengths)):
        open_rows = [row for row, length in enumerate(lengths) if are_greedy[row] and revealed < length]
        ends = [(rows[row], np.ones(lengths[row] - revealed, bool)) for row in open_rows]
        scores = _score_ends(model, ends, before_pass, first_mask_only=True)
        for row, (_, is_likeliest) in zip(open_rows, scores, strict=True):
            are_greedy[row] = is_likeliest
    return are_greedy


def _score_ends(
    model: Denoiser,
    ends: list[tuple[np.ndarray, np.ndarray]],
    before_pass: Callable[[], object],
    *,
    first_mask_only: bool = False,
) -> list[Score]:
    """Score the masked tokens of each pair of a sequence and a boolean mask, which covers the sequence's end."""
    scores: dict[int, Score] = {}
    size = PassSize.on(model.device)
    for indices in batches_by_length(range(len(ends)), lambda index: 1 + len(ends[index][0]), size):
        pairs = [ends[index] for index in indices]
        picks = [np.concatenate([np.zeros(len(row) - len(mask), bool), mask]) for row, mask in pairs]
        batch = model.masked([row for row, _ in pairs], picks)
        if first_mask_only:
            batch.targets[(batch.targets != IGNORED).cumsum(1) > 1] = IGNORED
        before_pass()
        scores.update(zip(indices, score_targets(model, batch), strict=True))
    return [scores[index] for index in range(len(ends))]

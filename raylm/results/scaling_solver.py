"""Fits `loss = E + A / parameters^alpha + B / tokens^beta` many times at once.

The objective is that of Hoffmann et al. (arXiv 2203.15556): the sum of the Huber losses of the errors in log loss. It
has long, flat valleys, in which a general optimizer stops early unless it is given hundreds of iterations. A bootstrap
needs a thousand fits, so this module takes damped Gauss-Newton steps for all of them together. The tests compare its
minima with those of scipy's L-BFGS-B.

A *solution* is a row of five numbers: log a, log b, e, alpha and beta. They describe the law in centred units, in which
the geometric means of the parameters, the tokens and the loss are 1. That keeps a and alpha from moving together.
"""

import itertools
from dataclasses import dataclass

import numpy as np

HUBER_DELTA = 1e-3
MAX_EXPONENT = 3.0
MAX_ITERATIONS = 400
TOLERANCE = 1e-10  # A fit has converged once a step that was hardly damped gains less than this fraction.
MAX_DAMPING = 1e8  # If even so short a step gains nothing, the fit is at its minimum.
MIN_DAMPING = 1e-9
MAX_VALUES_PER_BATCH = 50_000  # Fits times points. Larger batches fall out of the processor's cache.

_LOWEST = np.array([-30.0, -30.0, 0.0, 0.0, 0.0])
_HIGHEST = np.array([10.0, 10.0, np.inf, MAX_EXPONENT, MAX_EXPONENT])


@dataclass(frozen=True)
class Points:
    """The runs to fit. Each array has the shape [points]."""

    log_parameters: np.ndarray
    log_tokens: np.ndarray
    log_loss: np.ndarray

    def select(self, chosen: np.ndarray) -> "Points":
        return Points(self.log_parameters[chosen], self.log_tokens[chosen], self.log_loss[chosen])

    def centred(self) -> "Points":
        return Points(*(values - values.mean() for values in (self.log_parameters, self.log_tokens, self.log_loss)))


def best_solution(points: Points) -> np.ndarray:
    """Start from a grid of laws, and return the best of the minima that they lead to."""
    starts = []
    for alpha, beta, e, share in itertools.product((0.1, 0.4, 1.0), (0.1, 0.4, 1.0), (0.1, 0.5, 0.9), (0.2, 0.8)):
        # What e leaves of the mean loss is shared between the two other terms.
        starts.append([np.log((1 - e) * share), np.log((1 - e) * (1 - share)), e, alpha, beta])
    counts = np.ones((len(starts), len(points.log_loss)))
    solutions, objectives = minimise(points, np.array(starts), counts)
    return solutions[objectives.argmin()]


def coefficients(points: Points, solutions: np.ndarray) -> np.ndarray:
    """Turn solutions [..., 5] into A, B, E, alpha and beta in the units of the points."""
    log_a, log_b, e, alpha, beta = np.moveaxis(solutions, -1, 0)
    log_scale = points.log_loss.mean()
    a = np.exp(log_a + log_scale + alpha * points.log_parameters.mean())
    b = np.exp(log_b + log_scale + beta * points.log_tokens.mean())
    return np.stack([a, b, e * np.exp(log_scale), alpha, beta], axis=-1)


def minimise(points: Points, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Descend from each of the starts [fits, 5]. `counts` [fits, points] says how often each point is in each fit.

    Returns the solutions and their objectives.
    """
    centred = points.centred()
    batch_size = max(1, MAX_VALUES_PER_BATCH // counts.shape[1])
    batches = [
        _minimise_batch(centred, starts[first : first + batch_size], counts[first : first + batch_size])
        for first in range(0, len(starts), batch_size)
    ]
    solutions, objectives = zip(*batches, strict=True)
    return np.concatenate(solutions), np.concatenate(objectives)


def _minimise_batch(points: Points, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    solutions = starts.copy()
    objectives = _objective(points, solutions, counts)
    damping = np.ones(len(starts))
    active = np.arange(len(starts))
    for _ in range(MAX_ITERATIONS):
        step = _step(points, solutions[active], counts[active], damping[active])
        proposals = np.clip(solutions[active] + step, _LOWEST, _HIGHEST)
        proposed_objectives = _objective(points, proposals, counts[active])
        gain = objectives[active] - proposed_objectives
        is_better = gain > 0
        solutions[active[is_better]] = proposals[is_better]
        objectives[active[is_better]] = proposed_objectives[is_better]

        has_converged = (np.abs(gain) <= TOLERANCE * objectives[active]) & (damping[active] < 1)
        damping[active] = np.maximum(damping[active] * np.where(is_better, 1 / 3, 4), MIN_DAMPING)
        active = active[~has_converged & (damping[active] < MAX_DAMPING)]
        if not len(active):
            break
    return solutions, objectives


def _terms(points: Points, solutions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the term for the parameters, the term for the tokens, and the predicted loss, each [fits, points]."""
    log_a, log_b, e, alpha, beta = solutions.T[:, :, None]
    size_term = np.exp(log_a - alpha * points.log_parameters)
    data_term = np.exp(log_b - beta * points.log_tokens)
    return size_term, data_term, e + size_term + data_term


def _objective(points: Points, solutions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    *_, predicted = _terms(points, solutions)
    errors = np.abs(np.log(predicted) - points.log_loss)
    clipped = np.minimum(errors, HUBER_DELTA)
    return (counts * clipped * (errors - clipped / 2)).sum(axis=1)


def _step(points: Points, solutions: np.ndarray, counts: np.ndarray, damping: np.ndarray) -> np.ndarray:
    size_term, data_term, predicted = _terms(points, solutions)
    errors = np.log(predicted) - points.log_loss
    derivatives = [
        size_term,
        data_term,
        np.ones_like(predicted),
        -size_term * points.log_parameters,
        -data_term * points.log_tokens,
    ]
    jacobian = np.stack(derivatives, axis=1) / predicted[:, None, :]  # [fits, 5, points]
    gradient = jacobian @ (counts * np.clip(errors, -HUBER_DELTA, HUBER_DELTA))[:, :, None]  # [fits, 5, 1]

    # The Huber loss curves only within delta of zero, where few points lie. So the damping adds the curvature of
    # iteratively reweighted least squares, which gives a safe step where Newton's would be far too long.
    true_curvature = np.abs(errors) <= HUBER_DELTA
    safe_curvature = HUBER_DELTA / np.maximum(np.abs(errors), HUBER_DELTA)
    weights = counts * (true_curvature + damping[:, None] * safe_curvature)
    hessian = (jacobian * weights[:, None, :]) @ jacobian.transpose(0, 2, 1)
    hessian += (1e-4 * damping[:, None, None] + 1e-12) * np.eye(5)

    # A value that is at one of its limits and pushes against it stays there, and the others move without it.
    slope = gradient[:, :, 0]
    is_held = ((solutions <= _LOWEST) & (slope > 0)) | ((solutions >= _HIGHEST) & (slope < 0))
    hessian = np.where(is_held[:, :, None] | is_held[:, None, :], np.eye(5), hessian)
    return -np.linalg.solve(hessian, np.where(is_held[:, :, None], 0, gradient))[:, :, 0]

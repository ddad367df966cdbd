"""A trial compares a fast path with its plain twin on one device, forward and backward.

Each op's module has a function that takes a `TrialSetup` and returns a `Trial`. `raylm.ops.dispatch` runs a small one
before it first trusts a path on a GPU, and `raylm check` runs a large one and times it.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# The largest relative error that rounding explains, by the precision of the matrix products.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
TIMED_REPEATS = 3
MAX_FAILURE_LENGTH = 200  # A compiler's error can fill several screens.


@dataclass(frozen=True)
class TrialSetup:
    """Where a trial runs. Its random inputs come from its own generator, so it never disturbs a run."""

    device: torch.device
    dtype: torch.dtype  # The training precision. With a half-precision type, the fast path runs under autocast.
    is_large: bool = False
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def size(self, *, small: T, cpu: T, gpu: T) -> T:
        """Choose a size: `small` for a first use, and otherwise that of the recipes for this kind of device."""
        if not self.is_large:
            return small
        return cpu if self.device.type == "cpu" else gpu

    def randn(self, *shape: int) -> Tensor:
        """Return normal noise on the device, in the type that weights have in this precision."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def randint(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)


class Trial(NamedTuple):
    """Two functions of the same inputs. Each returns a tensor or a nested tuple of them."""

    fast: Callable[..., Any]
    twin: Callable[..., Any]
    inputs: tuple[Tensor, ...]  # The gradients of all floating-point inputs are compared too.
    shape: str  # For the user, such as "4096 tokens × 768".
    tolerance: float | None = None  # Replaces the entry of TOLERANCES.
    has_gradients: bool = True


class Verdict(NamedTuple):
    failure: str | None = None  # It completes the sentence "The path is not used, because".
    error: float | None = None  # The largest relative error among all outputs and gradients.
    tolerance: float | None = None
    shape: str | None = None
    speedup: float | None = None  # The twin's time divided by the fast path's. Only a large trial is timed.


def run_trial(make_trial: Callable[[TrialSetup], Trial], setup: TrialSetup) -> Verdict:
    """Return the verdict. Any exception is a failure, since a kernel can be unsupported in many ways."""
    # A first use happens in the middle of a forward pass. Autocast, `no_grad` and the hooks of activation checkpointing
    # are all local to a thread, so a new thread is free of them.
    with ThreadPoolExecutor(max_workers=1) as thread:
        outcome = thread.submit(_compare, make_trial, setup)
    error = outcome.exception()
    if error is None:
        return outcome.result()
    return Verdict(failure=describe_exception(error))


def describe_exception(error: BaseException) -> str:
    """Return the exception as a `Verdict.failure`."""
    message = " ".join(str(error).split())[:MAX_FAILURE_LENGTH]
    return f"it raised {type(error).__name__}: {message}"


def _compare(make_trial: Callable[[TrialSetup], Trial], setup: TrialSetup) -> Verdict:
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    trial = make_trial(setup)
    tolerance = trial.tolerance or TOLERANCES[setup.dtype]

    # The reference is the twin without autocast, so the error is the fast path's alone.
    expected = _run(trial.twin, trial, setup, autocast=False)
    found = _run(trial.fast, trial, setup, autocast=True)
    errors = torch.tensor([relative_error(ours, theirs) for ours, theirs in zip(found, expected, strict=True)])
    error = float(errors.max())  # Unlike Python's `max`, this passes a NaN on.
    if not error <= tolerance:
        failure = f"its relative error against its twin is {error:.2g}, above the limit of {tolerance:.2g}"
        return Verdict(failure=failure, error=error, tolerance=tolerance, shape=trial.shape)

    speedup = None
    if setup.is_large:
        speedup = _seconds(trial.twin, trial, setup) / _seconds(trial.fast, trial, setup)
    return Verdict(error=error, tolerance=tolerance, shape=trial.shape, speedup=speedup)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference divided by the norm of what was expected."""
    difference = torch.linalg.vector_norm(found.double() - expected.double())
    if difference == 0:
        return 0.0
    return float(difference / torch.linalg.vector_norm(expected.double()))


def _run(function: Callable[..., Any], trial: Trial, setup: TrialSetup, *, autocast: bool) -> list[Tensor]:
    """Return the function's outputs, followed by the gradients of its floating-point inputs."""
    inputs = [tensor.clone() for tensor in trial.inputs]
    for tensor in inputs:
        tensor.requires_grad_(trial.has_gradients and tensor.is_floating_point())
    is_half = setup.dtype in (torch.float16, torch.bfloat16)
    with torch.autocast(setup.device.type, setup.dtype if is_half else None, enabled=autocast and is_half):
        outputs = list(_tensors_in(function(*inputs)))
    if not trial.has_gradients:
        return outputs

    # Each output gets a gradient that varies between its elements. A constant one would hide a mistake in indexing.
    differentiable = [output for output in outputs if output.requires_grad]
    output_gradients = [_varied_like(output) for output in differentiable]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(differentiable, leaves, output_gradients, materialize_grads=True)
    return [output.detach() for output in outputs] + list(gradients)


def _varied_like(tensor: Tensor) -> Tensor:
    positions = torch.arange(1, tensor.numel() + 1, device=tensor.device, dtype=torch.float32)
    return positions.sin_().view(tensor.shape).to(tensor.dtype)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    for item in value:
        yield from _tensors_in(item)


def _seconds(function: Callable[..., Any], trial: Trial, setup: TrialSetup) -> float:
    """Return the shortest time of a forward and backward pass in the training precision."""
    times = []
    for _ in range(TIMED_REPEATS):
        synchronize(setup.device)
        start = time.perf_counter()
        _run(function, trial, setup, autocast=True)
        synchronize(setup.device)
        times.append(time.perf_counter() - start)
    return min(times)


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished all the work that was queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)

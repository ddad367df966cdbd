"""The learning rate's course, as a multiple of its peak."""

import math

from raylm.settings.config import OptimSettings


def _eased(progress: float, linear: bool) -> float:
    return progress if linear else (1 - math.cos(math.pi * progress)) / 2


def decay_start(optim: OptimSettings, steps: int) -> int | None:
    """For `wsd`, the last step from which a longer run is the same."""
    return steps - round(optim.decay * steps) if optim.schedule == "wsd" else None


def lr_scale(optim: OptimSettings, step: int, steps: int) -> float:
    """For the step that follows `step` finished ones."""
    warmup = optim.warmup * steps if optim.warmup < 1 else optim.warmup
    fall, linear = 1 - optim.final_lr_scale, optim.schedule.endswith("linear")
    if optim.schedule.startswith("one-cycle"):  # PyTorch's, which rises from a hundredth and ends on its last step.
        peak = max(0.0, warmup - 1)
        if step < peak:
            return 0.01 + 0.99 * _eased(step / peak, linear)
        return 1 - fall * _eased((step - peak) / max(steps - 1 - peak, 1e-9), linear)
    rise = min(1.0, (step + (not optim.warmup_from_zero)) / warmup) if warmup else 1.0
    if optim.schedule == "constant":
        return rise
    start = decay_start(optim, steps)
    if start is not None:
        return rise * (1 - fall * max(0, step - start) / max(1, steps - start))
    return rise * (1 - fall * _eased(max(0, step - warmup) / max(1, steps - warmup), linear))

"""Learning-rate schedules. Each gives a step's learning rate as a fraction of the peak, `optim.lr`."""

import bisect
import math

from raylm.settings.config import OptimSettings
from raylm.terminal import plural

# The one-cycle schedules start at this fraction of the peak, like torch's OneCycleLR with div_factor=100.
ONE_CYCLE_START = 0.01
# A warm-up that ends between two steps misses the peak by a little, which is no mistake.
NEAR_PEAK = 0.99


def lr_scale(optim: OptimSettings, step: int, steps: int) -> float:
    """The fraction of the peak for a run of `steps` steps, of which `step` are already done."""
    warmup_steps = _warmup_steps(optim, steps)
    if optim.schedule.startswith("one-cycle"):
        return _one_cycle(optim, step, steps, warmup_steps)

    warmup = _linear_warmup(optim, step, warmup_steps)
    if optim.schedule == "constant":
        return warmup

    total_drop = 1 - optim.final_lr_scale
    start = decay_start(optim, steps)
    if start is not None:
        return warmup * (1 - total_drop * max(0, step - start) / max(1, steps - start))

    progress = max(0, step - warmup_steps) / max(1, steps - warmup_steps)
    return warmup * (1 - total_drop * _ramp(optim, progress))


def decay_start(optim: OptimSettings, steps: int) -> int | None:
    """The step after which a warmup-stable-decay (`wsd`) schedule decays, or None for any other schedule."""
    if optim.schedule != "wsd":
        return None
    return steps - round(optim.decay * steps)


def peak_warnings(optim: OptimSettings, steps: int) -> list[str]:
    """Return a warning if the learning rate never reaches `optim.lr`."""
    # Every schedule rises and then does not rise again, so a binary search finds its highest step.
    highest_step = bisect.bisect_left(
        range(steps - 1), True, key=lambda step: lr_scale(optim, step + 1, steps) <= lr_scale(optim, step, steps)
    )
    peak = lr_scale(optim, highest_step, steps)
    if peak == 1:
        return []

    warmup_steps = _warmup_steps(optim, steps)
    start = decay_start(optim, steps)
    if warmup_steps >= steps:
        cause = f"does not end within the run's {plural(steps, 'step')}. Lower optim.warmup"
    elif start is not None and warmup_steps > start:
        cause = f"overlaps the decay, which begins after step {start:,}. Lower optim.warmup or optim.decay"
    elif peak < NEAR_PEAK:
        cause = "ends between two steps. Give optim.warmup as a whole number of steps"
    else:
        return []
    return [
        f"The learning rate never reaches optim.lr={optim.lr:g}. It peaks at {optim.lr * peak:.3g}, because the "
        f"warm-up of {warmup_steps:,.10g} steps {cause}."
    ]


def _warmup_steps(optim: OptimSettings, steps: int) -> float:
    """A warm-up below 1 is a fraction of the run, and otherwise a number of steps."""
    return optim.warmup * steps if optim.warmup < 1 else optim.warmup


def _linear_warmup(optim: OptimSettings, step: int, warmup_steps: float) -> float:
    if not warmup_steps:
        return 1.0
    position = step if optim.warmup_from_zero else step + 1
    return min(1.0, position / warmup_steps)


def _one_cycle(optim: OptimSettings, step: int, steps: int, warmup_steps: float) -> float:
    """As in torch's OneCycleLR, the peak falls on the last step of the warm-up and the minimum on the run's last."""
    peak_step = max(0.0, warmup_steps - 1)
    if step < peak_step:
        return ONE_CYCLE_START + (1 - ONE_CYCLE_START) * _ramp(optim, step / peak_step)
    decay_steps = max(steps - 1 - peak_step, 1e-9)  # The floor avoids 0 / 0 if the peak is the last step.
    return 1 - (1 - optim.final_lr_scale) * _ramp(optim, (step - peak_step) / decay_steps)


def _ramp(optim: OptimSettings, progress: float) -> float:
    """Go from 0 to 1 as `progress` does, along a straight line or half a cosine wave."""
    if optim.schedule.endswith("linear"):
        return progress
    return (1 - math.cos(math.pi * progress)) / 2

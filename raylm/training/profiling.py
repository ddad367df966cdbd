"""`train.profile`: tracing some steps of rank 0 with torch's profiler, and splitting their time into phases.

The trace is in Chrome's JSON format, which Perfetto opens. The split is computed from that same file.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from raylm.errors import StorageError
from raylm.storage import Place
from raylm.storage.lock import Fence
from raylm.terminal import plural
from raylm.training.events import Notice
from raylm.training.logger import RunLogger
from raylm.training.step import TrainStep

PHASES = ("data", "forward", "backward", "exchange", "optimizer")
PREFIX = "raylm/"  # It starts the names of raylm's own spans in a trace.
WARMUP_STEPS = 3  # The first steps compile, choose fast paths and create the optimizer's state.
MAX_STEPS = 100  # A step adds megabytes to a trace, all of which the profiler holds in memory.
SILENT_LOG_LEVEL = "6"  # At any lower level, the profiler's library prints a line when it starts and stops.

Span = tuple[float, float]  # A start and an end, in microseconds.
TraceEvent = dict[str, Any]


def steps_to_trace(setting: int | tuple[int, int] | None, done: int, total: int) -> tuple[range, str | None]:
    """Return the steps to trace, numbered from 1, and a warning if they are not all that were asked for."""
    if setting is None:
        return range(0), None
    if isinstance(setting, int):
        first = done + 1 + max(0, min(WARMUP_STEPS, total - done - setting))
        wanted = range(first, first + setting)
    else:
        wanted = range(setting[0], setting[1] + 1)

    available = range(max(wanted.start, done + 1), min(wanted.stop, total + 1))
    steps = available[:MAX_STEPS]
    if steps and steps == wanted:
        return steps, None
    if steps != available:
        reason = f"a trace holds {MAX_STEPS} steps at most"
    elif done < total:
        reason = f"this command trains {_describe(range(done + 1, total + 1))}"
    else:
        reason = "no step is left to train"
    outcome = f"The trace will cover only {_describe(steps)}" if steps else "Nothing will be traced"
    return steps, f"train.profile asks for {_describe(wanted)}, but {reason}. {outcome}."


def _describe(steps: range) -> str:
    return f"step {steps.start:,}" if len(steps) == 1 else f"steps {steps.start:,} to {steps.stop - 1:,}"


class StepProfiler:
    """Traces `steps` on rank 0. On any other rank or step, it does nothing."""

    def __init__(self, steps: range, train_step: TrainStep, logger: RunLogger, fence: Fence) -> None:
        self.steps = steps if train_step.process_group.is_rank_zero else range(0)
        self.train_step = train_step
        self.logger = logger
        self.fence = fence
        self._on_gpu = train_step.device.type == "cuda"
        self._profile: profile | None = None
        self._last_traced = 0

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        """A block for one step, which is numbered from 1."""
        if step not in self.steps:
            yield
            return
        if self._profile is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", SILENT_LOG_LEVEL)
            activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._on_gpu else [ProfilerActivity.CPU]
            self._profile = profile(activities=activities, acc_events=True)
            self._profile.start()
            self.train_step.phase = self._phase
        self._last_traced = step
        with self._phase(f"step {step}"):
            yield
        if step == self.steps[-1]:
            self.close()

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with record_function(PREFIX + name):
            yield
            if self._on_gpu:
                # The host runs ahead of a GPU, so without a wait a phase would be charged for the kernels of the last.
                torch.cuda.current_stream(self.train_step.device).synchronize()

    def close(self) -> None:
        """Write and announce what has been traced, which is less than was asked for if the run ends early."""
        if self._profile is None:
            return
        finished = self._profile
        self._profile = None
        self.train_step.phase = nullcontext
        finished.stop()

        traced = range(self.steps.start, self._last_traced + 1)
        with tempfile.TemporaryDirectory(prefix="raylm-") as folder:
            draft = Path(folder, "trace.json")
            finished.export_chrome_trace(str(draft))
            events = json.loads(draft.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
            self.logger.emit(Notice(format_split(split_of_step(events, on_gpu=self._on_gpu), traced)))
            self._store(draft, f"profile/trace-steps-{traced[0]}-{traced[-1]}.json")

    def _store(self, draft: Path, name: str) -> None:
        try:
            file = self.logger.watch.locate().place / name
            with self.fence.guarding():
                Place.of(draft).copy_to(file)
        except StorageError as error:
            self.logger.warn(f"The trace could not be stored, and training goes on. {error}")
        else:
            self.logger.emit(Notice(f"Open the trace in Perfetto (https://ui.perfetto.dev): {file}"))


def split_of_step(events: Iterable[TraceEvent], *, on_gpu: bool) -> dict[str, float]:
    """Return a step's mean time in each phase, and in "other", in microseconds.

    Collectives also run during other phases, as DDP's do in the backward pass. The time in which one runs and nothing
    is computed counts as "exchange". A collective that is hidden behind computation costs nothing.
    """
    steps: list[Span] = []
    phases: dict[str, list[Span]] = {name: [] for name in PHASES}
    collectives: list[Span] = []
    computing: list[Span] = []
    for event in events:
        if event.get("ph") != "X":  # Only this kind of event has a duration.
            continue
        name = event["name"]
        category = event.get("cat")
        span = (event["ts"], event["ts"] + event["dur"])
        if category == "user_annotation" and name.startswith(PREFIX):
            phases.get(name.removeprefix(PREFIX), steps).append(span)
        elif on_gpu:
            if category == "kernel":
                (collectives if name.startswith("nccl") else computing).append(span)
        elif name.startswith("gloo:"):
            collectives.append(span)
        elif name.startswith(("aten::", "Compiled")):
            computing.append(span)

    busy = _merged(computing)
    exchanging = _merged(_without(_merged(collectives), busy) + phases["exchange"])
    totals = {name: _length(_without(_merged(spans), exchanging)) for name, spans in phases.items()}
    totals["exchange"] = _length(steps) - _length(_without(_merged(steps), exchanging))
    totals["other"] = _length(steps) - sum(totals.values())
    return {name: max(0.0, total) / len(steps) for name, total in totals.items()}


def format_split(split: dict[str, float], steps: range) -> str:
    total = sum(split.values())
    lines = [f"Profile of {_describe(steps)}: {total / 1000:,.1f} ms a step, as a mean of {plural(len(steps), 'step')}"]
    lines += [f"  {name:<9} {time / 1000:>10,.1f} ms {time / total:>5.0%}" for name, time in split.items()]
    return "\n".join(lines)


def _length(spans: list[Span]) -> float:
    return sum(end - start for start, end in spans)


def _merged(spans: list[Span]) -> list[Span]:
    """The same time as sorted spans that do not overlap."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def _without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """The time of `spans` that lies outside `holes`. Both must be merged."""
    remaining = []
    index = 0
    for start, end in spans:
        while index < len(holes) and holes[index][0] < end:
            hole_start, hole_end = holes[index]
            if hole_start > start:
                remaining.append((start, hole_start))
            start = max(start, hole_end)
            if hole_end > end:
                break  # This hole may reach into the next span.
            index += 1
        if start < end:
            remaining.append((start, end))
    return remaining

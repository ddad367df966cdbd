"""A run on the screen: a bar on a terminal, plain lines in a log."""

import time
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from raylm import terminal
from raylm.artifacts.run import Run
from raylm.data.dataset import Dataset
from raylm.data.read import files
from raylm.terminal import command, duration, facts, plural, say, short, warn
from raylm.training.events import Event, Notice, Recorded, Sampled, Started, Stepped

LINE_SECONDS = 5.0


class Monitor:
    def __init__(self) -> None:
        console = terminal.progress_console
        self.bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task("", visible=False)
        self.started: Started | None = None
        self.first: tuple[int, float] | None = None  # A step and its time, from which the time left follows.
        self.said = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._start(event)
            case Stepped():
                self._step(event)
            case Recorded(record) if "val/loss" in record:
                say(f"step {record['step']:,}  {scores(record, 'val/')}")
            case Sampled(record):
                say("\n".join(f"  │ {line}" for line in record["text"].strip("\n").split("\n")), "dim")
            case Notice(text, is_warning):
                (warn if is_warning else say)(text)

    def _start(self, event: Started) -> None:
        if not self.started:
            epochs = ", ".join(f"{n:.3g} epochs{f' of {name}' if name else ''}" for name, n in event.epochs.items())
            tokens = short(event.steps * event.tokens_per_step)
            facts({"Model": f"{event.parameters:,} parameters"})
            facts({"Length": f"{plural(event.steps, 'step')}, {tokens} tokens, {epochs}"})
        where = f"{plural(event.workers, 'worker')} ({event.device}, {event.precision})"
        say(f"Resuming at step {event.step:,} on {where}." if event.step else f"Training from step 0 on {where}.")
        self.started, self.first = event, None
        self.bar.update(self.task, total=event.steps, completed=event.step, visible=True)
        if not self.bar.disable:
            self.bar.start()

    def _step(self, event: Stepped) -> None:
        now, steps = time.monotonic(), self.started.steps if self.started else event.step
        if self.bar.disable and self.first and now - self.said < LINE_SECONDS:
            return
        first_step, first_time = self.first = self.first or (event.step, now)
        status = "skipped" if event.loss is None else f"loss {event.loss:.3f}"
        status += f"  {short(event.tokens_per_s)} tokens/s"
        if event.step > first_step:
            status += f"  {duration((now - first_time) / (event.step - first_step) * (steps - event.step))} left"
        self.bar.update(self.task, completed=event.step, description=status)
        if self.bar.disable:
            say(f"step {event.step:,}/{steps:,}  {status}")
            self.said = now


def scores(metrics: dict[str, Any], prefix: str = "") -> str:
    text = f"{'validation ' * bool(prefix)}loss {metrics[f'{prefix}loss']:.4f}"
    for key, form in (("unigram_loss", "unigram {:.2f}"), ("accuracy", "accuracy {:.1%}")):
        if prefix + key in metrics:
            text += "  " + form.format(metrics[prefix + key])
    return text + (f"  {bits:.3f} bits/byte" if (bits := metrics.get(f"{prefix}bits_per_byte")) else "")


def data_facts(dataset: Dataset) -> dict[str, str]:
    lines = {"Data": f"{dataset.path} ({dataset.vocabulary.size:,} ids)"}
    for split, totals in dataset.splits.items():
        lines[split.capitalize()] = f"{plural(totals['documents'], 'document')}, {plural(totals['tokens'], 'token')}"
    if counts := dataset.manifest["counts"]:
        lines["Noted"] = "; ".join(f"{what}: {count:,}" for what, count in counts.items())
    if passed_over := dataset.manifest["passed_over"]:
        lines["Not read"] = files.describe(passed_over)
    return lines


def result_facts(run: Run, is_text: bool) -> dict[str, str]:
    report = run.report
    speed = f"{short(report['tokens_per_s'])} tokens/s, {report['utilisation']:.0%} of the device's peak"
    lines = {"Trained": f"{plural(report['steps'], 'step')} in {duration(report['train_seconds'])} ({speed})"}
    lines |= {name: scores(report[key]) for name, key in (("Validation", "val"), ("Test", "test")) if report[key]}
    lines["Model"] = run.best
    lines["Next"] = command("generate", run.path, "--prompt", "The" if is_text else "0")
    lines[""] = command("report", run.path)
    return lines

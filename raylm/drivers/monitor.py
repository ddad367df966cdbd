"""What the terminal shows of a run: its data, its progress and its result."""

import math
import time
from typing import Any, NamedTuple, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from raylm import codecs, terminal
from raylm.artifacts.leaks import LEAK_KEY, noting_leak
from raylm.artifacts.run import Run
from raylm.artifacts.seen_prompts import example_prompt
from raylm.data.dataset import Dataset
from raylm.data.read import files
from raylm.results import task_scores
from raylm.terminal import command, duration, facts, plural, say, short, size, warn
from raylm.training.events import Event, Notice, Recorded, Sampled, Started, Stepped
from raylm.training.tasks.suite import from_metrics

LOG_INTERVAL_SECONDS = 5.0  # The least time between two progress lines, where there is no bar.
WALL_TIME_LABELS = {
    "steps": "in steps",
    "data": "waiting for data",
    "evaluation": "evaluating",
    "saving": "saving",
    "restarts": "starting and restarting",
}


class _TimedStep(NamedTuple):
    step: int
    time: float


class Monitor:
    """A listener that shows the training loop's events: with a progress bar on a terminal, as plain lines in a log."""

    def __init__(self) -> None:
        console = terminal.progress_console
        self.has_bar = console.is_terminal
        self.bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self.has_bar,
        )
        self.task = self.bar.add_task("", visible=False)
        self.started: Started | None = None
        self.first_step: _TimedStep | None = None  # The time left is estimated from the speed since this step.
        self.last_line_time = 0.0
        self.progress_line = terminal.ProgressLine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._on_start(event)
            case Stepped():
                self._on_step(event)
            case Recorded(record):
                _show_evaluation(record)
            case Sampled(record):
                lines = record["text"].strip("\n").split("\n")
                say("\n".join(f"  │ {line}" for line in lines), "dim")
            case Notice(text, is_warning=True):
                warn(text)
            case Notice(text):
                say(text)

    def _on_start(self, event: Started) -> None:
        """This event comes again each time that the workers restart."""
        if self.started is None:
            tokens = short(event.steps * event.tokens_per_step)
            epochs = format_epochs(event.epochs, unit=" epochs")
            facts({"Model": f"{event.parameters:,} parameters"})
            facts({"Length": f"{plural(event.steps, 'step')}, {tokens} tokens, {epochs}"})
        action = f"Resuming at step {event.step:,}" if event.step else "Training from step 0"
        say(f"{action} on {plural(event.workers, 'worker')} ({event.device}, {event.precision}).")

        self.started = event
        self.first_step = None
        self.bar.update(self.task, total=event.steps, completed=event.step, visible=True)
        if self.has_bar:
            self.bar.start()

    def _on_step(self, event: Stepped) -> None:
        now = time.monotonic()
        if self.first_step is None:
            self.first_step = _TimedStep(event.step, now)
        elif not self.has_bar and now - self.last_line_time < LOG_INTERVAL_SECONDS:
            return

        total_steps = self.started.steps if self.started else event.step
        status = "skipped" if event.loss is None else f"loss {event.loss:.3f}"
        status += f"  {short(event.tokens_per_s)} tokens/s"
        timed_steps = event.step - self.first_step.step
        if timed_steps > 0:
            seconds_per_step = (now - self.first_step.time) / timed_steps
            status += f"  {duration(seconds_per_step * (total_steps - event.step))} left"

        self.bar.update(self.task, completed=event.step, description=status)
        if not self.has_bar:
            self.progress_line.update(f"step {event.step:,}/{total_steps:,}  {status}")
            self.last_line_time = now


def _show_evaluation(record: dict[str, Any]) -> None:
    """Print the scores of a record, which has none unless its step was evaluated."""
    for prefix, label in (("", ""), ("average/", "averaged weights: ")):
        start = f"step {record['step']:,}  {label}"
        if f"{prefix}val/loss" in record:
            say(f"{start}validation {_format_scores(record, prefix=f'{prefix}val/')}")
        for name, scores in from_metrics(record, prefix).items():
            say(f"{start}{name}  {task_scores.describe(scores)}")


def format_epochs(epochs: dict[str, float], unit: str = "") -> str:
    """Such as "2.5 of web, 1 of code". The only source of a run without a mixture has the empty name."""
    parts = []
    for source, count in epochs.items():
        suffix = f" of {source}" if source else ""
        parts.append(f"{count:.3g}{unit}{suffix}")
    return ", ".join(parts)


def _format_scores(metrics: dict[str, Any], prefix: str = "") -> str:
    """One line for an evaluation whose keys start with `prefix`."""
    parts = [f"loss {metrics[prefix + 'loss']:.4f}"]
    if prefix + "unigram_loss" in metrics:
        parts.append(f"unigram {metrics[prefix + 'unigram_loss']:.2f}")
    if prefix + "accuracy" in metrics:
        parts.append(f"accuracy {metrics[prefix + 'accuracy']:.1%}")
    if metrics.get(prefix + "bits_per_byte"):
        parts.append(format_bits_per_byte(metrics, prefix))
    return "  ".join(parts)


def format_bits_per_byte(metrics: dict[str, Any], prefix: str = "") -> str:
    """The figure with its unit, marked if it is a bound, or if the tokenizer lost text that it counts."""
    text = f"{metrics[prefix + 'bits_per_byte']:.3f} bits/byte"
    if metrics.get(prefix + "is_bound"):
        text = f"≤ {text}"
    lost_fraction = metrics.get(prefix + "lost_fraction")
    if lost_fraction:
        text += f" (reads too low: the tokenizer lost {100 * lost_fraction:.3g}% of the text)"
    return text


def data_facts(dataset: Dataset) -> dict[str, str]:
    """The labelled lines that describe a prepared data set."""
    lines = {"Data": f"{dataset.path} ({dataset.vocabulary.size:,} ids)"}
    codec = dataset.vocabulary.codec
    if codec:
        lines["Codec"] = f"{codec.name}; bits/byte refer to the bytes of its stream"
    for split, totals in dataset.splits.items():
        unit = "example" if dataset.has_only_examples else "document"
        line = f"{plural(totals['documents'], unit)}, {plural(totals['tokens'], 'token')}"
        if dataset.example_kinds:
            line += f", of which {totals['scored_tokens']:,} are scored"
        lines[split.capitalize()] = line
    counts = dataset.manifest["counts"]
    if counts:
        lines["Noted"] = "; ".join(_format_count(what, count) for what, count in counts.items())
    skipped_files = dataset.manifest["passed_over"]
    if skipped_files:
        lines["Not read"] = files.describe(skipped_files)
    return lines


def _format_count(what: str, count: int) -> str:
    return f"{what}: {size(count)}" if what.startswith("bytes ") else f"{what}: {count:,}"


def result_facts(run: Run, dataset: Dataset) -> dict[str, str]:
    """The labelled lines that sum up a completed run and suggest the next commands."""
    report = run.report
    speed = f"{short(report['tokens_per_s'])} tokens/s, {report['utilisation']:.0%} MFU"
    lines = {"Trained": f"{plural(report['steps'], 'step')} in {duration(report['train_seconds'])} ({speed})"}
    if "wall_seconds" in report:
        parts = report["wall_seconds"].items()
        lines["Time"] = ", ".join(f"{duration(seconds)} {WALL_TIME_LABELS[kind]}" for kind, seconds in parts)
    if report["val"]:
        lines["Validation"] = _format_scores(report["val"])
        if report["val"]["loss"] > report["val"].get("unigram_loss", math.inf):
            lines["Validation"] += "  (worse than the unigram baseline)"
    if report["test"]:
        lines["Test"] = _format_scores(report["test"])
    lines |= task_scores.as_facts(report.get("tasks", {}))
    lines["Model"] = run.best
    best_step = report.get("best", {}).get("step", report["steps"])
    if best_step != report["steps"]:
        lines["Weights"] = (
            f"The model and any test score are from step {best_step:,}. Other scores are the last step's."
        )
    if "average" in report:
        lines["Averaged"] = run.average
        if report["average"]["val"]:
            lines["Averaged"] += f"  (validation {_format_scores(report['average']['val'])})"
        lines |= task_scores.as_facts(report["average"].get("tasks", {}), label="Averaged, task")
    leak = report.get(LEAK_KEY)
    if leak:
        scores = lines.keys() - {"Trained", "Time", "Model", "Weights"}
        lines |= {label: noting_leak(lines[label], leak) for label in scores}
        lines["Leak"] = leak
    lines["Next"] = command("generate", run.path, *_first_prompt(dataset))
    lines[""] = command("report", run.path)  # The empty label continues "Next".
    return lines


def _first_prompt(dataset: Dataset) -> list[str]:
    """The flags with which `raylm generate` works on a model of this data set."""
    if dataset.vocabulary.is_text:
        if not dataset.has_only_examples:
            return ["--prompt", "The"]
        return ["--chat"] if "chats" in dataset.example_kinds.values() else ["--prompt", "YOUR_PROMPT"]

    codec = dataset.vocabulary.codec
    if codec is None:
        return ["--prompt", "0"]
    out = [] if codec.name == codecs.UNKNOWN else ["--out", "speech.wav"]
    example = example_prompt(dataset)
    if not example:
        return out
    *fields, (_, words) = example.items()
    return ["--prompt", words, *(word for name, value in fields for word in ("--field", f"{name}={value}")), *out]

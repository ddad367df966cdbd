"""What the terminal shows of a comparison: what was levelled, what it will cost, and its trials as they end."""

import re
import time

from raylm import terminal
from raylm.drivers.compare import evidence
from raylm.drivers.compare.entrants import Lineup, refusal
from raylm.drivers.compare.schedule import Schedule, Work
from raylm.results.comparison.wording import budget_text
from raylm.settings.study import Study, label
from raylm.terminal import duration, facts, plural, say, short, show, table, warn


class Display:
    def __init__(self, study: Study, lineup: Lineup, schedule: Schedule) -> None:
        self.study = study
        self.lineup = lineup
        self.schedule = schedule
        self.warned: set[str] = set()
        self.start_time = time.monotonic()
        self.seconds_in_steps = 0.0  # Of the trials that have completed since then.

    def announce_start(self, is_only_plan: bool = False) -> None:
        """With `is_only_plan`, this is the command's result. It then goes to standard output, if that is free."""
        is_result = is_only_plan and not terminal.result_console.quiet
        console = terminal.result_console if is_result else terminal.progress_console
        found = evidence.collect(self.study, self.lineup, self.schedule)
        facts({"Folder": self.schedule.folder.place}, console)
        console.print("All candidates get the same data, tokenizer, context and held-out text:")
        lines = {**found.levelled, "Rates chosen on": found.search_text, "Scored on": found.test_text}
        facts({f"  {name}": value for name, value in lines.items()}, console)

        header = ["candidate", "parameters", "FLOPs a token", "budget", "steps", "epochs"]
        show(table(header, self._plan_rows()), console)
        facts(self._cost(), console)
        for failure in self.lineup.failures:
            verb = "is refused." if failure.kind == "refused" else "cannot be built:"
            warn(f"{label(failure.candidate, failure.size)} {verb} {failure.reason}")
        self._warn_of_news()

    def _plan_rows(self) -> list[list[object]]:
        rows: list[list[object]] = []
        for cell in self.schedule.cells:
            entrant = cell.entrant
            steps = "to be timed" if cell.steps is None else f"{cell.steps:,}"
            epochs = f"{max(entrant.loader.epochs(cell.steps).values()):.2g}" if cell.steps else ""
            sizes = [short(entrant.parameters), short(entrant.flops_per_token)]
            rows.append([entrant.variant, *sizes, budget_text(cell.budget, self.study.compare.unit), steps, epochs])
        return rows

    def _cost(self) -> dict[str, str]:
        """The runs that are certain to be needed, and those that the searches may add."""
        schedule = self.schedule
        settings = schedule.settings
        unfinished = schedule.unfinished()
        done = len(schedule.work) - len(unfinished)
        runs = schedule.folder.expected - done
        cost = sum(cell.trials_to_come(settings) * cell.budget for cell in schedule.cells)
        for work in unfinished:
            if work.trial.role != "timing":
                cost += work.cell.budget * schedule.steps_to_train(work) / work.trial.steps

        lines = {"Cost": f"{plural(runs, 'run')} and at most {self._amount(cost)}" if runs else "nothing to train"}
        if done:
            lines["Cost"] += f"; {plural(done, 'run')} of earlier commands can be used"
        searching = [cell for cell in schedule.cells if cell.trials_to_come(settings)]
        limit = settings.lr_trials + settings.lr_extensions
        extensions = [(limit - max(len(cell.searches), settings.lr_trials), cell.budget) for cell in searching]
        further_runs = sum(count for count, _ in extensions)
        if further_runs:
            further_cost = self._amount(sum(count * budget for count, budget in extensions))
            lines[""] = f"searches that end at an edge may add up to {plural(further_runs, 'run')} and {further_cost}"
        return lines

    def _amount(self, cost: float) -> str:
        return (
            budget_text(cost, "flops", digits=3)
            if self.schedule.settings.flops
            else f"{duration(cost)} of training steps"
        )

    def announce_end(self, work: Work) -> None:
        trial, cell = work
        self.seconds_in_steps += trial.own_seconds
        folder = self.schedule.folder
        done = sum(other.status != "unfinished" for other in folder.trials)
        subject = {
            "timing": str(cell.entrant.variant),
            "search": f"{evidence.describe(cell)}, rate {trial.lr:g}",
            "seed": f"{evidence.describe(cell)}, seed {trial.seed}",
        }[trial.role]

        if trial.status == "failed":
            outcome = "failed"
            self._warn_once(
                f"{cell.entrant.variant} failed in {trial.name}: {trial.reason}",
                about=f"{trial.fingerprint} {trial.reason}",
            )
        elif trial.status == "diverged" or trial.score is None:
            outcome = "diverged"
        elif trial.role == "timing":
            outcome = f"{trial.seconds_per_step:.3g} s a step"
        else:
            split = "test" if trial.role == "seed" else "validation"
            outcome = f"{'≤ ' if trial.is_bound else ''}{trial.score:.4f} bits/byte on the {split} split"
        say(f"[{done}/{folder.expected}] {subject}: {outcome}")
        self._warn_of_news()

    def announce_time(self, concurrency: int) -> None:
        seconds = time.monotonic() - self.start_time
        say(
            f"That took {duration(seconds)}. The runs that completed have spent {duration(self.seconds_in_steps)} in "
            f"training steps, {concurrency} at a time."
        )

    def pass_on_warning(self, work: Work, text: str) -> None:
        """A search tries poor rates on purpose, so only the warnings of the fresh seeds are worth reading."""
        if work.trial.role == "seed":
            self._warn_once(f"{evidence.describe(work.cell)}: {text}", about=re.sub(r"\d", "", text))

    def _warn_of_news(self) -> None:
        for candidate, leak in self.schedule.leaks.items():
            self._warn_once(f"{candidate} is refused. {refusal(leak)}")
        for cell in self.schedule.cells:
            if cell.steps == 0:
                self._warn_once(f"{evidence.describe(cell)} is left out. {evidence.too_small(cell)}")
        for note in evidence.cautions(self.schedule):
            self._warn_once(note)

    def _warn_once(self, text: str, about: str | None = None) -> None:
        """Many runs give the same warning. Those that are `about` the same thing count as one."""
        if (about or text) not in self.warned:
            self.warned.add(about or text)
            warn(text)

"""Collects what a comparison has found, with its caveats, for `raylm.results.comparison` to analyse."""

import statistics
from collections.abc import Iterator
from functools import partial

from raylm.artifacts.comparison_folder import Trial
from raylm.data.dataset import Dataset
from raylm.drivers.compare.entrants import Lineup, refusal
from raylm.drivers.compare.schedule import Cell, Schedule, can_branch
from raylm.results import task_scores
from raylm.results.comparison.records import Evidence, Failure, ScoredRun, Search
from raylm.results.comparison.wording import cell_text
from raylm.settings.section import flatten
from raylm.settings.study import Study
from raylm.terminal import plural, short, size
from raylm.training.schedule import peak_warnings

MIN_USEFUL_STEPS = 20  # Below this, rounding to whole steps alone can miss a budget by more than 2.5%.
# Up to about four epochs, repeated data is nearly as good as new (Muennighoff et al., arXiv 2305.16264).
MAX_HARMLESS_EPOCHS = 4
MIN_GAIN_OVER_UNIGRAM = 0.1  # A candidate whose loss is not this fraction below the baseline's gets a note.
NOT_FINISHED = "It has not finished. The same command goes on."


def collect(study: Study, lineup: Lineup, schedule: Schedule) -> Evidence:
    cells = schedule.cells
    dataset = lineup.dataset
    failures = list(lineup.failures)
    failures += [Failure(candidate=name, kind="refused", reason=refusal(leak)) for name, leak in schedule.leaks.items()]
    failures += [failure for cell in cells for failure in _failures_of(cell)]
    rows = study.shared.train.eval_rows
    return Evidence(
        name=study.name,
        path=str(schedule.folder.place),
        candidates=study.candidates,
        unit=study.compare.unit,
        runs=[_run(cell, trial, schedule) for cell in cells for trial in cell.seeds if trial.status == "completed"],
        searches=[_search(cell) for cell in cells if cell.search and cell.search.is_over],
        failures=failures,
        data=f"{_corpus(study)} ({short(dataset.totals('train')['tokens'])} tokens)",
        search_text=f"up to {plural(rows, 'sequence')} of the validation split ({_extent(dataset, 'validation')})",
        test_text=f"the test split ({_extent(dataset, 'test')})",
        levelled=levelled(study, lineup),
        parameter_counting="all parameters, including the embeddings and the output matrix",
        notes=[*cautions(schedule), *_notes_on_runs(schedule), *_notes_on_scores(schedule)],
    )


def levelled(study: Study, lineup: Lineup) -> dict[str, str]:
    """Describe each setting that all candidates share, and what a recipe had instead."""
    data = study.shared.data
    values = flatten({"data": data.model_dump()})
    codec = lineup.dataset.vocabulary.codec
    lines = {
        "data.path": _corpus(study),
        **({"data.codec": codec.name} if codec else {"data.tokenizer": data.tokenizer}),
        "data.vocab_size": f"{lineup.dataset.vocabulary.size:,}",
        "data.seq_len": f"{data.seq_len:,}",
    }
    for key, by_candidate in study.levelling.overruled.items():
        replaced = ", ".join(f"{value} for {name}" for name, value in by_candidate.items())
        value = lines.get(key, "unset" if values.get(key) is None else values[key])
        lines[key] = f"{value}, in place of {replaced}"

    for entrant in lineup.entrants:
        if entrant.dataset.tokenizer.hash != lineup.dataset.tokenizer.hash:
            lines["data.tokenizer"] += f"; {entrant.variant} has its own, of {entrant.dataset.vocabulary.size:,} ids"
        if entrant.config.data.seq_len != data.seq_len:
            lines["data.seq_len"] += f"; {entrant.variant} has its own, {entrant.config.data.seq_len:,}"
    return lines


def _corpus(study: Study) -> str:
    data = study.shared.data
    if data.mixture:
        return f"a mixture of {', '.join(data.mixture)}"
    return ", ".join(data.path) if isinstance(data.path, list) else str(data.path)


def _extent(dataset: Dataset, split: str) -> str:
    totals = dataset.totals(split)
    if dataset.vocabulary.codec:
        return plural(totals["documents"], "recording")
    if dataset.example_kinds:
        return f"{plural(totals['documents'], 'record')}, without the prompts"
    return f"{plural(totals['documents'], 'document')}, {size(totals['bytes'])}"


def describe(cell: Cell) -> str:
    """Such as "gpt-tiny at 1e12 FLOPs"."""
    variant = cell.entrant.variant
    return cell_text(variant.candidate, cell.budget, variant.size, "seconds" if cell.timing else "flops")


def cautions(schedule: Schedule) -> list[str]:
    """Return a sentence for each way in which a budget or the data suits a candidate badly."""
    notes = [note for cell in schedule.cells for note in _cautions_of(cell)]
    codecs = {entrant.dataset.vocabulary.codec for entrant in schedule.entrants}
    for codec in filter(None, codecs):
        notes.append(
            f"The corpus is speech, so a byte is one of the stream of {codec.name}, and not one of text. A model that "
            "knows only the codec's layout scores about 8 bits per byte. The scores do not compare across codecs."
        )
    fittings = {(entrant.dataset.tokenizer.hash, entrant.config.data.seq_len) for entrant in schedule.entrants}
    for entrant in schedule.entrants:
        if len(fittings) > 1 and entrant.overlong_test_examples:
            notes.append(
                f"data.seq_len is too short for {plural(entrant.overlong_test_examples, 'test example')} in the tokens "
                f"of {entrant.variant}, so the candidates are not scored on the same text. Raise it."
            )
        lost = entrant.dataset.lost_fraction("test")
        if lost:
            notes.append(f"The tokenizer of {entrant.variant} loses {100 * lost:.3g}% of the test text.")
        if entrant.config.train.init_from:
            notes.append(f"{entrant.variant} starts from trained weights, whose cost its budget leaves out.")

    hardware = {cell.timing.hardware for cell in schedule.cells if cell.timing and cell.timing.hardware}
    if len(hardware) > 1:
        notes.append(
            f"The candidates were timed on different hardware ({'; '.join(sorted(hardware))}), so their seconds are "
            "not equal. Choose a new run.dir to time them all again."
        )
    return notes


def _cautions_of(cell: Cell) -> Iterator[str]:
    if not cell.steps:
        return
    if cell.steps < MIN_USEFUL_STEPS:
        yield f"{describe(cell)} trains only {plural(cell.steps, 'step')}. That budget is too small to judge it by."
    elif peak_warnings(cell.entrant.config.optim, cell.steps):
        steps = plural(cell.steps, "step")
        yield f"{describe(cell)} trains {steps}, and never reaches its peak rate. Lower optim.warmup."

    epochs = max(cell.entrant.loader.epochs(cell.steps).values())
    if epochs > MAX_HARMLESS_EPOCHS:
        yield (
            f"{describe(cell)} repeats the data {epochs:.3g} times, so its score also shows how it overfits. "
            "Add data, or lower the budget."
        )


def too_small(cell: Cell) -> str:
    if cell.timing:
        return f"The budget is too small for one step, which takes {cell.timing.seconds_per_step:.3g} s."
    return f"The budget is too small for one step, which takes {cell.entrant.flops_per_step:.3g} FLOPs."


def _notes_on_runs(schedule: Schedule) -> Iterator[str]:
    for cell in schedule.cells:
        warnings = [warning for trial in cell.seeds for warning in trial.warnings]
        if warnings:
            yield f"{describe(cell)}: {warnings[0]}"
        else:
            yield from _note_if_barely_trained(cell)
        crashed = [trial for trial in cell.searches.values() if trial.status == "failed"]
        if crashed and cell.seeds:
            yield f"{describe(cell)}: the search lacks the rate {crashed[0].lr:g}, which failed: {crashed[0].reason}"


def _note_if_barely_trained(cell: Cell) -> Iterator[str]:
    ratios = [trial.unigram_ratio for trial in cell.seeds if trial.unigram_ratio is not None]
    if not ratios:
        return
    gain = 1 - statistics.mean(ratios)
    if gain < MIN_GAIN_OVER_UNIGRAM:
        side = "below" if gain > 0 else "above"
        yield (
            f"{describe(cell)} has learned little: its test loss is {abs(gain):.1%} {side} "
            "that of the unigram baseline, a model that ignores the context. Raise the budget to judge it."
        )


def _notes_on_scores(schedule: Schedule) -> Iterator[str]:
    """Say what a score was measured on, where the tables do not show it."""
    candidates_by_note: dict[str, dict[str, None]] = {}
    for cell in schedule.cells:
        entrant = cell.entrant
        notes = ["The scores are those of the averaged weights"] if entrant.config.optim.average else []
        if entrant.builder.tasks:
            completed = [trial for trial in cell.seeds if trial.status == "completed"]
            notes += [note for trial in completed for note in _task_caveats(trial)]
        for note in notes:
            candidates_by_note.setdefault(note, {})[entrant.variant.candidate] = None
    for note, candidates in candidates_by_note.items():
        yield f"{note} for {', '.join(candidates)}."


def _task_caveats(trial: Trial) -> Iterator[str]:
    for task, scores in trial.tasks.items():
        if task_scores.is_incomplete(scores):
            yield f"The task {task} is not scored in full ({task_scores.item_count(scores)})"
        if scores.get("is_bound"):
            yield "The accuracies on tasks come from comparing bounds"


def _run(cell: Cell, trial: Trial, schedule: Schedule) -> ScoredRun:
    variant = cell.entrant.variant
    assert trial.score is not None
    return ScoredRun(
        candidate=variant.candidate,
        size=variant.size,
        budget=cell.budget,
        seed=trial.seed,
        bits_per_byte=trial.score,
        is_bound=trial.is_bound,
        flops=trial.flops,
        seconds=trial.seconds,
        parameters=cell.entrant.parameters,
        tokens=trial.tokens,
        lr=trial.lr,
        tasks=trial.tasks if cell.entrant.builder.tasks else {},
        # Such runs share their first steps, whether one branched off the other or both trained them.
        trunk=f"{variant}, rate {trial.lr:g}, seed {trial.seed}" if can_branch(cell.entrant) else None,
        path=schedule.folder.run(trial).path,
    )


def _search(cell: Cell) -> Search:
    assert cell.search is not None
    return Search(
        candidate=cell.entrant.variant.candidate,
        size=cell.entrant.variant.size,
        budget=cell.budget,
        scores={rate: cell.searches[rate].score for rate in cell.search.rates},
        lr=cell.search.best,
        is_at_edge=cell.search.is_at_edge,
    )


def _failures_of(cell: Cell) -> Iterator[Failure]:
    variant = cell.entrant.variant
    failure = partial(Failure, candidate=variant.candidate, size=variant.size, budget=cell.budget)

    def of_trial(trial: Trial, seed: int | None = None) -> Failure:
        if trial.status == "unfinished":
            return failure(kind="stopped", reason=NOT_FINISHED, seed=seed)
        return failure(kind="failed" if trial.status == "failed" else "diverged", reason=trial.reason, seed=seed)

    if cell.steps == 0:
        yield failure(kind="refused", reason=too_small(cell))
    elif cell.seeds:
        yield from (of_trial(trial, trial.seed) for trial in cell.seeds if trial.status != "completed")
    else:  # The timing or the search has not ended, or has ended without a score.
        lacking = [trial for trial in cell.trials if trial.status != "completed"] or cell.trials
        yield of_trial(min(lacking, key=lambda trial: trial.status != "unfinished"))

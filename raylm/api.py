"""The commands as Python functions, which the package exports as `raylm.pretrain` and so on.

A recipe is a built-in name (`raylm recipes` lists them), a YAML or JSON file, or a `Config`. An override is either
"key=value" or a mapping such as {"train.steps": 100}. docs/settings.md lists the keys. A path may be local or a URI.

A mistake in the settings or the input raises `UserError`. Each function checks its arguments first and imports its
implementation afterwards, so that such a mistake is reported without waiting for torch or Ray.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from raylm.data.build.cache_root import cache_root
from raylm.errors import UserError
from raylm.settings import gpus
from raylm.settings import recipe as recipes
from raylm.settings.config import Config
from raylm.settings.idle import warn_of_idle
from raylm.settings.recipe import DEFAULT, Override, Recipe
from raylm.storage import Place, storage_root

if TYPE_CHECKING:
    import pandas as pd

    from raylm.artifacts.run import Run
    from raylm.data.dataset import Dataset
    from raylm.data.loader import TrainedSequence
    from raylm.drivers.check.findings import Check
    from raylm.drivers.planning import Plan
    from raylm.results.cache import CacheTable
    from raylm.results.comparison.result import Comparison
    from raylm.results.model import Model
    from raylm.results.status_table import StatusTable
    from raylm.settings.study import Candidate

Path = str | os.PathLike[str]

_REPORT_MARKER = "· raylm</title>".encode()  # Every report contains this, so it tells a report from other files.
_CHECKED_WITHOUT_RECIPE = ("cluster.", "run.dir", "data.cache_dir", "train.precision", "train.compile")


def _load(recipe: Recipe, overrides: Sequence[Override]) -> Config:
    config = recipes.load(recipe, *overrides)
    warn_of_idle(config, given=recipes.parse(overrides, quietly=True))
    return config


def prepare(recipe: Recipe = DEFAULT, *overrides: Override) -> Dataset:
    """Tokenize and pack the recipe's corpus, and return the data set. If the cache already has it, it is reused.

    `pretrain` does this by itself. Call `prepare` to do it ahead of time, or to inspect the data.
    """
    config = _load(recipe, overrides)
    from raylm.cluster.session import Cluster
    from raylm.data.build.early_check import check_examples
    from raylm.drivers.jobs import JobBuilder

    if config.train.init_from:  # Finding that model may download it.
        check_examples(config.data)
    with Cluster(config.cluster) as cluster:
        return JobBuilder.of(config).prepare(cluster.map)


def batch(recipe: Recipe | Run = DEFAULT, *overrides: Override, step: int) -> list[TrainedSequence]:
    """Return the sequences that a step of a run trains on, each with its `source`, `epoch`, `ids` and `text`.

    An example with a prompt also has `scored`, which says for each id whether it is a target.

    Args:
        recipe: As in `pretrain`, or a run or its folder.
        overrides: As in `pretrain`.
        step: The step's number as in the metrics log, which counts from 1.
    """
    from raylm.drivers.batches import prepare_step

    _, sequences = prepare_step(recipe, overrides, step)
    return sequences


def pretrain(recipe: Recipe = DEFAULT, *overrides: Override) -> Run:
    """Prepare the data if needed, train a model, and return the finished run.

    Repeating the call resumes an unfinished run from its latest checkpoint, and returns a finished run as it is.

        run = raylm.pretrain("gpt-tiny", "data.path=corpus/", {"train.steps": 500})
        print(run.report["val"]["loss"])

    Args:
        recipe: A built-in recipe's name, a YAML or JSON file, or a `Config`.
        overrides: Settings to change, each as "key=value" or as a mapping.

    Raises:
        Stopped: The run was asked to stop, by Ctrl-C, SIGTERM or `stop`.
        Diverged: The loss or the gradient stopped being finite.
    """
    config = _load(recipe, overrides)
    from raylm.drivers import earlier_runs, pretraining

    config = earlier_runs.settings_as_begun(recipe, overrides, config)
    return pretraining.pretrain(config, recipes.name_of(recipe))


def plan(recipe: Recipe = DEFAULT, *overrides: Override, gpu: str | None = None, mfu: float | None = None) -> Plan:
    """Return the parameters, FLOPs, memory, tokens and epochs of a run, without training or allocating the model.

    Args:
        recipe: As in `pretrain`.
        overrides: As in `pretrain`. `cluster.workers` gives the number of GPUs.
        gpu: A GPU's name, such as "H100". The plan then says whether the run fits it, and how long it takes.
        mfu: The fraction of the GPU's peak speed to assume for the time. The default is 0.4.
    """
    config = _load(recipe, overrides)
    named_gpu = None if gpu is None else gpus.named(gpu)
    if mfu is not None and (named_gpu is None or not 0 < mfu <= 1):
        raise UserError(f"The MFU of {mfu} must be a fraction between 0 and 1, and it needs a GPU, such as --gpu H100.")
    from raylm.drivers import planning

    return planning.plan(config, named_gpu, mfu)


def check(*arguments: Recipe | Override) -> Check:
    """Check that the device, the storage, the fast paths and the collectives work, and measure each recipe named.

    A check that fails raises nothing. Look at the result's `ok` and `failures`.

        raylm.check("gpt-124m", "moe-128m-h100", "cluster.workers=8").ok

    Args:
        arguments: Any number of recipes, and overrides, which apply to each of them.
    """
    overrides: list[Any] = [argument for argument in arguments if recipes.is_override(argument)]
    changes = recipes.parse(overrides)
    named: list[Any] = [argument for argument in arguments if not recipes.is_override(argument)]
    if not named and any(not key.startswith(_CHECKED_WITHOUT_RECIPE) for key in changes):
        named = [DEFAULT]  # Any other setting has an effect only on a recipe that is measured.

    configs = [(recipes.name_of(recipe), recipes.load(recipe, changes)) for recipe in named]
    config = configs[0][1] if configs else recipes.load(DEFAULT, changes)
    if any(other.cluster != config.cluster for _, other in configs):
        raise UserError("These recipes have different cluster settings. Check them one at a time.")
    from raylm.drivers.check import driver

    return driver.check(config, configs)


def sweep(space: Path | Mapping[str, Any], *overrides: Override) -> pd.DataFrame:
    """Search for the best settings with Ray Tune. Repeating the call resumes the sweep.

    Args:
        space: A built-in space's name, a YAML or JSON file, or a mapping with the content of such a file.
        overrides: Settings for all trials, or changes to the space: `recipe`, `metric`, `sweep.*` and `search.*`.

    Returns:
        A table with one row for each trial, best first. Its `attrs["path"]` is the sweep's folder, and its
        `attrs["best"]` is the path of a recipe with the best settings.
    """
    from raylm.settings import space as spaces

    checked_space = spaces.load(space, *overrides)
    from raylm.drivers.sweep import driver

    return driver.sweep(checked_space).frame()


def compare(*arguments: Candidate | Override, dry_run: bool = False) -> Comparison:
    """Train candidates on the same data and budgets, and say which is better. Repeating the call resumes it.

        result = raylm.compare("gpt-tiny", Net, "data.path=corpus/", {"compare.flops": [1e12, 4e12]})
        print(result.verdict("gpt-tiny", "Net").sentence)

    Args:
        arguments: The candidates, each a recipe, "file.py:Name" or a class; or one study, as a file or as a mapping
            with the key "candidates". Overrides apply to all candidates, and `candidates.NAME.KEY` to one.
        dry_run: Prepare the data and print the cost, but train nothing.

    Returns:
        The scores and the verdicts. Its `path` is the folder with results.csv, the report and the figure.

    Raises:
        Stopped: The comparison was asked to stop, by Ctrl-C, SIGTERM or `stop`.
    """
    from raylm.settings import study as studies

    study = studies.load(*arguments)
    from raylm.drivers.compare import driver

    return driver.compare(study, dry_run)


def status(*folders: Path | Run) -> StatusTable:
    """Return what each run and sweep in these folders is doing, as a list of dicts. This changes nothing in them.

        [row["path"] for row in raylm.status("runs") if row["status"] == "crashed"]

    Args:
        folders: Runs, sweeps, or folders that hold some. The default is `runs/` in the storage root.
    """
    from raylm.results import run_folders
    from raylm.results.status import read_status
    from raylm.results.status_table import StatusTable

    places = [Place.of(_path(folder)) for folder in folders]
    found = run_folders.find_all(places) if places else run_folders.find(storage_root() / "runs")
    return StatusTable(asdict(row) for row in read_status(found))


def stop(run: Path | Run) -> bool:
    """Ask the run, sweep or comparison in this folder to save a checkpoint and stop. This does not wait for that.

    Returns:
        True if a process is working in the folder, and False if there was nothing to stop.
    """
    from raylm.drivers.stopping import STOP
    from raylm.storage.lock import LOCK, is_locked

    folder = Place.of(_path(run))
    if not any((folder / name).exists() for name in (LOCK, "run.json", "sweep.json", "comparison.json")):
        raise UserError(f"{folder} is not a run or sweep folder. Give the path that `raylm pretrain` printed.")
    if not is_locked(folder):
        return False
    (folder / STOP).write(b"")
    return True


def load(model: Path | Run, device: str = "auto") -> Model:
    """Load a trained model with its tokenizer.

        print(raylm.load("runs/first").generate("Once upon a time"))

    Args:
        model: A model folder, a checkpoint or a hub name. For a run or its folder, the best weights are loaded.
        device: "cpu", "cuda", or "auto" for a GPU if there is one.
    """
    from raylm.results.finding import find_model

    folder = find_model(_path(model))
    from raylm.results.model import Model

    return Model(folder, device)


def evaluate(model: Path | Run, *overrides: Override) -> dict[str, Any]:
    """Score a model and return its metrics.

    By default the metrics are those of the model's own validation split, with those of its test split, if it has one,
    under "test". With the override `data.path`, they are those of that whole corpus. With `eval.tasks`, each task's
    scores are under "tasks".

    Args:
        model: Anything that `load` takes.
        overrides: Settings under `data`, `eval` or `cluster`, `train.micro_batch_size` or `train.precision`.
    """
    changes = recipes.parse(overrides)
    from raylm.results import scoring

    return scoring.evaluate(_path(model), changes)


def export(model: Path | Run, out: Path) -> float:
    """Convert a model for the `transformers` library or the `rwkv` package, and check it by loading it there.

    Args:
        model: Anything that `load` takes.
        out: A new folder to write to.

    Returns:
        The largest difference between the logits of the exported model and those of the original.
    """
    from raylm.results.finding import find_model

    folder = find_model(_path(model))
    from raylm.convert import export

    return export.export(folder, Place.of(out))


def report(*runs: Path | Run, out: Path = "report.html") -> str:
    """Write a self-contained HTML page that compares runs and sweeps, and return its path.

    Args:
        runs: Runs, sweeps, or folders that hold some. They need not have finished.
        out: The file to write. An earlier report is overwritten, but no other file is.
    """
    from raylm.results.report import render

    file = Place.of(out)
    if file.exists() and (file.is_folder() or _REPORT_MARKER not in file.read()):
        raise UserError(f"{file} exists and is not a raylm report. Choose another file.")
    page = render([Place.of(_path(run)) for run in runs])
    file.write(page.encode())
    return str(file)


def cache(*overrides: Override, prune: bool = False, runs: Path | Run | Sequence[Path | Run] = ()) -> CacheTable:
    """Return what the cache holds and which runs use it, as a list of dicts.

    Args:
        overrides: `data.cache_dir`, for a cache outside the storage root.
        prune: Remove the data sets and imported models that no known run or sweep uses.
        runs: Further folders to search for runs, such as those that were moved.
    """
    changes = recipes.parse(overrides)
    folder = changes.pop("data.cache_dir", None)
    if changes:
        raise UserError(f"{next(iter(changes))} has no effect on the cache. The only setting here is data.cache_dir.")
    place = cache_root(folder)
    if (folder or place.exists()) and not place.is_folder():
        raise UserError(f"The cache {place} is not a folder. Give the data.cache_dir that the runs were given.")
    from raylm.results.cache import survey

    folders = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    return survey(place, [Place.of(_path(folder)) for folder in folders], prune)


def _path(where: Path | Run) -> str:
    return os.fspath(where) if isinstance(where, str | os.PathLike) else where.path

"""The search space of a sweep: a recipe, a metric, and the settings to search. Start at `load`.

A space is validated here, before anything heavy is imported. A point is one value for each searched key.
"""

import math
import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings.config import Config, Time
from raylm.settings.section import Count, Name, Natural, Section, flatten, nest, parse_brackets, parse_number

Point = dict[str, Any]
_Number = Annotated[float, BeforeValidator(parse_number)]
_Integer = Annotated[int, BeforeValidator(parse_number)]

KINDS = ("grid", "choice", "uniform", "log_uniform", "integer")  # The ways to give a dimension's values.
DEFAULT_TRIALS = 8  # For a space that is not a pure grid.
MAX_GRID_POINTS = 1_000_000  # A grid is visited in a shuffled order, which is held in memory.
MAX_TRIALS = 1_000_000  # Points times seeds.
MAX_SEEDS = 1_000
MAX_RUNGS = 1_000  # Of ASHA.
MAX_LISTED_VALUES = 1_000  # For one key. Each value is validated before the sweep starts.

_KIND_ALIASES = {"loguniform": "log_uniform", "log-uniform": "log_uniform"}
_NOT_SEARCHABLE = ("cluster.", "eval.", "run.", "wandb.", "train.eval_rows", "model.family")
_LOWER_IS_BETTER = {"loss", "perplexity", "bits", "error", "seconds", "bytes", "overload"}
_HIGHER_IS_BETTER = {"accuracy", "utilisation"}
_HIGHER_IS_BETTER_IN_TASKS = {"acc", "match", "em", "f", "mcc", "bleu", "chrf", "rouge"}  # "f" is the word in "f1".
_SPACE_KEYS = ("recipe", "metric", "sweep")  # An override of these changes the space itself, and not its recipe.


class Dimension(Section):
    """The values of one searched key. Exactly one of `KINDS` must be given."""

    grid: list[Any] | None = None
    """A list of values, each of which is combined with the values of the other grids."""
    choice: list[Any] | None = None
    """A list of values to draw from at random."""
    uniform: tuple[_Number, _Number] | None = None
    """A range `[low, high]` to draw from uniformly."""
    log_uniform: tuple[_Number, _Number] | None = None
    """A range `[low, high]` to draw from uniformly on a logarithmic scale."""
    integer: tuple[_Integer, _Integer] | None = None
    """A range `[low, high]` of whole numbers to draw from, including both ends."""
    times_recipe: bool = False
    """Treat the numbers as multiples of the recipe's own value, so that the space fits a recipe of any size."""

    @property
    def listed(self) -> list[Any] | None:
        """The values of a grid or a choice, or None for a range."""
        return self.choice if self.grid is None else self.grid

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        """The low and high ends of a range, or None for a grid or a choice."""
        return self.uniform or self.log_uniform or self.integer

    def _given_kinds(self) -> list[str]:
        return [kind for kind in KINDS if getattr(self, kind) is not None]

    def problem(self) -> str | None:
        """Return what is wrong with this dimension as the end of a sentence, or None if it is valid."""
        if len(self._given_kinds()) != 1:
            return f"needs exactly one of {', '.join(KINDS)}"
        if self.listed == []:
            return "lists no value"
        if self.listed and len(self.listed) > MAX_LISTED_VALUES:
            return f"lists {len(self.listed):,} values, and the limit is {MAX_LISTED_VALUES:,}; give a range instead"
        if self.bounds:
            low, high = self.bounds
            is_empty = low > high if self.integer else low >= high
            if is_empty:
                return f"has the empty range {list(self.bounds)}; write [low, high]"
            if self.log_uniform and low <= 0:
                return "needs a range above 0"
        return None

    def scaled(self, factor: float) -> Self:
        """Return this dimension with its numbers multiplied by `factor`. An integer factor gives integers."""
        (kind,) = self._given_kinds()
        products = [float(parse_number(multiple)) * factor for multiple in getattr(self, kind)]
        if isinstance(factor, int):
            return self.checked({kind: [round(product) for product in products]})
        # Six significant digits turn a product such as 0.30000000000000004 into 0.3.
        return self.checked({kind: [float(f"{product:.6g}") for product in products]})

    def draw(self, generator: random.Random) -> Any:
        """Draw one value at random."""
        if self.log_uniform:
            low, high = self.log_uniform
            return math.exp(generator.uniform(math.log(low), math.log(high)))
        if self.uniform:
            return generator.uniform(*self.uniform)
        if self.integer:
            return generator.randint(*self.integer)
        return generator.choice(self.listed or [])


class SweepSettings(Section):
    """How a space is searched."""

    method: Literal["grid", "random", "optuna"] = "grid"
    """`grid` visits the grid's points in a shuffled order and draws the other keys at random. `random` draws every key.
    `optuna` chooses each point from the results so far."""
    trials: Count | None = None
    """The number of points to try. The default for a pure grid is all its points. Otherwise it is 8, or the grid's size
    if that is larger."""
    time: Time | None = None
    """A time budget such as `2h`, counted from each start of the command. When it runs out, the running trials save a
    checkpoint and stop."""
    early_stopping: bool = False
    """Use ASHA to stop the trials that are behind the others at their evaluations."""
    grace: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """ASHA's grace period: the fraction of a trial that runs before it can be stopped."""
    reduction: Annotated[float, Field(gt=1)] = 3.0
    """ASHA's reduction factor N. One trial in N passes each rung, and the next rung is N times as far into the run."""
    seeds: Annotated[Count, Field(le=MAX_SEEDS)] = 1
    """The number of trials for each point, with seeds counting up from `train.seed`. Points are ranked by their mean,
    and ASHA decides on the first seed."""
    concurrency: Count | None = None
    """The maximum number of trials that run at once. The default is as many as fit on the cluster."""
    mode: Literal["min", "max"] | None = None
    """Whether to minimize or maximize the metric. The default follows from the last part of the metric's name: `max`
    for accuracies and speeds, and `min` otherwise."""
    seed: Natural = 0
    """The random seed for choosing points."""


class _SpaceFile(Section):
    """The keys of a space's YAML file."""

    recipe: Name = recipes.DEFAULT
    metric: Name = "val/loss"
    settings: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Dimension]
    sweep: SweepSettings = Field(default_factory=SweepSettings)


@dataclass(frozen=True)
class Space:
    """A validated search space."""

    name: str
    recipe: str
    metric: str
    changes: dict[str, Any]  # Overrides of the recipe that apply to all trials.
    search: dict[str, Dimension]
    sweep: SweepSettings

    @property
    def base(self) -> Config:
        """The settings that all trials share, with the recipe's own values for the searched keys."""
        return recipes.load(self.recipe, self.changes)

    def config(self, point: Point) -> Config:
        """Return the settings of the trial at this point."""
        return recipes.load(self.recipe, self.changes, point)

    @property
    def sign(self) -> int:
        """+1 to minimize the metric and -1 to maximize it, so that a lower `sign * metric` is always better."""
        mode = self.sweep.mode or mode_by_name(self.metric)
        return -1 if mode == "max" else 1

    @property
    def _grids(self) -> dict[str, list[Any]]:
        """The values that are combined with each other. The other methods draw from a grid like from a choice."""
        if self.sweep.method != "grid":
            return {}
        return {key: dimension.grid for key, dimension in self.search.items() if dimension.grid}

    @property
    def grid_size(self) -> int:
        """The number of combinations of the grids' values. Without grids, there is one, which is empty."""
        return math.prod(len(values) for values in self._grids.values())

    @cached_property
    def _grid_order(self) -> list[int]:
        # ASHA compares a trial with earlier ones. If the points came from worst to best, it would stop none of them.
        order = list(range(self.grid_size))
        random.Random(self.sweep.seed).shuffle(order)
        return order

    def _grid_point(self, index: int) -> Point:
        """Return the combination that `itertools.product` has at this index."""
        point = {}
        for key, values in reversed(self._grids.items()):
            index, position = divmod(index, len(values))
            point[key] = values[position]
        return point

    @property
    def size(self) -> int:
        """The number of points to try."""
        is_pure_grid = self._grids.keys() == self.search.keys()
        if is_pure_grid:
            return min(self.grid_size, self.sweep.trials or self.grid_size)
        return self.sweep.trials or max(DEFAULT_TRIALS, self.grid_size)

    def point(self, number: int) -> Point:
        """Return the point with this number, which is the same every time the sweep starts.

        Optuna does not use these points, because its own depend on the results.
        """
        generator = random.Random(f"{self.sweep.seed}/{number}")
        drawn = {key: dimension.draw(generator) for key, dimension in self.search.items()}
        return drawn | self._grid_point(self._grid_order[number % self.grid_size])

    def definition(self) -> dict[str, Any]:
        """Return what a resumed sweep must not change, apart from its base settings.

        It may try more points, run for longer, or run a different number of trials at once.
        """
        sweep = self.sweep.model_dump(exclude={"trials", "time", "concurrency"}, exclude_none=True)
        search = {
            key: dimension.model_dump(mode="json", exclude_defaults=True) for key, dimension in self.search.items()
        }
        return flatten({"metric": self.metric, "sweep": sweep, "search": search})


def mode_by_name(metric: str) -> Literal["min", "max"] | None:
    """Return the direction that a metric's name implies, or None if it implies none.

    Only whole words of the name's last part count. The parts before it may be the user's name for a source of data.
    """
    name = metric.rpartition("/")[2]
    words = set(re.findall("[a-z]+", name.lower()))
    if re.search(r"(^|_)per_(s|sec|second)$", name):
        return "max"
    if words & _LOWER_IS_BETTER:
        return "min"
    if words & _HIGHER_IS_BETTER or (task_of(metric) and words & _HIGHER_IS_BETTER_IN_TASKS):
        return "max"
    return None


def task_of(metric: str) -> str | None:
    """Return the name of the task in a metric such as "tasks/piqa/acc", or None if the metric is not a task's."""
    match = re.fullmatch(r"(?:average/)?tasks/([^/]+)/.+", metric)
    return match[1] if match else None


def built_in() -> dict[str, Path]:
    """Return the built-in spaces by name. They are inside the package in a wheel, and beside it in a checkout."""
    return recipes.packaged("tune_spaces") or recipes.packaged("../tune_spaces")


def load(space: str | os.PathLike[str] | Mapping[str, Any], *overrides: recipes.Override) -> Space:
    """Read a space from a built-in name, a file or a mapping, apply the overrides, and validate it."""
    if isinstance(space, Mapping):
        name = "space"
        values = dict(space)
    else:
        name = Path(space).stem
        values = recipes.read_mapping(os.fspath(space), built_in(), "space")

    space_changes, search_changes, fixed = _split_overrides(recipes.parse(overrides))
    values = _apply_space_changes(values, space_changes)

    # A key that an override fixes is no longer searched.
    search = _read_dimensions(values.get("search")) | _read_dimensions(nest(search_changes).get("search"))
    values["search"] = {key: dimension for key, dimension in search.items() if key not in fixed}

    file = _SpaceFile.checked(values)
    if not file.search:
        raise UserError("The space searches nothing. Add a key under `search`, as in `optim.lr: {grid: [0.01, 0.1]}`.")

    replaced = recipes.keys_replaced_by(fixed | search)
    settings = {key: value for key, value in flatten(file.settings).items() if key not in replaced}
    unresolved = Space(
        name=name,
        recipe=file.recipe,
        metric=file.metric,
        changes=settings | fixed,
        search=file.search,
        sweep=file.sweep,
    )
    _check_size(unresolved)
    resolved = {key: _resolve_dimension(unresolved, key, dimension) for key, dimension in file.search.items()}
    return replace(unresolved, search=resolved)


def _check_size(space: Space) -> None:
    if space.grid_size > MAX_GRID_POINTS:
        raise UserError(
            f"The grid has {space.grid_size:,} points, and the limit is {MAX_GRID_POINTS:,}. List fewer values, or "
            "draw from them with sweep.method=random."
        )
    trials = space.size * space.sweep.seeds
    if trials > MAX_TRIALS:
        raise UserError(
            f"The sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}. Lower sweep.trials or sweep.seeds."
        )
    rungs = -math.log(space.sweep.grace) / math.log(space.sweep.reduction)
    if space.sweep.early_stopping and rungs > MAX_RUNGS:
        raise UserError(f"ASHA would have more than {MAX_RUNGS:,} rungs. Raise sweep.reduction or sweep.grace.")


def _split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Split overrides into those of the space's own keys, those of `search`, and settings fixed for all trials."""
    space_changes = {}
    search_changes = {}
    fixed = {}
    for key, value in overrides.items():
        if key.partition(".")[0] in _SPACE_KEYS:
            space_changes[key] = value
        elif key.startswith("search."):
            search_changes[key] = value
        else:
            fixed[key] = value
    return space_changes, search_changes, fixed


def _apply_space_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides of `recipe`, `metric` and `sweep.*` to the content of a space's file."""
    unchanged = {key: value for key, value in values.items() if key != "sweep" and key not in changes}
    if "recipe" in changes and changes["recipe"] != values.get("recipe"):
        # A space's `settings` shrink its own recipe to fit a laptop, so they do not apply to another recipe.
        unchanged["settings"] = {}
    sweep = flatten({"sweep": values.get("sweep") or {}})
    return nest(sweep | dict(changes)) | unchanged


def _read_dimensions(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the entries of a `search` section by dotted key. Its keys may be nested, and a bare list means a grid."""
    if not isinstance(tree, Mapping):
        return {}
    dimensions: dict[str, Any] = {}
    for name, given in tree.items():
        key = f"{prefix}{name}"
        value = parse_brackets(given)
        found: dict[str, Any]
        if isinstance(value, list):
            found = {key: {"grid": value}}
        elif not isinstance(value, Mapping):
            found = {key: value}  # Validation reports this mistake.
        elif "." in key:
            found = {key: {_KIND_ALIASES.get(kind, kind): numbers for kind, numbers in value.items()}}
        else:
            # A key without a dot names a section, such as `optim`.
            found = _read_dimensions(value, f"{key}.")
        for repeated in found.keys() & dimensions.keys():
            raise UserError(f"search.{repeated} is given twice. Keep one of them.")
        dimensions |= found
    return dimensions


def _resolve_dimension(space: Space, key: str, dimension: Dimension) -> Dimension:
    """Validate a dimension, multiply out `times_recipe`, and convert its listed values to the setting's own type."""
    problem = dimension.problem()
    if problem:
        raise UserError(f"search.{key} {problem}.")
    if key.startswith(_NOT_SEARCHABLE):
        raise UserError(f"{key} cannot be searched: all trials must share it, or they could not be compared.")
    if dimension.times_recipe:
        dimension = _scale_by_recipe(space, key, dimension)

    values = [_convert_value(space, key, value) for value in dimension.listed or dimension.bounds or ()]
    if dimension.grid:
        return dimension.model_copy(update={"grid": values})
    if dimension.choice:
        return dimension.model_copy(update={"choice": values})
    # `isinstance` would count a boolean as an integer.
    if not dimension.integer and any(type(value) is int for value in values):
        raise UserError(f"search.{key} takes whole numbers. Give its range as `integer`.")
    return dimension


def _scale_by_recipe(space: Space, key: str, dimension: Dimension) -> Dimension:
    factor = flatten(space.base.model_dump()).get(key)
    if not factor or not isinstance(factor, int | float):
        raise UserError(f"search.{key} is in multiples of the recipe's value, which is {factor}. Set it to a number.")
    try:
        return dimension.scaled(factor)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"search.{key} has times_recipe, so its values must be numbers.") from None


def _convert_value(space: Space, key: str, value: Any) -> Any:
    """Return the value as the setting would hold it, such as 64 for "64"."""
    try:
        config = space.config({key: value})
    except UserError as error:
        is_invalid_by_itself = re.match(rf"Unknown setting|{re.escape(key)}=.* is not valid", str(error))
        if is_invalid_by_itself:
            raise UserError(f"search.{key}: {error}") from None
        # The value conflicts with another setting of the recipe, but may still work with other searched values.
        return value
    return flatten(config.model_dump(mode="json")).get(key, value)

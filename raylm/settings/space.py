"""A search space: a recipe, a metric and the settings to search. It is checked before anything heavy is imported."""

import itertools
import math
import os
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings.config import Config, Time
from raylm.settings.section import Count, Name, Natural, Section, flatten, nest, parse_brackets

KINDS = ("grid", "choice", "uniform", "log_uniform", "integer")
_NOT_SEARCHABLE = ("cluster.", "run.", "wandb.", "train.eval_rows", "model.family")
Point = dict[str, Any]


class Dimension(Section):
    """The values of one searched key. Give one of the five kinds."""

    grid: list[Any] | None = None
    """Values, crossed with those of the other grids."""
    choice: list[Any] | None = None
    """Values to draw from."""
    uniform: tuple[float, float] | None = None
    """`[low, high]`."""
    log_uniform: tuple[float, float] | None = None
    """`[low, high]`, even in the logarithm."""
    integer: tuple[int, int] | None = None
    """`[low, high]`, both included."""
    times_recipe: bool = False
    """The numbers are multiples of the recipe's own value, so the space fits a recipe of any size."""

    def problem(self) -> str | None:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            return f"needs exactly one of {', '.join(KINDS)}"
        if self.listed == []:
            return "lists no value"
        if self.bounds and (self.bounds[0] > self.bounds[1] or (self.bounds[0] == self.bounds[1] and not self.integer)):
            return f"has the empty range {list(self.bounds)}; write [low, high]"
        return "needs a range above 0" if self.log_uniform and self.log_uniform[0] <= 0 else None

    @property
    def listed(self) -> list[Any] | None:
        return self.choice if self.grid is None else self.grid

    @property
    def bounds(self) -> tuple[Any, Any] | None:
        return self.uniform or self.log_uniform or self.integer

    def scaled(self, factor: float) -> Self:
        kind = next(kind for kind in KINDS if getattr(self, kind))
        scaled = [float(multiple) * factor for multiple in getattr(self, kind)]
        return self.checked({kind: [round(it) if isinstance(factor, int) else float(f"{it:.6g}") for it in scaled]})

    def draw(self, draws: random.Random) -> Any:
        if self.log_uniform:
            return math.exp(draws.uniform(*map(math.log, self.log_uniform)))
        if self.bounds:
            return draws.randint(*self.bounds) if self.integer else draws.uniform(*self.bounds)
        return draws.choice(self.listed or [])


class SweepSettings(Section):
    method: Literal["grid", "random", "optuna"] = "grid"
    """`grid` goes through the grids in a shuffled order and draws the rest; `random` draws all; `optuna` learns."""
    trials: Count | None = None
    """Points to try. By default each of a pure grid; otherwise 8, or the grid's size if that is more."""
    time: Time | None = None
    """A budget such as `2h`, for each start of the command. Trials that are still running then save and end."""
    early_stopping: bool = False
    """ASHA: end the trials that lag at their evaluations."""
    grace: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of a trial before it is first judged."""
    reduction: Annotated[float, Field(gt=1)] = 3.0
    """One in so many trials passes each judgement, and the next is so many times later."""
    seeds: Count = 1
    """Trials for each point, from `train.seed` upwards. Points rank by their mean; ASHA judges the first."""
    concurrency: Count | None = None
    """Trials at a time at most. By default as many as the cluster holds."""
    mode: Literal["min", "max"] | None = None
    """Which way the metric is better. By default `max` for accuracies and speeds, else `min`."""
    seed: Natural = 0
    """Fixes the draws."""


class _File(Section):
    recipe: Name = recipes.DEFAULT
    metric: Name = "val/loss"
    settings: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Dimension]
    sweep: SweepSettings = Field(default_factory=SweepSettings)


@dataclass(frozen=True)
class Space:
    name: str
    recipe: str
    metric: str
    changes: dict[str, Any]  # To the recipe, for all trials.
    search: dict[str, Dimension]
    sweep: SweepSettings

    @property
    def base(self) -> Config:
        return recipes.load(self.recipe, self.changes)

    def config(self, point: Point) -> Config:
        return recipes.load(self.recipe, self.changes, point)

    @property
    def sign(self) -> int:
        """What makes the metric a loss."""
        is_gain = any(word in self.metric for word in ("accuracy", "per_s", "utilisation"))
        return -1 if (self.sweep.mode or ("max" if is_gain else "min")) == "max" else 1

    def _grid(self) -> list[Point]:
        grids = {key: it.grid for key, it in self.search.items() if it.grid and self.sweep.method == "grid"}
        points = [dict(zip(grids, values, strict=True)) for values in itertools.product(*grids.values())]
        random.Random(self.sweep.seed).shuffle(points)  # In order of rising merit, ASHA would stop none.
        return points

    @property
    def size(self) -> int:
        grid = self._grid()
        if grid[0].keys() == self.search.keys():
            return min(len(grid), self.sweep.trials or len(grid))
        return self.sweep.trials or max(8, len(grid))

    def point(self, number: int) -> Point:
        """The same on every start. Optuna's points are not: they follow from the results."""
        draws, grid = random.Random(f"{self.sweep.seed}/{number}"), self._grid()
        return {key: dimension.draw(draws) for key, dimension in self.search.items()} | grid[number % len(grid)]

    def definition(self) -> dict[str, Any]:
        """What a resumed sweep must keep, beside its base settings. It may try more points, or for longer."""
        sweep = self.sweep.model_dump(exclude={"trials", "time", "concurrency"}, exclude_none=True)
        search = {key: it.model_dump(mode="json", exclude_defaults=True) for key, it in self.search.items()}
        return flatten({"metric": self.metric, "sweep": sweep, "search": search})


def built_in() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    return recipes.packaged("tune_spaces") or recipes.packaged("../tune_spaces")


def load(space: str | os.PathLike[str] | Mapping[str, Any], *overrides: recipes.Override) -> Space:
    name = "space" if isinstance(space, Mapping) else Path(space).stem
    values = dict(space) if isinstance(space, Mapping) else recipes.read_mapping(os.fspath(space), built_in(), "space")
    changes = recipes.parse(overrides)
    if changes.get("recipe", values.get("recipe")) != values.get("recipe"):
        values["settings"] = {}  # They fit the space's own recipe to a laptop.
    search = _dimensions(values.get("search"))
    search |= _dimensions(nest({key: it for key, it in changes.items() if key.startswith("search.")}).get("search"))
    own = {key: it for key, it in changes.items() if key.partition(".")[0] in ("recipe", "metric", "sweep")}
    fixed = {key: it for key, it in changes.items() if key not in own and not key.startswith("search.")}
    values = nest(flatten({"sweep": values.get("sweep") or {}}) | own) | {
        key: it for key, it in values.items() if key not in {"sweep", *own}
    }
    file = _File.checked(values | {"search": {key: it for key, it in search.items() if key not in fixed}})
    if not file.search:
        raise UserError("The space searches nothing. Add a key under `search`, as in `optim.lr: {grid: [0.01, 0.1]}`.")
    settings = {key: it for key, it in flatten(file.settings).items() if key not in recipes.rivals_of(fixed | search)}
    found = Space(name, file.recipe, file.metric, settings | fixed, {}, file.sweep)
    for key, dimension in file.search.items():
        found.search[key] = _checked(found, key, dimension)
    return found


def _dimensions(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Searched keys may be dotted or nested, and a bare list is a grid."""
    found: dict[str, Any] = {}
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        value = parse_brackets(value)
        if isinstance(value, Mapping) and "." not in f"{prefix}{key}":
            found |= _dimensions(value, f"{key}.")
        elif isinstance(value, Mapping):
            found[f"{prefix}{key}"] = {_spelled(kind): it for kind, it in value.items()}
        else:
            found[f"{prefix}{key}"] = {"grid": value} if isinstance(value, list) else value
    return found


def _spelled(kind: str) -> str:
    return "log_uniform" if kind in ("loguniform", "log-uniform") else kind


def _checked(space: Space, key: str, dimension: Dimension) -> Dimension:
    """With absolute values of the key's own type."""
    if problem := dimension.problem():
        raise UserError(f"search.{key} {problem}.")
    if key.startswith(_NOT_SEARCHABLE):
        raise UserError(f"{key} cannot be searched: all trials share it, or they could not be compared.")
    if dimension.times_recipe:
        factor = flatten(space.base.model_dump()).get(key)
        try:
            dimension = dimension.scaled(factor or None)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise UserError(f"search.{key} is in multiples of the recipe's value, which is {factor}. Set it.") from None
    typed = []
    for value in dimension.listed or dimension.bounds or ():
        try:
            typed.append(flatten(space.config({key: value}).model_dump(mode="json")).get(key, value))
        except UserError as error:  # Beside other searched values it may yet work, unless it is wrong in itself.
            if str(error).startswith(("Unknown setting", f"{key}={value} is not valid")):
                raise UserError(f"search.{key}: {error}") from None
            typed.append(value)
    if dimension.bounds and not dimension.integer and any(type(value) is int for value in typed):
        raise UserError(f"search.{key} takes whole numbers. Give its range as `integer`.")
    return (
        dimension.model_copy(update={"grid" if dimension.grid else "choice": typed}) if dimension.listed else dimension
    )

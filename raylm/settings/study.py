"""A study: the candidates of a comparison, their sizes, and the budgets. Start at `load`.

A study is validated here, before anything heavy is imported. The command line's candidates are turned into the content
of a study file first, so both take the same path. `raylm.settings.levelling` then gives each candidate its `Config`.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings import user_code
from raylm.settings.config import Config
from raylm.settings.levelling import Levelling
from raylm.settings.recipe import Override, Recipe
from raylm.settings.section import Count, Natural, Positive, Section, flatten, parse_brackets, suggestion
from raylm.storage import Place

Candidate = Recipe | type  # A recipe, `file.py:Name`, or a class.

MAX_SEEDS = 1_000
MAX_BUDGETS = 100
MAX_RATES = 20  # Both for the first learning rates and for the extensions.
MAX_RATE_FACTOR = 10
MAX_CELLS = 1_000  # Candidates times sizes times budgets.

_CANDIDATES_PREFIX = "candidates."
_COMPARE_PREFIX = "compare."


def _as_list(value: Any) -> Any:
    """Accept a single budget in place of a list of them."""
    value = parse_brackets(value)
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


Budgets = Annotated[
    list[Positive],
    Field(max_length=MAX_BUDGETS),
    BeforeValidator(_as_list),
    AfterValidator(lambda budgets: sorted(set(budgets))),
]


class CompareSettings(Section):
    """The budgets of a comparison, and the effort that each candidate gets."""

    flops: Budgets = Field(default_factory=list)
    """The budgets, each as the training FLOPs of one run. Give either these or `seconds`."""
    seconds: Budgets = Field(default_factory=list)
    """The budgets, each as the seconds that one run spends in training steps."""
    seeds: Annotated[Count, Field(le=MAX_SEEDS)] = 3
    """The number of fresh seeds that each candidate trains at each budget. An interval needs at least two."""
    lr_trials: Annotated[Count, Field(le=MAX_RATES)] = 3
    """The number of learning rates that each search starts with. They lie around the candidate's own `optim.lr`."""
    lr_factor: Annotated[Positive, Field(ge=1.01, le=MAX_RATE_FACTOR)] = 2.0
    """The ratio between neighbouring learning rates."""
    lr_extensions: Annotated[Natural, Field(le=MAX_RATES)] = 5
    """While the best rate is the lowest or the highest so far, a search tries the next one, up to this many times."""
    concurrency: Count | None = None
    """The most runs that train at once. The default is as many as the cluster has room for."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.flops and self.seconds:
            raise ValueError("compare.flops and compare.seconds each set the budgets. Give only one.")
        if not self.flops and not self.seconds:
            raise ValueError("A comparison needs a budget. Add compare.flops=[1e12,4e12] or compare.seconds=60.")
        return self

    @property
    def unit(self) -> Literal["flops", "seconds"]:
        return "flops" if self.flops else "seconds"

    @property
    def budgets(self) -> list[float]:
        """The budgets in either unit, the smallest first."""
        return self.flops or self.seconds


@dataclass(frozen=True)
class Variant:
    """One candidate at one size."""

    candidate: str
    size: str | None  # It is None without a ladder.
    config: Config

    def __str__(self) -> str:
        return label(self.candidate, self.size)


@dataclass(frozen=True)
class Study:
    name: str
    compare: CompareSettings
    levelling: Levelling
    variants: list[Variant]

    @property
    def candidates(self) -> list[str]:
        return list(dict.fromkeys(variant.candidate for variant in self.variants))

    @property
    def shared(self) -> Config:
        """Its sections `data`, `eval`, `cluster`, `run` and `wandb` are those of all candidates."""
        return self.levelling.shared


class _StudyFile(Section):
    candidates: Annotated[dict[str, Any], Field(min_length=1)]
    settings: dict[str, Any] | None = None
    ladder: Any = None
    compare: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Entry:
    """A candidate as a study file gives it."""

    recipe: Recipe | None  # It is None for a bare class, which is then `model.family` in its settings.
    settings: dict[str, Any]
    ladder: Any


def label(candidate: str, size: str | None) -> str:
    return f"{candidate} (size {size})" if size else candidate


def load(*arguments: Candidate | Override) -> Study:
    """Read candidates or one study, apply the overrides, and validate the result."""
    overrides: list[Any] = [argument for argument in arguments if _is_override(argument)]
    named: list[Any] = [argument for argument in arguments if not _is_override(argument)]
    name, content = _read_study(named)
    file = _StudyFile.checked(content)

    changes = recipes.parse(overrides)
    compare = _compare_settings(file.compare or {}, _take(changes, _COMPARE_PREFIX))
    entries = _read_entries(file.candidates, _take(changes, _CANDIDATES_PREFIX))
    common = _overridden(recipes.parse([file.settings or {}]), changes)

    named_recipes = [entry.recipe for entry in entries.values() if entry.recipe is not None] or [recipes.DEFAULT]
    levelling = Levelling(named_recipes[0], common)
    variants = []
    own_keys = []
    for candidate, entry in entries.items():
        recipe = _recipe_for_class(entry, named_recipes) if entry.recipe is None else entry.recipe
        sizes = _read_ladder(entry.ladder or file.ladder)
        _refuse_unused(entry.settings, list(sizes.values()), f"each size of {candidate}")
        for size, settings in sizes.items():
            own = _overridden(entry.settings, settings)
            config = levelling.level(label(candidate, size), recipe, own)
            recipes.refuse_replaced(config, entry.settings)  # The common settings and a ladder serve others too.
            variants.append(Variant(candidate, size, config))
            own_keys.append(own)

    _refuse_unused(common, own_keys, "each candidate")
    if file.ladder and all(entry.ladder for entry in entries.values()):
        raise UserError("The study's ladder has no effect, because each candidate has its own. Leave it out.")
    cells = len(variants) * len(compare.budgets)
    if cells > MAX_CELLS:
        raise UserError(f"Candidates, sizes and budgets make {cells:,} combinations, and the limit is {MAX_CELLS:,}.")
    return Study(name, compare, levelling, variants)


def _is_override(argument: Candidate | Override) -> bool:
    if isinstance(argument, type):
        return False
    if isinstance(argument, Mapping):
        return "candidates" not in argument
    names_a_candidate = isinstance(argument, str) and argument.startswith(_CANDIDATES_PREFIX) and "=" in argument
    return names_a_candidate or recipes.is_override(argument)


def _is_class(candidate: Any) -> bool:
    """Tell a class, `file.py:Name` and `package.module:Name` from a recipe, whose path may also hold a colon."""
    if not isinstance(candidate, str):
        return isinstance(candidate, type)
    location, _, class_name = candidate.rpartition(":")
    return bool(location) and class_name.isidentifier() and not os.path.isfile(candidate)


def _read_study(named: Sequence[Any]) -> tuple[str, Mapping[str, Any]]:
    """Return the study's name and the content of its file, which is made up if the arguments are candidates."""
    if not named:
        raise UserError("Name the candidates or a study file, as in `raylm compare gpt-tiny mine.py:Net`.")
    for argument in named:
        content = _study_in(argument)
        if content is None:
            continue
        if len(named) > 1:
            raise UserError("A study names its own candidates, so give it alone. Add the others to it.")
        return "comparison" if isinstance(argument, Mapping) else Path(argument).stem, content
    return "comparison", {"candidates": dict(zip(_names_of(named), named, strict=True))}


def _study_in(argument: Any) -> Mapping[str, Any] | None:
    if isinstance(argument, Mapping):
        return argument
    if isinstance(argument, Config) or _is_class(argument):
        return None
    if not isinstance(argument, str | os.PathLike):
        raise UserError(f"A candidate is a recipe, file.py:Name or a class, but one is a {type(argument).__name__}.")
    path = os.fspath(argument)
    if path.endswith(".py"):
        raise UserError(f"{path} does not say which class to train. Write {path}:Name.")
    if path in recipes.packaged("recipes") or not Place.of(path).exists():
        return None
    content = recipes.read_mapping(path, {}, "file")
    return content if content.keys() & _StudyFile.model_fields.keys() else None


def _names_of(candidates: Sequence[Candidate]) -> list[str]:
    """Name each candidate without its folder, unless only the folders tell two of them apart."""
    short_names = [_short_name(candidate) for candidate in candidates]
    names = [
        os.fspath(candidate) if short_names.count(name) > 1 and isinstance(candidate, str | os.PathLike) else name
        for candidate, name in zip(candidates, short_names, strict=True)
    ]
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"Two candidates are called {name}. A study can give each its own name and settings.")
    return names


def _short_name(candidate: Candidate) -> str:
    if isinstance(candidate, type):
        return candidate.__name__
    if isinstance(candidate, str) and _is_class(candidate):
        return os.path.basename(candidate)
    return recipes.name_of(candidate)


def _take(changes: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the keys that have this prefix, and return them without it."""
    return {key.removeprefix(prefix): changes.pop(key) for key in list(changes) if key.startswith(prefix)}


def _overridden(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    replaced = tuple(f"{key}." for key in recipes.keys_replaced_by(changes))
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(replaced)} | dict(changes)


def _compare_settings(values: Mapping[str, Any], changes: Mapping[str, Any]) -> CompareSettings:
    if changes.get("flops") or changes.get("seconds"):  # A budget replaces the file's, whichever unit that has.
        values = {key: value for key, value in values.items() if key not in ("flops", "seconds")}
    return CompareSettings.checked({**values, **changes}, "compare")


def _read_entries(candidates: Mapping[str, Any], changes: dict[str, Any]) -> dict[str, _Entry]:
    """`changes` holds the overrides of single candidates, as NAME.KEY."""
    # A name may hold dots, so one name can be the start of another. The longer name takes its keys first.
    own_changes = {name: _take(changes, f"{name}.") for name in sorted(candidates, key=len, reverse=True)}
    for key in changes:
        hint = suggestion(key.partition(".")[0], candidates)
        raise UserError(f"{_CANDIDATES_PREFIX}{key} is no setting of a candidate. {hint}")
    return {name: _read_entry(name, given, own_changes[name]) for name, given in candidates.items()}


def _read_entry(name: str, given: Any, changes: Mapping[str, Any]) -> _Entry:
    if not name.strip():
        raise UserError("A candidate has an empty name. Give it one.")
    values = dict(given) if isinstance(given, Mapping) else {"recipe": given or name}
    ladder = values.pop("ladder", None)
    recipe = values.pop("recipe", None)
    settings = _overridden(recipes.parse([values]), changes)

    if _is_class(recipe):
        return _Entry(None, recipes.parse([{"model.family": recipe}]) | settings, ladder)
    if recipe is None and "model.family" not in settings:
        raise UserError(f"The candidate {name} has no `recipe`. Give a recipe's name or file, or file.py:Name.")
    if not isinstance(recipe, str | os.PathLike | Config | None):
        raise UserError(f"The candidate {name} should be a recipe's name or file, or file.py:Name, and is {recipe}.")
    return _Entry(recipe, settings, ladder)


def _recipe_for_class(entry: _Entry, named_recipes: Sequence[Recipe]) -> Recipe:
    """A class is trained as the first recipe is, and a subclass of a built-in family as the first of that family."""
    family = user_code.extended_family(str(entry.settings["model.family"]))
    if family is None:
        return named_recipes[0]
    of_family = [recipe for recipe in named_recipes if recipes.merged(recipe, {})["model.family"] == family]
    return of_family[0] if of_family else f"{family}-tiny"


def _read_ladder(ladder: Any) -> dict[str | None, dict[str, Any]]:
    """Return the settings of each size, by its name. Without a ladder, there is one size, which has no name."""
    if not ladder:
        return {None: {}}
    is_valid = isinstance(ladder, Mapping) and all(isinstance(size, Mapping | None) for size in ladder.values())
    if not is_valid:
        raise UserError("A ladder gives each size a name and settings, as in `ladder: {small: {model.width: 64}}`.")
    return {str(name): recipes.parse([flatten(settings or {})]) for name, settings in ladder.items()}


def _refuse_unused(settings: Mapping[str, Any], overriding: Sequence[Mapping[str, Any]], who: str) -> None:
    for key in settings:
        if all(key in own for own in overriding):
            raise UserError(f"{key}={settings[key]} has no effect, because {who} sets its own. Leave it out.")

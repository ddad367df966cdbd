"""Gives all candidates of a comparison the same data, tokenizer, context and held-out text.

A candidate keeps its recipe's `model`, `optim` and `train` sections. All other sections come from the first recipe of
the comparison. The common settings override both, and a candidate's own settings override those.
"""

from collections.abc import Mapping
from typing import Any

from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings.config import LENGTHS, Config, DataSettings
from raylm.settings.recipe import Recipe
from raylm.settings.section import flatten, nest

_SHARED_SECTIONS = ("data", "eval", "cluster", "run", "wandb")
# A recipe's values for these keys are dropped, so all candidates get the common value or the default.
_SHARED_TRAIN_KEYS = ("train.seed", "train.eval_rows", "train.eval_at_start", "train.sample_every")

# A candidate may set these shared keys for itself. With other seeds, it can be compared with its own copy.
_TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size", "data.tokenizer_sample")
_SEED_KEYS = ("train.seed", "data.seed")

_DECIDED_BY_THE_COMPARISON = {
    **{f"train.{key}": "compare.flops or compare.seconds sets the length of each run" for key in LENGTHS},
    "train.eval_every": "each run is scored once, at the end of its budget",
    "train.resume_from": "each run must train all of its budget itself. Use train.init_from",
    "wandb.name": "each run gets a name of its own. Use wandb.group",
}
# There are many short runs, so all that is not training must be cheap. Each rate is scored on the same rows.
_DEFAULTS = {"train.sample_every": 0, "train.keep_checkpoints": 1, "train.eval_rows": 256}
_DEFAULT_HELD_OUT_FRACTION = DataSettings.model_fields["validation_fraction"].default
_MAX_TEST_FRACTION = 0.1  # Unless the user asks for more.


class Levelling:
    """The settings that all candidates share, and a record of what their recipes said instead."""

    def __init__(self, first_recipe: Recipe, common: Mapping[str, Any]) -> None:
        _refuse_decided(common)
        if "model.family" in common:
            raise UserError("model.family would make all candidates the same. Give it as a candidate of its own.")
        self.common = {key: value for key, value in common.items() if not _is_shared(key)}

        changes = {key: value for key, value in common.items() if _is_shared(key)}
        values = recipes.merged(first_recipe, changes)
        values = {key: value for key, value in values.items() if key in changes or _in_shared_section(key)}
        self._values = _DEFAULTS | values | _defaults_of_a_comparison(_checked(values), changes)
        self.shared = _checked(self._values)

        self._given = changes.keys()
        self.overruled: dict[str, dict[str, Any]] = {}  # By key and by candidate: the value in that one's recipe.

    def level(self, name: str, recipe: Recipe, own: Mapping[str, Any]) -> Config:
        """Return a candidate's settings. `own` holds those that it sets for itself."""
        try:
            _refuse_decided(own)
            _refuse_shared(own)
            return self._level(name, recipe, own)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None

    def _level(self, name: str, recipe: Recipe, own: Mapping[str, Any]) -> Config:
        changes = self.common | dict(own)
        of_recipe = recipes.merged(recipe, changes)
        kept = {key: value for key, value in of_recipe.items() if not _is_shared(key)}
        kept = {key: value for key, value in kept.items() if key not in _DECIDED_BY_THE_COMPARISON}

        shared = dict(self._values)
        if own.get("data.tokenizer", self.shared.data.tokenizer) != self.shared.data.tokenizer:
            shared.pop("data.vocab_size", None)  # That size was meant for the shared tokenizer.
        config = _checked(kept | shared | changes | {"train.eval_every": 0})
        self._note_overruled(name, of_recipe, config)
        return config

    def _note_overruled(self, name: str, of_recipe: Mapping[str, Any], config: Config) -> None:
        levelled = flatten({"data": config.data.model_dump()})
        for key, value in of_recipe.items():
            if not key.startswith("data.") or key in self._given:
                continue
            # The levelled value is parsed and its paths are absolute, so the shared one is also compared as written.
            if value not in (levelled.get(key), self._values.get(key)) and str(value) != str(levelled.get(key)):
                self.overruled.setdefault(key, {})[name] = value


def _checked(values: Mapping[str, Any]) -> Config:
    return recipes.with_absolute_paths(Config.checked(nest(values)))


def _in_shared_section(key: str) -> bool:
    return key.partition(".")[0] in _SHARED_SECTIONS


def _is_shared(key: str) -> bool:
    return _in_shared_section(key) or key in _SHARED_TRAIN_KEYS


def _defaults_of_a_comparison(config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shared settings in which a comparison differs from a single run, unless the user has set them."""
    # A comparison has many runs, and gets the most done if each takes one device and trains in Tune's own process.
    defaults: dict[str, Any] = {"cluster.threads": config.cluster.threads or 1}
    if config.cluster.workers == "auto":
        defaults["cluster.workers"] = 0

    # The validation split chooses the learning rates, so the verdict needs a test split as well.
    validation_fraction = config.data.validation_fraction or _DEFAULT_HELD_OUT_FRACTION
    if "data.validation_fraction" not in changes:
        defaults["data.validation_fraction"] = validation_fraction
    if "data.test_fraction" not in changes:
        defaults["data.test_fraction"] = config.data.test_fraction or min(validation_fraction, _MAX_TEST_FRACTION)
    return defaults


def _refuse_decided(settings: Mapping[str, Any]) -> None:
    for key in settings:
        if key in _DECIDED_BY_THE_COMPARISON:
            raise UserError(f"{key} cannot be set in a comparison, because {_DECIDED_BY_THE_COMPARISON[key]}.")


def _refuse_shared(own: Mapping[str, Any]) -> None:
    allowed = {*_TOKENIZER_KEYS, *_SEED_KEYS}
    if own.keys() & {*_TOKENIZER_KEYS, "train.init_from"}:
        allowed.add("data.seq_len")  # Shorter tokens need more positions for the same text.
    for key in own:
        if _is_shared(key) and key not in allowed:
            raise UserError(f"{key} must be the same for all candidates. Give it among the common settings.")

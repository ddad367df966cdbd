"""Builds a model that holds a user's code, named as `file.py:Name` or `package.module:Name`.

The class in `model.family` is either a subclass of `Family`, perhaps of a built-in one, or an ordinary `nn.Module` from
token ids to logits, which is wrapped in `PlainModule`. `raylm.models.gpt_parts` has `model.mixer` and `model.mlp`.
"""

import inspect
import pkgutil
from functools import partial
from typing import Any

from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models import gpt_parts
from raylm.models.blueprint import Blueprint
from raylm.models.family import Cache, Family
from raylm.models.tracing import traced
from raylm.models.user_classes import load_class
from raylm.settings.families import BUILT_IN_FAMILIES, PART_KEYS, OwnSettings, parse_model_settings
from raylm.vocabulary import Vocabulary


class PlainModule(Family):
    """Makes a causal language model of a module that maps token ids [batch, length] to logits.

    It keeps no KV cache, so generation runs the module on the whole context for each new token.
    """

    def __init__(self, net: nn.Module, settings: OwnSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.net = net

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        logits = self.run(self.net, ids)
        shape = list(logits.shape) if isinstance(logits, Tensor) else None
        if not shape or shape[:-1] != list(ids.shape) or shape[-1] < self.vocabulary.size:
            expected_shape = [*ids.shape, self.vocabulary.size]
            raise UserError(
                f"model.family={self.settings.family} must return logits of shape {expected_shape} "
                f"for token ids of shape {list(ids.shape)}, and returned {shape or type(logits).__name__}."
            )
        return logits


def build_from(blueprint: Blueprint, seed: int) -> Family:
    """Build the model. Its FLOPs and hidden matrices are traced, unless the user's code states them."""
    model = _build_family(blueprint)
    gpt_parts.replace_parts(model, blueprint, seed)
    # The classes' methods stay as they are, since a user's override may add to what `super()` returns.
    if _is_inherited(model, "flops_per_token"):
        model.flops_per_token = partial(_flops_per_token, blueprint)  # type: ignore[method-assign]
    if _is_inherited(model, "hidden_matrices"):
        model.hidden_matrices = partial(_hidden_matrices, model, blueprint)  # type: ignore[method-assign]
    return model


def _is_inherited(model: Family, method: str) -> bool:
    return getattr(type(model), method).__module__.startswith("raylm.")


def _flops_per_token(blueprint: Blueprint) -> float:
    return traced(blueprint).flops_per_token


def _hidden_matrices(model: Family, blueprint: Blueprint) -> list[Tensor]:
    """The weights that come from a built-in family keep the optimizer that they have there."""
    names = set(traced(blueprint).hidden_matrices)
    family = blueprint.settings.built_in_family
    if family:
        keys = BUILT_IN_FAMILIES[family].settings.model_fields.keys() - {"family", *PART_KEYS}
        values = blueprint.settings.model_dump(include=keys, exclude_unset=True)
        settings = parse_model_settings({"family": family} | values)
        stock = Blueprint(settings, model.vocabulary, model.seq_len).build(device="meta")
        stock_matrices = set(stock.hidden_matrices())
        names -= {name for name, weight in stock.named_parameters() if weight not in stock_matrices}
    return [weight for name, weight in model.named_parameters() if name in names]


def _build_family(blueprint: Blueprint) -> Family:
    settings = blueprint.settings
    sizes = (blueprint.vocabulary, blueprint.seq_len)
    if blueprint.source is None and settings.family in BUILT_IN_FAMILIES:
        return _built_in_class(settings.family)(settings, *sizes)

    model_class = load_class("family", settings.family, blueprint.source or "")
    if not isinstance(settings, OwnSettings):
        extends = str(settings.built_in_family)
        if not issubclass(model_class, _built_in_class(extends)):
            raise UserError(f"model.extends={extends}, but {settings.family} is no subclass of that family's model.")
        return model_class(settings, *sizes)
    if issubclass(model_class, Family):
        return _build_with_free_keys(model_class, settings, *sizes)
    arguments = _constructor_arguments(model_class, settings, *sizes)
    return PlainModule(model_class(**arguments), settings, *sizes)


def _built_in_class(family: str) -> type[Family]:
    return pkgutil.resolve_name(BUILT_IN_FAMILIES[family].model)


def _build_with_free_keys(
    model_class: type[Family], settings: OwnSettings, vocabulary: Vocabulary, seq_len: int
) -> Family:
    """Build a `Family`, and explain a setting that it reads and does not get."""
    try:
        return model_class(settings, vocabulary, seq_len)
    except AttributeError as error:
        if "'OwnSettings' object has no attribute" not in str(error):
            raise
        key = str(error).split("'")[-2]

    family = next((name for name in BUILT_IN_FAMILIES if issubclass(model_class, _built_in_class(name))), None)
    if family is None:
        raise UserError(f"model.family={settings.family} reads model.{key}, which is not set. Add it.")
    if "rows" not in settings.model_fields_set:
        raise UserError(
            f"model.family={settings.family} is a subclass of {family}'s model, which its own file does not show. "
            f"Add model.extends={family}, so that it gets that family's settings."
        )
    # Under the first release, such a class worked if it was given every key of its family. There are more keys now.
    completed = parse_model_settings(settings.model_dump() | {"extends": family})
    return model_class(completed, vocabulary, seq_len)


def _constructor_arguments(
    model_class: type[nn.Module], settings: OwnSettings, vocabulary: Vocabulary, seq_len: int
) -> dict[str, Any]:
    """Return each `model.KEY` that the user set, plus `vocab_size` and `seq_len` if the constructor takes them."""
    signature = inspect.signature(model_class)
    sizes = {"vocab_size": vocabulary.size, "seq_len": seq_len}
    arguments = {name: size for name, size in sizes.items() if name in signature.parameters}
    arguments.update(settings.model_extra or {})

    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"model.family={settings.family}: {error}. Its constructor takes {', '.join(signature.parameters)}; "
            "raylm passes vocab_size, seq_len and each model.KEY that you set."
        ) from None
    return arguments


def build(settings: OwnSettings, vocabulary: Vocabulary, seq_len: int, source: str | None) -> Family:
    """A released name, which users' stored families may import."""
    return build_from(Blueprint(settings, vocabulary, seq_len, source), seed=0)

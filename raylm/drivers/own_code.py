"""The user's code in a run: reading it, naming it in the run's identity, and finding its mistakes early."""

import hashlib
import re

from raylm.artifacts import trust
from raylm.artifacts.model_folder import ModelFolder
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.settings import notebook_code, user_code
from raylm.settings.config import Config
from raylm.settings.families import ModelSettings, OwnSettings, SubclassSettings
from raylm.settings.section import suggestion
from raylm.terminal import warn

_HASH_DIGITS = 12  # Stored runs hold hashes of this length. With another, they would not resume.


def read_sources(settings: ModelSettings, requested: ModelSettings, origin: ModelFolder | None) -> dict[str, str]:
    """Return the code behind each setting that names a class. `requested` lacks what came from the origin.

    The origin's own copy serves for a class that the user did not name, or whose file is gone.
    """
    stored_references = origin.blueprint.settings.code_references() if origin else {}
    sources = {}
    for key, reference in settings.code_references().items():
        is_named = key in requested.code_references()
        if origin and stored_references.get(key) == reference and not (is_named and user_code.find_source(reference)):
            trust.confirm_file(origin, key)
            sources[key] = origin.blueprint.sources[key]
        else:
            sources[key] = user_code.read_source(key, reference)
    return sources


def identity_of(settings: ModelSettings, sources: dict[str, str]) -> dict[str, str]:
    """Name each class by a hash of its code, so that its file may move but not change."""
    identity = {}
    for key, reference in settings.code_references().items():
        source_hash = hashlib.sha256(sources[key].encode()).hexdigest()
        identity[f"model.{key}"] = f"{reference.rpartition(':')[2]} (source {source_hash[:_HASH_DIGITS]})"
    return identity


def check(config: Config, blueprint: Blueprint) -> None:
    """Raise for the mistakes that show when the model is built."""
    from raylm.models.gpt_parts import check_masking  # These import torch.
    from raylm.models.likelihood import check_requests
    from raylm.models.own import PlainModule
    from raylm.training.sharding_plan import check_shardable

    _check_free_keys(blueprint)
    model = blueprint.build(device="meta")
    if isinstance(model.settings, OwnSettings) and not isinstance(model, PlainModule):
        _warn_of_unread_keys(blueprint)
    check_masking(blueprint)
    if config.train.parallel == "fsdp":
        check_shardable(model)
    if config.eval.tasks:
        check_requests(model, [])


def _check_free_keys(blueprint: Blueprint) -> None:
    """A subclass takes keys of its own beside its family's, so a misspelt key of the family would have no effect."""
    settings = blueprint.settings
    if not isinstance(settings, SubclassSettings):
        return
    unknown = _unmentioned_keys(blueprint)
    if unknown:
        key = unknown[0]
        raise UserError(
            f"Unknown setting model.{key}: {settings.extends} has no such key, and the file of {settings.family} does "
            f"not mention it. {suggestion(key, type(settings).model_fields)}"
        )


def _warn_of_unread_keys(blueprint: Blueprint) -> None:
    """Only the user's `Family` reads its keys. raylm does not, even if one has a name such as `mask_documents`."""
    if re.search(r"\bmodel_(extra|dump)\b", blueprint.source or ""):
        return  # It may read all its keys at once.
    for key in _unmentioned_keys(blueprint):
        warn(
            f"model.{key} has no effect unless {blueprint.settings.family} reads it, and its file does not mention it."
        )


def _unmentioned_keys(blueprint: Blueprint) -> list[str]:
    source = blueprint.source or ""
    if notebook_code.is_pickled(source):
        return []
    words = set(re.findall(r"\w+", source))
    return sorted((blueprint.settings.model_extra or {}).keys() - words)

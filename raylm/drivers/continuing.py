"""Runs that start from earlier weights. The model folder that holds those weights is the run's origin.

`train.init_from` takes only the origin's weights, and trains them on any data from step 0. `train.resume_from` branches
off a checkpoint: it also takes the optimizer's state and the step, so only the length and the schedule may change.
"""

from typing import Any

from raylm.artifacts.checkpoints import Checkpoint
from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import differences
from raylm.data.dataset import Dataset
from raylm.errors import UserError
from raylm.results import finding
from raylm.settings.config import LENGTHS, Config
from raylm.settings.families import PART_KEYS, ModelSettings, OwnSettings, SubclassSettings
from raylm.terminal import warn

ORIGIN_KEYS = ("train.init_from", "train.resume_from")
_PREFIXES_A_BRANCH_MAY_CHANGE = (
    *(f"train.{key}" for key in LENGTHS),
    *ORIGIN_KEYS,
    "train.eval_rows",
    "train.micro_batch_size",
    "optim.",
)


def find_origin(config: Config) -> ModelFolder | None:
    """The model folder that the run starts from, or None if it starts from random weights."""
    if config.train.init_from:
        return finding.find_model(config.train.init_from, "train.init_from")
    if config.train.resume_from:
        return finding.find_checkpoint(config.train.resume_from, warn)
    return None


def adopt_architecture(config: Config, origin: ModelFolder) -> Config:
    """The settings with the origin's architecture filled in. A setting that contradicts it is an error."""
    inherited = origin.blueprint.settings
    if config.train.init_from:
        inherited = inherited.continued(origin.blueprint.seq_len)

    if config.train.init_from:
        _check_input_kind(config, origin)

    if isinstance(config.model, OwnSettings):
        # raylm does not know which settings of a user's own family determine the shapes of its weights. Loading them
        # shows whether they fit.
        if not isinstance(inherited, OwnSettings):
            return config
    elif isinstance(inherited, OwnSettings) and isinstance(config.model, SubclassSettings):
        return config
    else:
        _check_architecture(config.model, inherited, origin)

    requested = config.model.model_dump(exclude_unset=True)
    # An unset key keeps the origin's value. But a switch that is turned off is None too, and must not be ignored.
    changes = {key: value for key, value in requested.items() if value is not None or key in inherited.adjustable}
    model = inherited.model_dump() | changes
    return Config.checked(config.model_dump(exclude_unset=True) | {"model": model})


def _check_architecture(requested: ModelSettings, inherited: ModelSettings, origin: ModelFolder) -> None:
    # The family comes first, since the other keys may not exist in another family.
    requested_values = {"family": requested.family} | requested.model_dump(exclude_unset=True)
    # A user's code is judged by whether the weights fit it, and not by its name or its own keys.
    free_keys = {*PART_KEYS, "extends", *(requested.model_extra or {})}
    if isinstance(requested, SubclassSettings) and requested.extends == inherited.built_in_family:
        free_keys.add("family")
    for key, value in requested_values.items():
        if key in inherited.adjustable or key in free_keys:
            continue
        inherited_value = getattr(inherited, key)
        if value not in (None, inherited_value):
            remedy = "Start from a recipe of their family." if key == "family" else "Leave that setting out."
            raise UserError(
                f"model.{key}={value}, but the weights of {origin.place} have model.{key}={inherited_value}. {remedy}"
            )


def _check_input_kind(config: Config, origin: ModelFolder) -> None:
    vocabulary = origin.blueprint.vocabulary
    if vocabulary.is_text and config.data.codec:
        raise UserError(f"{origin.place} is a model of text, and data.codec is for speech. Start from one of speech.")
    if vocabulary.codec and not config.data.codec:
        raise UserError(
            f"{origin.place} is a model of speech. Use the recipe rwkv7-speech and data.codec={vocabulary.codec.name}."
        )
    if vocabulary.is_text != config.data.is_text:
        raise UserError(
            f"{origin.place} and data.tokenizer={config.data.tokenizer} disagree on whether the corpus is text or "
            "token ids."
        )


def check_tokenizer(config: Config, origin: ModelFolder, dataset: Dataset) -> None:
    """Refuse data whose ids mean something else than they do to the origin's weights."""
    theirs = origin.blueprint.vocabulary
    codec = dataset.vocabulary.codec
    if codec and theirs.codec and codec.fingerprint != theirs.codec.fingerprint:
        raise UserError(f"{origin.place} was trained with {theirs.codec.name}, and {dataset.path} has another codec.")
    # A first stage on bare token ids has the codec's ids and the end id. The ids of transcripts are added after those.
    is_first_stage = codec and not theirs.is_text and (theirs.end_id, theirs.size) == (codec.size, codec.size + 1)
    if is_first_stage and config.train.init_from:
        return
    if dataset.tokenizer.hash != origin.tokenizer().hash:
        raise UserError(f"{origin.place} was trained with another tokenizer than {dataset.path} has. Use its data.")


def warn_of_unknown_codec(config: Config, origin: ModelFolder) -> None:
    if config.data.codec not in (None, "none") and not origin.blueprint.vocabulary.codec:
        warn(f"{origin.place} does not record which codec made its ids. They are taken to be {config.data.codec}'s.")


def warn_of_shorter_sequences(config: Config, origin: ModelFolder, dataset: Dataset) -> None:
    """The recipe's `data.seq_len` stands, since the origin's may need far more memory than the recipe was made for."""
    if dataset.has_only_examples:
        return  # An example sets its own length, and one that does not fit gets a warning of its own.
    if config.train.init_from and config.data.seq_len < origin.longest_seq_len:
        warn(
            f"data.seq_len={config.data.seq_len} is shorter than the {origin.longest_seq_len:,} tokens of context that "
            f"{config.train.init_from} was trained with. This run's losses will be higher for that reason alone, and "
            f"the model may forget how to use a longer context. To keep it, set data.seq_len={origin.longest_seq_len}, "
            "with a smaller train.batch_size or train.micro_batch_size if memory is short."
        )


def check_branch(origin: ModelFolder, identity: dict[str, Any]) -> None:
    """Refuse a `train.resume_from` run that differs from its checkpoint's run in more than length and schedule."""
    manifest = Checkpoint(0, origin.place).manifest() or {}
    changes = differences(_fixed_in_a_branch(manifest["identity"]), _fixed_in_a_branch(identity))
    if changes:
        raise UserError(
            f"train.resume_from goes on from {origin.place} under a new length or schedule, but {'; '.join(changes)}. "
            "Use that run's config.yaml as the recipe, or take only its weights with train.init_from."
        )


def _fixed_in_a_branch(identity: dict[str, Any]) -> dict[str, Any]:
    # The optimizer's kind is the one `optim` setting that must stay, since the stored state belongs to it.
    return {
        key: value
        for key, value in identity.items()
        if key == "optim.name" or not key.startswith(_PREFIXES_A_BRANCH_MAY_CHANGE)
    }


def began_with_other_weights(origin: ModelFolder) -> bool:
    """Whether the origin's run, or a run that it branched off, began with `train.init_from`."""
    phase: dict[str, Any] | None = origin.provenance
    while phase:
        if phase.get("settings", {}).get("train", {}).get("init_from"):
            return True
        phase = phase.get("earlier_phase")
    return False

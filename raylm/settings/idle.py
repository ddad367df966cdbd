"""Warns of a setting that the user gave, but that another setting leaves without effect.

A recipe may hold such a setting for the sake of its other choices, so only overrides and searched keys count. They get
a warning and not an error, since release 0.1.0 accepted them.
"""

from collections.abc import Collection, Iterable

from raylm.settings.config import Config, DataSettings, OptimSettings
from raylm.terminal import warn


def warn_of_idle(config: Config, given: Iterable[str], searched: Collection[str] = ()) -> None:
    """Warn of each given key that has no effect. `searched` are the keys that a sweep varies."""
    causes = _optim_causes(config.optim) | _tokenizer_causes(config) | _sequence_causes(config)
    for key in given:
        cause = causes.get(key)
        if cause is None or cause in searched:  # If the cause varies, the key may have an effect in some trials.
            continue
        is_set = key in searched or _value(config, key) is not None
        if is_set:
            warn(f"{key} has no effect with {cause}={_value(config, cause)}.")


def _value(config: Config, key: str) -> object:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


# Each of the following maps the keys that are idle to the key whose value makes them so.


def _optim_causes(optim: OptimSettings) -> dict[str, str]:
    causes = {}
    if optim.name not in ("sgd", "muon"):
        causes["optim.momentum"] = "optim.name"
    if optim.name != "muon":
        causes["optim.muon_lr_scale"] = "optim.name"
    if optim.name == "sgd":
        causes["optim.betas"] = causes["optim.eps"] = "optim.name"

    if optim.schedule != "wsd":
        causes["optim.decay"] = "optim.schedule"
    if optim.schedule == "constant":
        causes["optim.final_lr_scale"] = "optim.schedule"
    if optim.schedule.startswith("one-cycle"):
        causes["optim.warmup_from_zero"] = "optim.schedule"
    return causes


def _tokenizer_causes(config: Config) -> dict[str, str]:
    data = config.data
    if config.train.init_from:
        cause = "train.init_from"  # The weights bring their own tokenizer.
    elif data.codec:
        cause = "data.codec"
    elif data.tokenizer != "bpe":
        cause = "data.tokenizer"
    else:
        return {}
    keys = ["data.tokenizer_sample"] if _has_bare_ids(data) else ["data.tokenizer_sample", "data.vocab_size"]
    return dict.fromkeys(keys, cause)


def _has_bare_ids(data: DataSettings) -> bool:
    return "none" in (data.tokenizer, data.codec)


def _sequence_causes(config: Config) -> dict[str, str]:
    """Only windows have a stride. A user's family sets its own layout, and `rwkv7` chooses one by the corpus."""
    if config.model.layout(config.data.is_text) == "windows":
        return {}
    if "rows" in type(config.model).model_fields:
        return {"data.stride": "model.rows"}
    if config.model.layout(is_text=True) != "windows":
        return {"data.stride": "model.family"}
    return {"data.stride": "data.codec" if config.data.codec else "data.tokenizer"}

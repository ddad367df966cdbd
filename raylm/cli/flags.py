"""Reads `--key=value` and `--key value` as settings, and explains a flag or a setting that is in the wrong place.

Typer knows only a fixed list of flags, so this rewrites the words of a command line before Typer parses them.
"""

import os
from collections import deque
from typing import Any

from raylm.errors import UserError
from raylm.settings.config import Config
from raylm.settings.families import FAMILIES
from raylm.settings.study import CompareSettings

QUIET_FLAGS = ("--quiet", "-q")
HELP_FLAGS = ("--help", "-h")
END_OF_FLAGS = "--"
_KEYS_WITHOUT_A_SECTION = {"sweep": ("recipe", "metric")}  # By command.

Command = Any  # A command of Typer's. Its class lives in another package in some versions.


def normalize(words: list[str], group: Command) -> list[str]:
    """Return the command line with each setting as key=value after the other arguments, and with `--quiet` in front."""
    position = next((index for index, word in enumerate(words) if word in group.commands), len(words))
    global_flags = words[:position]
    _check_global_flags(global_flags, group, words[position] if position < len(words) else "COMMAND")
    if position == len(words) or any(flag in global_flags for flag in (*HELP_FLAGS, "--version")):
        return words

    command = group.commands[words[position]]
    options = _options(command)
    arguments = []
    settings = []
    remaining = deque(words[position + 1 :])
    while remaining:
        word = remaining.popleft()
        flag = word.partition("=")[0]
        if word in HELP_FLAGS:
            return [command.name, word]
        if word == END_OF_FLAGS:
            arguments += [word, *remaining]
            break
        if word in QUIET_FLAGS:
            global_flags.append(word)
        elif flag in options:
            arguments.append(word)
            if word == flag and not options[flag].is_flag and remaining:
                arguments.append(remaining.popleft())  # The flag's value, whatever it looks like.
        elif word.startswith("--") and _is_setting(flag.removeprefix("--"), command):
            settings.append(_as_setting(word, remaining))
        elif word.startswith("--"):
            _refuse_if_misplaced(flag, command, group)
            arguments.append(word)  # Typer refuses it, and suggests the nearest flag.
        else:
            _check_argument(word, command)
            arguments.append(word)
    return [*global_flags, command.name, *arguments, *settings]


def _options(command: Command) -> dict[str, Any]:
    """Return the command's options by each of their flags."""
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    return {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}


def _takes_settings(command: Command) -> bool:
    return any("key=value" in (parameter.metavar or "") for parameter in command.params)


def _is_setting(key: str, command: Command) -> bool:
    return _takes_settings(command) and ("." in key or key in _KEYS_WITHOUT_A_SECTION.get(command.name, ()))


def _has_section(key: str) -> bool:
    section, dot, _ = key.partition(".")
    return bool(dot) and section in (*Config.model_fields, "sweep", "search", "compare", "candidates")


def _as_setting(word: str, remaining: deque[str]) -> str:
    """Turn `--key=value`, or `--key` and the word after it, into key=value."""
    setting = word.removeprefix("--")
    if "=" in setting:
        return setting
    next_key, equals_sign, _ = (remaining[0] if remaining else "").partition("=")
    is_next_a_setting = equals_sign and _has_section(next_key)
    if not remaining or is_next_a_setting or next_key.startswith("--") or next_key in QUIET_FLAGS:
        raise UserError(f"{word} needs a value. Write {word}=VALUE. For a switch, the value is true or false.")
    return f"{setting}={remaining.popleft()}"


def _check_global_flags(words: list[str], group: Command, command_name: str) -> None:
    """Refuse a command's flag or a setting that comes before the command."""
    for word in words:
        flag = word.partition("=")[0]
        if flag in (*_options(group), *HELP_FLAGS):
            continue
        if _has_section(flag.removeprefix("--")) or _commands_with(flag, group):
            raise UserError(f"{flag} belongs after the command, as in `raylm {command_name} {word}`.")
        return  # Typer explains an unknown command or flag.


def _commands_with(flag: str, group: Command) -> list[str]:
    return [name for name, command in group.commands.items() if flag in _options(command)]


def _refuse_if_misplaced(flag: str, command: Command, group: Command) -> None:
    """Raise if a flag that this command lacks has a meaning somewhere else."""
    name = flag.removeprefix("--")
    if _has_section(name):
        raise _no_settings_error(flag, command)
    if flag in _options(group):
        raise UserError(f"{flag} goes without a command: `raylm {flag}`.")

    hints = []
    if _takes_settings(command):
        keys = _keys_named(name.replace("-", "_"), command)
        if keys:
            hints.append(f"Did you mean {' or '.join(f'--{key}' for key in keys)}?")
        if name in ("recipe", "config"):
            hints.append("Give a recipe's name or file as the first argument, without a flag.")
    owners = _commands_with(flag, group)
    if owners:
        hints.append(f"It is a flag of {', '.join(owners)}.")
    if hints:
        raise UserError(f"`raylm {command.name}` has no flag {flag}. {' '.join(hints)}")


def _keys_named(name: str, command: Command) -> list[str]:
    """Return the settings whose key ends in this name, such as optim.lr for "lr"."""
    sections: list[tuple[str, Any]] = [(key, field.annotation) for key, field in Config.model_fields.items()]
    sections += [("model", settings) for settings in FAMILIES.values()]
    sections += [("compare", CompareSettings)] if command.name == "compare" else []
    keys = [f"{section}.{name}" for section, settings in sections if name in getattr(settings, "model_fields", ())]
    return list(dict.fromkeys(keys))


def _check_argument(word: str, command: Command) -> None:
    """Refuse a key=value that is a flag of this command, or that it cannot take."""
    key, equals_sign, value = word.partition("=")
    is_new_path = command.name == "export"
    if not equals_sign or is_new_path or os.path.exists(word):  # A path may have a name such as optim.lr=0.1.
        return
    flag = f"--{key.replace('_', '-')}"
    option = _options(command).get(flag)
    if option:
        raise UserError(f"{key} is a flag, not a setting. Write {flag if option.is_flag else f'{flag}={value}'}.")
    if _has_section(key) and not _takes_settings(command):
        raise _no_settings_error(key, command)


def _no_settings_error(key: str, command: Command) -> UserError:
    return UserError(
        f"`raylm {command.name}` takes no settings such as {key}. `raylm {command.name} --help` lists what it takes."
    )

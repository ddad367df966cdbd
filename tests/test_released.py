"""A program written against a release keeps working. tests/released/ holds what each release offered.

Those files are never edited. raylm may add names, settings, keys and optional arguments, and may remove nothing.
"""

import importlib
import json
from pathlib import Path

import pytest

import raylm
from tests.released import interface
from tests.support import ROOT

RELEASES = sorted((ROOT / "tests/released").glob("*.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)


def accepts_the_same_calls(old, new):
    """Whether every call that fits the `old` signature means the same under the `new` one."""
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    added = [parameter for parameter in new if parameter not in old]
    is_optional = [default is not None or kind.startswith("VAR_") for _, kind, default in added]
    return new[: len(positional)] == positional and all(it in new for it in old) and all(is_optional)


def breaks(old, new, path=""):
    """All that `old` has and `new` lacks or has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from breaks(old[key], new[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list):
        if not accepts_the_same_calls(old, new):
            yield f"{path} took {old} and takes {new}"
    elif old not in ("attribute", new):
        yield f"{path} was {old} and is {new}"


@pytest.fixture(scope="module")
def todays_interface():
    return interface.interface()


@every_release
def test_names_commands_settings_recipes_and_output_keys_stay(release, todays_interface):
    released = json.loads(release.read_text())
    del released["building blocks"]
    assert list(breaks(released, todays_interface)) == []


@every_release
def test_what_a_users_family_may_import_stays(release):
    released = json.loads(release.read_text())["building blocks"]
    today = {}
    for name, members in released.items():
        module = importlib.import_module(name)
        present = [member for member in members if hasattr(module, member)]
        today[name] = {member: interface.describe_building_block(getattr(module, member)) for member in present}
    assert list(breaks(released, today)) == []


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=2: None, True),
        (lambda a, renamed=1: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
        (lambda a: None, True),
    ],
)
def test_the_guard_tells_an_addition_from_a_break(changed, is_break):
    old, new = interface.signature(lambda a, b=1: None), interface.signature(changed)
    assert bool(list(breaks({"function": old}, {"function": new}))) == is_break
    assert list(breaks({"function": old}, {})) == ["/function is gone"]


def test_a_space_takes_the_keys_of_the_first_release():
    """A sweep needs Ray, so this stops at the first check after the space is read: that the corpus exists."""
    sweep = {"method": "optuna", "trials": 2, "time": "1h", "early_stopping": True, "grace": 0.2, "reduction": 2}
    sweep |= {"seeds": 2, "concurrency": 1, "mode": "min", "seed": 3}
    search = {
        "optim.lr": {"log_uniform": [0.5, 2], "times_recipe": True},
        "optim.decay": {"uniform": [0.1, 0.5]},
        "optim.name": {"choice": ["adamw", "muon"]},
        "model.layers": {"integer": [1, 2]},
        "model.width": {"grid": [32, 64]},
    }
    space = {"recipe": "gpt-tiny", "metric": "val/loss", "settings": {"train.steps": 2}, "search": search}
    for method in ("grid", "random", "optuna"):
        with pytest.raises(raylm.UserError, match=r"absent\.txt does not exist"):
            raylm.sweep(space | {"sweep": sweep | {"method": method}}, "data.path=absent.txt")
    assert not Path("runs").exists()

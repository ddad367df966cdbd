"""Writes settings.md from the settings classes. `make docs` runs this, and a test checks that the page is current."""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from raylm.settings import config, families, sampling, space
from raylm.settings.section import Section

INTRODUCTION = """# Settings

<!-- Written by `make docs` from the code. Change the code, not this file. -->

A run starts from the defaults below. A recipe overrides them, and `key=value` on the command line overrides the recipe.
A recipe is a built-in name (`raylm recipes` lists them), or a YAML or JSON file with the sections below:

```sh
raylm recipes gpt-tiny > mine.yaml
raylm plan mine.yaml optim.lr=2e-3 train.tokens=1e7 "optim.betas=[0.9, 0.99]"
```

An unknown key is an error that suggests the nearest one. `null` unsets a key. An override of `train.steps`,
`train.tokens` or `train.epochs` replaces the recipe's length. Relative paths start at the current folder.

| Variable | Meaning |
|---|---|
| `RAYLM_STORAGE` | The path or URI that holds `runs/` and `cache/`. The default is the current folder, \
or `~/raylm` in a Ray job with an uploaded working directory. |
| `RAYLM_DEVICE`, `RAYLM_WORKERS` | The defaults of `cluster.device` and `cluster.workers`. |
| `RAYLM_NODE_CACHE` | Where a node keeps its copy of remote shards. The default is in the temporary folder. |
"""
SECTIONS: dict[str, type[Section]] = {
    "`data`": config.DataSettings,
    "`data.mixture.NAME`": config.Source,
    "`train`": config.TrainSettings,
    "`optim`": config.OptimSettings,
    "`cluster`": config.ClusterSettings,
    "`run`": config.RunSettings,
    "`wandb`": config.WandbSettings,
    "`model`": families.ModelSettings,
    **{f"`model` of {name}": section for name, section in families.FAMILIES.items()},
    "`model` of your own family": families.OwnSettings,
    "`sweep` in a space": space.SweepSettings,
    "`search.KEY` in a space": space.Dimension,
    "Generation": sampling.Sampling,
    "Generation by a denoiser": sampling.Filling,
}


def descriptions(section: type[Section]) -> dict[str, str]:
    """Return the string under each field that the class itself declares, as one line."""
    (class_definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for statement, following in itertools.pairwise(class_definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            found[statement.target.id] = " ".join(following.value.value.split())
    return found


def default_cell(field: FieldInfo) -> str:
    """Return the default as a user would type it, or nothing if the field has no fixed default."""
    if field.is_required() or field.default_factory is not None or field.default is None:
        return ""
    text = json.dumps(field.default).strip('"')
    return f"`{text}`"


def meaning_cell(field: FieldInfo, description: str) -> str:
    if typing.get_origin(field.annotation) is not typing.Literal:
        return description
    choices = ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation))
    return f"{description} The choices are {choices}."


def table(section: type[Section]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, description in descriptions(section).items():
        field = section.model_fields[key]
        lines.append(f"| `{key}` | {default_cell(field)} | {meaning_cell(field, description)} |")
    return "\n".join(lines)


def page() -> str:
    sections = [f"\n## {title}\n\n{table(section)}\n" for title, section in SECTIONS.items()]
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

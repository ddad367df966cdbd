"""Writes settings.md from the settings' classes. `make docs` runs it, and a test checks that it was run."""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

from raylm.settings import config, families, sampling, space
from raylm.settings.section import Section

INTRODUCTION = """# Settings

<!-- Written by `make docs` from the code. Change the code, not this file. -->

A run's settings are these defaults, overlaid by a recipe, overlaid by `key=value` on the command line. A recipe is a
built-in name (`raylm recipes` lists them), or a YAML or JSON file with the sections below:

```sh
raylm recipes gpt-tiny > mine.yaml
raylm plan mine.yaml optim.lr=2e-3 train.tokens=1e7 "optim.betas=[0.9, 0.99]"
```

An unknown key is an error that suggests the nearest one. `null` unsets a key. An override of `train.steps`,
`train.tokens` or `train.epochs` replaces the recipe's length. Relative paths start at the current folder.

| Variable | Meaning |
|---|---|
| `RAYLM_STORAGE` | The root of `runs/` and `cache/`, a path or a URI. By default the current folder, \
or `~/raylm` in a job's uploaded folder. |
| `RAYLM_DEVICE`, `RAYLM_WORKERS` | The defaults of `cluster.device` and `cluster.workers`. |
| `RAYLM_NODE_CACHE` | Where a node keeps its copy of remote shards. By default in the temporary folder. |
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
    **{f"`model` of {name}": kind for name, kind in families.FAMILIES.items()},
    "`model` of your own family": families.OwnSettings,
    "`sweep` in a space": space.SweepSettings,
    "`search.KEY` in a space": space.Dimension,
    "Generation": sampling.Sampling,
    "Generation by a denoiser": sampling.Filling,
}


def rows(section: type[Section]) -> typing.Iterator[str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    for statement, following in itertools.pairwise(definition.body):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            field = section.model_fields[name := statement.target.id]
            is_plain = not field.is_required() and field.default_factory is None and field.default is not None
            default = f"`{json.dumps(field.default).strip(chr(34))}`" if is_plain else ""
            choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            yield f"| `{name}` | {default} | {following.value.value}{listed} |"


def page() -> str:
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{head}" + "\n".join(rows(it)) + "\n" for title, it in SECTIONS.items()
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

"""Writes settings.md from the settings classes. `make docs` runs this, and a test checks that the page is current."""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from raylm.settings import config, families, parsing, sampling, section, space, study
from raylm.settings.section import Section

INTRODUCTION = """# Settings

<!-- Written by `make docs` from the code. Change the code, not this file. -->

A run starts from the defaults below. A recipe overrides them, and `key=value` on the command line overrides the recipe.
A recipe is a built-in name (`raylm recipes` lists them), or a YAML or JSON file with the sections below:

```sh
raylm recipes gpt-tiny > mine.yaml
raylm plan mine.yaml optim.lr=2e-3 train.tokens=1e7 "optim.betas=[0.9, 0.99]"
```

An unknown key is an error that suggests the nearest one. An override that has no effect, such as `optim.momentum` with
AdamW, gets a warning. `null` unsets a key. An override of `train.steps`,
`train.tokens`, `train.epochs` or `train.flops` replaces the recipe's length. Relative paths start at the
current folder.

`--key=value` and `--key value` mean the same as `key=value`. A number may be written as `1e9`, or with `k`, `M`, `B` or
`T`, as in `train.tokens=2.5B`. In a file, `0100` is 100, a key is always text, and `yes` is not a number. A section
that occurs twice is merged. If a key is given twice, the later value counts,
with a warning.

| Variable | Meaning |
|---|---|
| `RAYLM_STORAGE` | The path or URI that holds `runs/` and `cache/`. The default is the current folder, \
or `~/raylm` in a Ray job with an uploaded working directory. |
| `RAYLM_DEVICE`, `RAYLM_WORKERS` | The defaults of `cluster.device` and `cluster.workers`. |
| `RAYLM_NODE_CACHE` | Where a node keeps its copy of remote shards. The default is in the temporary folder. |
| `RAYLM_NODE_CACHE_GB`, `RAYLM_STORAGE_PATIENCE` | The size of that copy, and how long to wait for a store that is \
out; see [clusters](clusters.md). |
| `RAYLM_TRUST` | Whether to run the code in another person's model folder: `ask` (the default), `never` or `always`; \
see [results](results.md#models-from-other-people). |
"""
LIMITS = f"""
## Limits

These lie far above real use. A value past one is refused at once, since it would fill the memory or overflow.

| What is limited | At most |
|---|---|
| A recipe or a space: its bytes, its values with aliases spelled out, and its levels of nesting | \
{parsing.MAX_BYTES:,}; {parsing.MAX_VALUES:,}; {parsing.MAX_DEPTH} |
| `data.vocab_size` | {config.MAX_VOCAB_SIZE:,} |
| `data.seq_len` | {config.MAX_SEQ_LEN:,} |
| The sources of `data.mixture` | {config.MAX_SOURCES:,} |
| `train.batch_size` | {config.MAX_BATCH_SIZE:,} |
| `train.steps`; `train.epochs` | {config.MAX_STEPS:,}; {config.MAX_EPOCHS:,} |
| `optim.embedding_lr_scale`, `optim.muon_lr_scale` | {config.MAX_LR_SCALE:,} |
| `cluster.workers`; `cluster.threads` | {config.MAX_WORKERS:,}; {config.MAX_THREADS:,} |
| A time | {config.MAX_HOURS:,} hours |
| A model's widths, head sizes and ranks, and `model.neurons` | {families.MAX_WIDTH:,} |
| `model.layers`, `model.substeps` | {families.MAX_LAYERS:,} |
| A model's heads and experts, `model.columns`, `model.partners` | {families.MAX_PARTS:,} |
| A model's context, `model.window`, `model.vocab_multiple`, `model.embedding_rows` | {families.MAX_LENGTH:,} |
| `model.bigram_rows` | {families.MAX_ROWS:,} |
| `model.layers` × `model.experts` | {families.MAX_EXPERTS_IN_ALL:,} |
| A model's parameters, as estimated from its settings | {families.MAX_PARAMETERS:,} |
| A sweep's grid points; its trials; its seeds | {space.MAX_GRID_POINTS:,}; {space.MAX_TRIALS:,}; {space.MAX_SEEDS:,} |
| The listed values of a searched key; ASHA's rungs | {space.MAX_LISTED_VALUES:,}; {space.MAX_RUNGS:,} |
| A comparison's budgets; its seeds; its candidates times sizes times budgets | \
{study.MAX_BUDGETS:,}; {study.MAX_SEEDS:,}; {study.MAX_CELLS:,} |
| `compare.lr_trials`, `compare.lr_extensions`; `compare.lr_factor` | {study.MAX_RATES:,}; {study.MAX_RATE_FACTOR:,} |
| `--max-tokens`, `--top-k`; `--gap`, `--block`, `--passes` | {sampling.MAX_TOKENS:,}; {sampling.MAX_MASKS:,} |
| `--repetition-penalty`, and its inverse | {sampling.MAX_PENALTY:,.0f} |
| Any other count; any other number | {section.MAX_COUNT:g}; {section.MAX_NUMBER:g} |
"""
SECTIONS: dict[str, type[Section]] = {
    "`data`": config.DataSettings,
    "`data.mixture.NAME`": config.Source,
    "`train`": config.TrainSettings,
    "`optim`": config.OptimSettings,
    "`eval`": config.EvalSettings,
    "`cluster`": config.ClusterSettings,
    "`run`": config.RunSettings,
    "`wandb`": config.WandbSettings,
    "`model`": families.ModelSettings,
    **{f"`model` of {name}": section for name, section in families.FAMILIES.items()},
    "`model` of your own family": families.OwnSettings,
    "`model` of a subclass of a built-in family": families.SubclassSettings,
    "`sweep` in a space": space.SweepSettings,
    "`search.KEY` in a space": space.Dimension,
    "`compare`": study.CompareSettings,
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
    return INTRODUCTION + "".join(sections) + LIMITS


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")

"""The command line. Exit status: 0 done, 2 the user's mistake, 130 stopped, 1 anything else."""

import io
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument, Option

from raylm import api
from raylm.errors import RaylmError, Stopped
from raylm.settings import recipe
from raylm.settings.section import flatten
from raylm.storage import Place
from raylm.terminal import cell, facts, printable, result_console, say, show, table

app = typer.Typer(
    help="Pretrain language models on Ray. Start with `raylm pretrain`, or look at `raylm recipes`.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Settings = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE] [key=value]...",
        help=f"A built-in recipe (by default {recipe.DEFAULT}) or a YAML or JSON file, then settings to change.",
    ),
]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model folder, a run folder for its best/, or a hub name.")]
AsJSON = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _recipe_first(words: list[str] | None) -> list[str]:
    starts_with_recipe = words and (not re.match(r"[\w.]+=", words[0]) or os.path.isfile(words[0]))
    return words if words and starts_with_recipe else [recipe.DEFAULT, *(words or [])]


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _print_text(text: str) -> None:
    """A pipe gets the very text; a terminal gets none of its control characters."""
    print(printable(text) if sys.stdout.isatty() else text)


@app.command()
def pretrain(settings: Settings = None) -> None:
    """Prepare the data if needed, then train. The same command again resumes."""
    api.pretrain(*_recipe_first(settings))


@app.command()
def prepare(
    settings: Settings = None,
    rows: Annotated[int, Option("--show", metavar="N", min=0, help="Decode the first N training rows.")] = 0,
    as_json: AsJSON = False,
) -> None:
    """Tokenize and pack a corpus, unless the cache has it."""
    dataset = api.prepare(*_recipe_first(settings))
    from raylm.data.loader import first_sequences
    from raylm.drivers.monitor import data_facts

    decoded = first_sequences(dataset, recipe.load(*_recipe_first(settings)), rows) if rows else []
    if as_json:
        _print_json(dataset.summary() | ({"rows": decoded} if rows else {}))
        return
    facts(data_facts(dataset), result_console)
    for number, text in enumerate(decoded):
        _print_text(f"\n── row {number} ──\n{text}")


@app.command()
def plan(settings: Settings = None, as_json: AsJSON = False) -> None:
    """Show parameters, FLOPs, memory, tokens and epochs, without training."""
    planned = api.plan(*_recipe_first(settings))
    if as_json:
        _print_json(asdict(planned))
        return
    facts(planned.facts(), result_console)
    print()
    groups = [group | {"parameters": f"{group['parameters']:,}"} for group in planned.groups]
    show(table(list(groups[0]), [list(group.values()) for group in groups]))


@app.command()
def sweep(
    space: Annotated[str, Argument(metavar="SPACE", help="A family's name for its built-in space, or a YAML file.")],
    settings: Annotated[
        list[str] | None, Argument(metavar="[key=value]...", help="Settings, and recipe=, metric=, sweep.*, search.*.")
    ] = None,
) -> None:
    """Search settings with Ray Tune. The same command again resumes."""
    api.sweep(space, *(settings or []))


@app.command()
def stop(run: Annotated[str, Argument(metavar="RUN", help="A run or sweep folder.")]) -> None:
    """Ask a run to checkpoint at its next step, then end."""
    say(f"Asked {run} to checkpoint and end." if api.stop(run) else f"Nothing is working on {run}.")


@app.command()
def evaluate(
    model: ModelPath,
    settings: Annotated[
        list[str] | None, Argument(metavar="[key=value]...", help="Such as data.path=FILES or cluster.workers=4.")
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Score a model on its own held-out splits, or on another corpus."""
    result = api.evaluate(model, *(settings or []))
    if as_json:
        _print_json(result)
    else:
        facts({key: cell(value) for key, value in flatten(result).items() if value != {}}, result_console)


@app.command()
def export(model: ModelPath, out: Annotated[str, Argument(metavar="OUT", help="A new folder.")]) -> None:
    """Write a model for transformers (gpt, moe) or in the official RWKV layout (rwkv7)."""
    difference = api.export(model, out)
    facts({"Exported": Place.of(out), "Checked": f"its logits are within {difference:.1e}"}, result_console)


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run or sweep folders, finished or not.")],
    out: Annotated[str, Option("--out", "-o", help="The HTML file to write.")] = "report.html",
) -> None:
    """Write one self-contained HTML page of charts, samples and settings."""
    _print_text(api.report(*runs, out=out))


@app.command()
def generate(
    model: ModelPath,
    prompt: Annotated[str, Option(help="The text to continue; for a model of ready ids, numbers.")] = "",
    max_tokens: Annotated[int | None, Option(help="New tokens at most.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from the likeliest tokens up to this mass.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, repeats become less likely.")] = None,
    stop_at_end: Annotated[bool | None, Option(help="Stop at the end of a document.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the draws.")] = None,
    suffix: Annotated[str | None, Option(help="Denoiser: fill a gap between the prompt and this text.")] = None,
    gap: Annotated[int | None, Option(help="Denoiser: tokens in the gap.")] = None,
    block: Annotated[int | None, Option(help="Denoiser: masks appended at a time.")] = None,
    passes: Annotated[int | None, Option(help="Denoiser: passes at most for a gap or block.")] = None,
    policy: Annotated[str | None, Option(help="Denoiser: confidence, left_to_right or adaptive.")] = None,
    threshold: Annotated[float | None, Option(help="Denoiser: the confidence that `adaptive` accepts.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or auto.")] = "auto",
) -> None:
    """Continue a prompt. Options that are left out have the family's defaults."""
    options = {name: value for name, value in locals().items() if name not in ("model", "prompt", "device")}
    _print_text(api.load(model, device).generate(prompt, **options))


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[RECIPE]")] = None) -> None:
    """List the built-in recipes, or print one as YAML to start from."""
    built_in = recipe.packaged("recipes")
    if name is None:
        facts({name: recipe.describe(file) for name, file in built_in.items()}, result_console)
    else:
        print(built_in[name].read_text(encoding="utf-8") if name in built_in else recipe.load(name).to_yaml(), end="")


def main(arguments: Sequence[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # What its encoding lacks is escaped, as on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="raylm")
    except RaylmError as error:
        is_stop = isinstance(error, Stopped)
        say(str(error) if is_stop else f"Error: {error}", "" if is_stop else "red")
        sys.exit(error.exit_status)

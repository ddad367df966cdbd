"""The commands. Each calls a function of `raylm.api` and prints its result. Its docstring is its text in `--help`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import raylm
from raylm import api, terminal
from raylm.artifacts.leaks import LEAK_KEY, noting_leak
from raylm.cli import speaking
from raylm.errors import RaylmError, UserError
from raylm.settings import gpus, recipe
from raylm.settings.section import flatten
from raylm.storage import Place, storage_root
from raylm.terminal import cell, facts, plural, printable, result_console, say, show, table

if TYPE_CHECKING:
    from raylm.results.model import Model

app = typer.Typer(
    help="Pretrain language models on Ray. Run `raylm pretrain` for a first model, or `raylm recipes` to see more.",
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
        help=(
            f"A built-in recipe or a YAML or JSON file (the default is {recipe.DEFAULT}), "
            "followed by settings to override, such as train.steps=100 or --train.steps 100."
        ),
    ),
]
ModelPath = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A model folder, checkpoint, hub name or RWKV .pth file, or a run folder, whose best weights are used.",
    ),
]
AsJSON = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_BOUNDED_METRICS = ("bits_per_byte", "perplexity")  # A denoiser has only upper bounds on these.


def recipe_first(words: list[str] | None) -> list[str]:
    """Return the words with the default recipe in front, unless they already start with a recipe."""
    if not words:
        return [recipe.DEFAULT]
    return [recipe.DEFAULT, *words] if recipe.is_override(words[0]) else words


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _print_text(text: str) -> None:
    """Print text unchanged to a pipe, and with its control characters escaped to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"raylm {raylm.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    quiet: Annotated[
        bool, Option("--quiet", "-q", help="Print only results, warnings and errors. It may also follow the command.")
    ] = False,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print raylm's version.")
    ] = False,
) -> None:
    if quiet:
        context.with_resource(terminal.quiet(show_results=True))


@app.command()
def pretrain(settings: Settings = None) -> None:
    """Prepare the data if needed, then train a model.

    Run the same command again to resume from the latest checkpoint.
    """
    api.pretrain(*recipe_first(settings))


@app.command()
def prepare(
    settings: Settings = None,
    show_count: Annotated[
        int, Option("--show", metavar="N", min=0, help="Print the first N training sequences as text.")
    ] = 0,
    step: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Print the sequences that step N trains on. RECIPE may then be a run folder."),
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Tokenize and pack a corpus, unless it is already cached."""
    words = recipe_first(settings)
    if step is not None and show_count:
        raise UserError("--show prints the first sequences, and --step those of one step. Give only one of them.")
    if step is not None:
        _print_step(words, step, as_json)
        return

    dataset = api.prepare(*words)
    # These are imported late, to keep `--help` and errors in the settings quick.
    from raylm.data.loader import first_sequences
    from raylm.drivers.monitor import data_facts

    sequences = []
    if show_count:
        config = recipe.load(words[0], recipe.parse(words[1:], quietly=True))
        sequences = first_sequences(dataset, config, show_count)
    if as_json:
        shown = {"rows": sequences} if show_count else {}
        _print_json(dataset.summary() | shown)
        return
    facts(data_facts(dataset), result_console)
    for number, text in enumerate(sequences):
        _print_text(f"\n── sequence {number} ──\n{text}")


def _print_step(words: list[str], step: int, as_json: bool) -> None:
    from raylm.data.loader import marked_text
    from raylm.drivers.batches import prepare_step

    dataset, sequences = prepare_step(words[0], words[1:], step)
    if as_json:
        details = {
            "step": step,
            "rows": [sequence.text for sequence in sequences],
            "ids": [sequence.ids for sequence in sequences],
            "sources": [sequence.source for sequence in sequences],
            "epochs": [sequence.epoch for sequence in sequences],
        }
        if dataset.example_kinds:
            details["scored"] = [sequence.scored for sequence in sequences]
        _print_json(dataset.summary() | details)
        return
    lines = {"Data": dataset.path, "Step": f"{step:,}, with {plural(len(sequences), 'sequence')}"}
    if dataset.example_kinds:
        lines["Scored"] = "in an example, only what stands between ⟦ and ⟧"
    facts(lines, result_console)
    for number, sequence in enumerate(sequences):
        source = f" of {sequence.source}" if sequence.source else ""
        text = marked_text(sequence.ids, sequence.scored, dataset.tokenizer)
        _print_text(f"\n── sequence {number}, from epoch {sequence.epoch}{source} ──\n{text}")


@app.command()
def plan(
    settings: Settings = None,
    as_json: AsJSON = False,
    gpu: Annotated[
        str | None, Option(help=f"Say whether it fits this GPU: {', '.join(gpu.name for gpu in gpus.GPUS)}.")
    ] = None,
    mfu: Annotated[float | None, Option(help="The MFU to assume for the time on that GPU. The default is 0.4.")] = None,
) -> None:
    """Estimate a run's size and cost without training.

    This shows its parameters, FLOPs, memory, tokens and epochs, and the optimizer's parameter groups.
    """
    planned = api.plan(*recipe_first(settings), gpu=gpu, mfu=mfu)
    if as_json:
        _print_json(asdict(planned))
        return
    facts(planned.facts(), result_console)
    print()
    groups = [group | {"parameters": f"{group['parameters']:,}"} for group in planned.groups]
    header = list(groups[0])
    rows = [list(group.values()) for group in groups]
    show(table(header, rows))


@app.command()
def check(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[RECIPE]... [key=value]...", help="Recipes to measure, and settings such as cluster.workers=8."
        ),
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Check that this device, cluster and storage can train.

    This compares each fast path with its plain twin, and measures each recipe's speed and memory on random ids. The
    exit status is 0 only if no check fails.
    """
    result = api.check(*(words or []))
    if as_json:
        _print_json(result.summary())
    else:
        show(table(*result.table()))
    if not result.ok:
        names = dict.fromkeys(finding.name for finding in result.failures)
        raise RaylmError(f"{plural(len(result.failures), 'check')} failed: {', '.join(names)}.")
    say("No check failed.")


@app.command()
def sweep(
    space: Annotated[
        str, Argument(metavar="SPACE", help="A YAML file, or a family's name for its built-in search space.")
    ],
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="[key=value]...",
            help="Settings for all trials, or changes to the space: recipe, metric, sweep.* and search.*.",
        ),
    ] = None,
) -> None:
    """Search for the best settings with Ray Tune.

    Run the same command again to resume the sweep.
    """
    api.sweep(space, *(settings or []))


@app.command()
def compare(
    words: Annotated[
        list[str],
        Argument(
            metavar="CANDIDATE... [key=value]...",
            help=(
                "Recipes and classes as file.py:Name, or one study file, followed by settings for all of them, such as "
                "data.path=corpus/ compare.flops=[1e12,4e12]."
            ),
        ),
    ],
    dry_run: Annotated[bool, Option("--dry-run", help="Print what it would cost, and train nothing.")] = False,
    as_json: AsJSON = False,
) -> None:
    """Find out which architecture is better at the same budget.

    Each candidate gets the same data and the same search for its learning rate, and is then scored on fresh seeds. Run
    the command again to resume it, or to add a candidate, a seed or a budget.
    """
    if not as_json:
        api.compare(*words, dry_run=dry_run)
        return
    with terminal.without_results():
        comparison = api.compare(*words, dry_run=dry_run)
    _print_json(comparison.to_dict())


@app.command()
def status(
    folders: Annotated[
        list[str] | None,
        Argument(metavar="[FOLDER]...", help="Runs, sweeps, comparisons, or folders with some. The default is runs/."),
    ] = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep the table up to date until Ctrl-C.")] = False,
    as_json: AsJSON = False,
) -> None:
    """Show which runs, sweeps and comparisons are running, and how far they are.

    A run is running, stopped, crashed, diverged or completed.
    """
    folders = folders or []
    if watch:
        from raylm.cli.watch import watch_status

        watch_status(folders, as_json)
        return
    rows = api.status(*folders)
    if as_json:
        _print_json(rows)
    elif rows:
        show(rows.for_terminal(result_console.width if result_console.is_terminal else None))
    else:
        where = ", ".join(folders) or storage_root() / "runs"
        say(f"There is no run or sweep in {where}. To look elsewhere, name a folder.")


@app.command()
def stop(run: Annotated[str, Argument(metavar="RUN", help="The folder of a run, a sweep or a comparison.")]) -> None:
    """Ask a run, a sweep or a comparison to save a checkpoint and stop."""
    if api.stop(run):
        say(f"Asked {run} to checkpoint and end.")
    else:
        say(f"Nothing is working on {run}.")


@app.command()
def evaluate(
    model: ModelPath,
    settings: Annotated[
        list[str] | None,
        Argument(metavar="[key=value]...", help="Settings to override, such as data.path=FILES or eval.tasks=FILE."),
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Score a model on its held-out splits, on another corpus or on tasks."""
    result = api.evaluate(model, *(settings or []))
    if as_json:
        _print_json(result)
        return
    from raylm.results.task_scores import as_facts

    tasks = result.pop("tasks", {})
    values = flatten(result)
    metrics = {key: cell(value) for key, value in values.items() if value != {}}
    for key in metrics:
        name = key.rpartition(".")[2]
        section = key.removesuffix(name)
        if name in _BOUNDED_METRICS and (values.get("is_bound") or values.get(section + "is_bound")):
            metrics[key] = f"≤ {metrics[key]}"
        if name == "bits_per_byte" and values.get(section + "lost_fraction"):
            metrics[key] += " (too low, since the tokenizer lost some of the text)"
        if name in (*_BOUNDED_METRICS, "loss", "accuracy"):
            metrics[key] = noting_leak(metrics[key], result.get(LEAK_KEY))
    task_lines = {label: noting_leak(line, result.get(LEAK_KEY)) for label, line in as_facts(tasks).items()}
    facts(metrics | task_lines, result_console)


@app.command()
def export(model: ModelPath, out: Annotated[str, Argument(metavar="OUT", help="A new or empty folder.")]) -> None:
    """Convert a model for use in another library.

    A gpt or moe model is written for transformers, and an rwkv7 model in the official RWKV layout.
    """
    difference = api.export(model, out)
    facts({"Exported": Place.of(out), "Checked": f"its logits are within {difference:.1e}"}, result_console)


@app.command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Runs, sweeps, comparisons, or folders with some.")],
    out: Annotated[str, Option("--out", "-o", help="The HTML file to write.")] = "report.html",
) -> None:
    """Write an HTML page of charts, samples and settings."""
    _print_text(api.report(*runs, out=out))


@app.command()
def generate(
    model: ModelPath,
    prompt: Annotated[
        str, Option(help="The text to continue or to speak, or token ids if the model has no tokenizer.")
    ] = "",
    prompts_file: Annotated[
        str | None,
        Option("--prompts", metavar="FILE", help="A prompt on each line, or JSON Lines with the field `prompt`."),
    ] = None,
    chat: Annotated[
        bool,
        Option("--chat", help="Answer the prompt as a user's message. Without one, each line of the input is a turn."),
    ] = False,
    system: Annotated[str | None, Option(help="With --chat: a system message to put first.")] = None,
    max_tokens: Annotated[int | None, Option(help="The maximum number of tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(help="The softmax temperature. 0 is greedy decoding.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from the K most likely tokens. 0 samples from all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the most likely tokens up to this probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="A value above 1 makes repeats less likely.")] = None,
    stop_at_end: Annotated[bool | None, Option(help="Stop at the end of a document.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Stop before this text is generated. It can be repeated.")
    ] = None,
    seed: Annotated[int | None, Option(help="The random seed for sampling.")] = None,
    suffix: Annotated[str | None, Option(help="Denoiser only: fill a gap between the prompt and this text.")] = None,
    gap: Annotated[int | None, Option(help="Denoiser only: the number of tokens in the gap.")] = None,
    block: Annotated[int | None, Option(help="Denoiser only: the number of masks to append at a time.")] = None,
    passes: Annotated[int | None, Option(help="Denoiser only: the most forward passes for a gap or block.")] = None,
    policy: Annotated[
        str | None, Option(help="Denoiser only: the order of unmasking (confidence, left_to_right or adaptive).")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="Denoiser only: the probability at which the adaptive policy accepts a token.")
    ] = None,
    out: Annotated[
        str | None, Option("--out", "-o", metavar="FILE.wav", help="Speech only: the file to write the sound to.")
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Speech only: a further field of the prompt, such as speaker=jackson."),
    ] = None,
    recording: Annotated[
        str | None, Option(metavar="FILE", help="Speech only: a recording to continue, whose words begin the prompt.")
    ] = None,
    device: Annotated[str, Option(help="The device to run on: cpu, cuda, cuda:N or auto.")] = "auto",
    as_json: AsJSON = False,
) -> None:
    """Continue one prompt or several with a trained model, chat with it, or have it speak.

    An option that is left out takes the default of the model's family.
    """
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop_at_end": stop_at_end,
        "seed": seed,
        "gap": gap,
        "block": block,
        "passes": passes,
        "policy": policy,
        "threshold": threshold,
    }
    if prompt and prompts_file is not None:
        raise UserError("--prompt and --prompts cannot be combined. Add the prompt to the file.")
    if system is not None and not chat:
        raise UserError("--system is a message of a chat. Add --chat.")
    if chat and suffix is not None:
        raise UserError("--suffix is for a gap in a text, and has no effect with --chat. Leave one of them out.")
    fields = speaking.parse_fields(field or [])
    asks_for_speech = out is not None or recording is not None or bool(fields)
    if chat and asks_for_speech:
        raise UserError("--out, --field and --recording are for a model of speech, which cannot --chat.")
    if chat and not prompt and prompts_file is None:
        _converse(api.load(model, device), as_json, system=system, stop=stop, **options)
        return
    from raylm.data.read.prompt_file import read_prompts  # It imports pyarrow.

    prompts = [prompt] if prompts_file is None else read_prompts(Place.of(prompts_file))
    loaded = api.load(model, device)
    if asks_for_speech or (loaded.module.vocabulary.codec and not chat):
        options |= {"suffix": suffix, "stop": stop or None}
        _print_speech(speaking.speak(loaded, prompts, out, fields, recording, **options), as_json)
        return
    if chat:
        texts = loaded.chat(prompts, system=system, stop=stop, **options)
    else:
        texts = loaded.generate(prompts, suffix=suffix, stop=stop, echo=not as_json, **options)
    if as_json:
        _print_json([{"prompt": given, "generated": text} for given, text in zip(prompts, texts, strict=True)])
    else:
        _print_text("\n---\n".join(texts))


def _print_speech(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        _print_json(rows)
        return
    for row in rows:
        _print_text(row.get("file", row["generated"]))
    if "file" not in rows[0]:
        say("These are the codec's ids. To hear them, add --out speech.wav.")


def _converse(model: "Model", as_json: bool, **options: Any) -> None:
    """Answer each line of the standard input as the user's next turn, until the input ends."""
    if sys.stdin.isatty():
        say("Type a message and press Enter. Ctrl-D ends the chat.")
    messages = []
    turns = []
    for line in sys.stdin:
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        if not text.strip():
            continue
        messages.append({"role": "user", "content": text})
        answer = model.chat(messages, **options)
        messages.append({"role": "assistant", "content": answer})
        turns.append({"prompt": text, "generated": answer})
        if not as_json:
            _print_text(answer)
            sys.stdout.flush()  # A program at the other end of a pipe may wait for it.
    if as_json:
        _print_json(turns)


@app.command()
def cache(
    settings: Annotated[
        list[str] | None, Argument(metavar="[key=value]...", help="data.cache_dir, for a cache in another place.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Remove what no known run or sweep uses.")] = False,
    runs: Annotated[
        list[str] | None, Option(metavar="FOLDER", help="A further folder to search for runs. It can be repeated.")
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """List the cached data sets and models, and the runs that use them."""
    rows = api.cache(*(settings or []), prune=prune, runs=runs or [])
    if as_json:
        _print_json(rows)
    elif rows:
        show(rows.for_terminal())
    else:
        say("The cache is empty.")


@app.command()
def recipes(name: Annotated[str | None, Argument(metavar="[RECIPE]", help="The recipe to print.")] = None) -> None:
    """List the built-in recipes, or print one as YAML."""
    built_in = recipe.packaged("recipes")
    if name is None:
        facts({recipe_name: recipe.describe(file) for recipe_name, file in built_in.items()}, result_console)
    elif name in built_in:
        # The file itself is printed, because it is short and has comments.
        print(built_in[name].read_text(encoding="utf-8"), end="")
    else:
        print(recipe.load(name).to_yaml(), end="")

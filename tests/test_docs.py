"""Every command in the README and the manual is run or parsed, and every link leads somewhere."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

import raylm
from raylm import cli as command_line
from raylm.cli import commands, flags
from raylm.errors import UserError
from raylm.results.finding import find_model
from raylm.results.scoring import Scoring
from raylm.settings import recipe, space, study
from raylm.storage import Place
from tests.support import ROOT, column, sentences

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OWN_FAMILY = ROOT / "docs/own-family.md"
COMPARING = ROOT / "docs/comparing.md"
TUTORIAL = ROOT / "docs/tutorial.md"

# In running text, a command is meant to be typed if it has a setting or a flag, or names a target of make.
INLINE_COMMAND = r"`((?:raylm|make) [^`]*[=-][^`]*|make \w+)`"


def read(path):
    return path.read_text(encoding="utf-8")


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def shell_commands(page):
    for block in code_blocks(page, "sh"):
        yield from block.replace("\\\n", "").splitlines()


def documented_commands():
    for page in PAGES:
        yield from shell_commands(page)
        yield from re.findall(INLINE_COMMAND, read(page))
        for block in code_blocks(page, "yaml"):
            kuberay_entrypoint = yaml.safe_load(block).get("spec", {}).get("entrypoint")
            if kuberay_entrypoint:
                yield kuberay_entrypoint.strip()


def parse_arguments(command, words):
    """The arguments of a click command, or of the subcommand that the words name."""
    while hasattr(command, "commands"):
        command = command.get_command(None, words[0])
        words = words[1:]
    return command.make_context("command", list(words)).params


def check_raylm_command(words, workshop):
    """Check a command's flags and settings by that command's own rules, without running it."""
    command = typer.main.get_command(command_line.app)
    words = [word for word in flags.normalize(words, command) if word not in flags.QUIET_FLAGS]
    name = words[0]
    if name.startswith("-"):
        assert name in [flag for option in command.params for flag in option.opts]
        return
    arguments = parse_arguments(command, words)
    if name in ("pretrain", "prepare", "plan"):
        recipe.load(*commands.recipe_first(list(arguments["settings"])))
    elif name == "sweep":
        space.load(arguments["space"], *arguments["settings"])
    elif name == "compare":
        study.load(*arguments["words"])
    elif name == "evaluate":
        # A small trained model stands in for the one that the command names.
        model = find_model(str(workshop.trained("gpt").path))
        Scoring.of(model, recipe.parse(arguments["settings"]))
    elif name == "recipes" and arguments["name"]:
        recipe.load(arguments["name"])


def check_command(words, workshop):
    match words:
        case ["raylm" | ".venv/bin/raylm", *rest]:
            check_raylm_command(rest, workshop)
        case ["python", "-m", "benchmarks", *rest]:
            from benchmarks.__main__ import NAMES, main

            app = typer.Typer()
            app.command()(main)
            names = parse_arguments(typer.main.get_command(app), rest)["names"] or ()
            assert set(names) <= set(NAMES)
        case ["python", script, *rest]:
            # A script in pipelines/ takes the arguments of the command with the same name.
            assert (ROOT / script).is_file()
            check_raylm_command([Path(script).stem, *rest], workshop)
        case ["ray", *rest]:
            from ray.scripts.scripts import cli as ray_cli

            job_entrypoint = parse_arguments(ray_cli, rest).get("entrypoint")
            if job_entrypoint:
                check_command(list(job_entrypoint), workshop)
        case ["aws", service, _, *rest]:
            import botocore.session

            assert service in botocore.session.get_session().get_available_services()
            assert all((ROOT / word).is_file() for word in rest if word.endswith(".yaml"))
        case ["tensorboard", *_]:
            from tensorboard import default, program

            program.TensorBoard(default.get_plugins()).configure(words)
        case ["mlflow", command, *rest]:
            from mlflow.cli import cli as mlflow_cli

            parse_arguments(mlflow_cli, [command, *rest])
        case ["make", target]:
            assert f"\n{target}:" in read(ROOT / "Makefile")
        case ["pip", "install", *requirements]:
            known_extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(requirements)):
                assert set(extras.split(",")) <= set(known_extras)
        case ["source", script]:
            assert script == ".venv/bin/activate"
        case _:
            pytest.fail(f"Teach this test to check {words}")


@pytest.mark.slow
@pytest.mark.parametrize("line", sorted(set(documented_commands())))
def test_a_command_parses(line, workshop):
    # The commands refer to these files.
    for name in ("mine.yaml", "runs/first/config.yaml", "runs/search/best.yaml"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(recipe.load("gpt-tiny").to_yaml())
    Path("space.yaml").write_text(code_blocks(ROOT / "docs/sweeps.md", "yaml")[0])
    Path("study.yaml").write_text(code_blocks(COMPARING, "yaml")[0])

    without_redirection = line.partition(" > ")[0]
    check_command(shlex.split(without_redirection, comments=True), workshop)


@pytest.mark.parametrize("setting", ["optim.lr=0.01", "data.tokenizer=byte"])
def test_an_evaluate_command_fails_the_check_with_a_setting_that_only_pretrain_takes(setting, workshop):
    check_command(["raylm", "pretrain", "gpt-tiny", setting], workshop)
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        check_command(["raylm", "evaluate", "runs/first", setting], workshop)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)(.*?)\)", read(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


def test_the_settings_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert page == read(ROOT / "docs/settings.md"), "Run `make docs`."


def train_own_family_example(number, file_name, cli, workshop):
    """Save the page's Nth example, train it with the Nth command, and check that it learns."""
    Path(file_name).write_text(code_blocks(OWN_FAMILY, "python")[number])
    words = shlex.split(code_blocks(OWN_FAMILY, "sh")[number])[1:]
    small = [f"data.path={workshop.corpus}", "data.tokenizer=char", "data.seq_len=24", "train.steps=30"]
    result = cli(*words, *small, "cluster.workers=0", "run.dir=run")
    assert result.status == 0, result.err

    run = raylm.Run(Place.of("run"))
    validation = run.report["val"]
    assert validation["loss"] < validation["unigram_loss"] - 1
    return run


def test_the_example_of_a_plain_module_learns(cli, workshop):
    train_own_family_example(0, "mine.py", cli, workshop)


def test_the_example_of_a_family_learns_logs_its_metric_and_uses_its_cache(cli, workshop):
    import torch

    run = train_own_family_example(1, "recurrent.py", cli, workshop)
    z_losses = column(run, "recurrent/z_loss")
    assert z_losses and min(z_losses) > 0

    model = raylm.load(run)
    ids = torch.arange(10)[None]
    cache = raylm.Cache()
    with torch.no_grad():
        in_two_calls = torch.cat([model.module(ids[:, :6], cache), model.module(ids[:, 6:], cache)], dim=1)
        torch.testing.assert_close(in_two_calls, model.module(ids))
    assert cache.length == 10
    assert len(model.generate("the cat", max_tokens=40)) > len("the cat")


@pytest.mark.parametrize(("number", "file_name"), [(2, "parts.py"), (3, "shared.py")])
def test_the_examples_that_change_gpt_build_and_do_not_leak(number, file_name):
    from raylm.drivers.jobs import JobBuilder
    from raylm.training.causality import Causality, check_blueprint
    from raylm.vocabulary import Vocabulary

    Path(file_name).write_text(code_blocks(OWN_FAMILY, "python")[number])
    words = shlex.split(code_blocks(OWN_FAMILY, "sh")[number])[2:]
    builder = JobBuilder.of(recipe.load(*words, "data.seq_len=8"))
    builder.check()
    assert check_blueprint(builder.blueprint(Vocabulary(50, 49))) == Causality()


@pytest.mark.slow
def test_the_tutorial_leads_from_text_files_to_a_model_in_transformers(cli, capsys):
    Path("stories").mkdir()
    for number, text in enumerate(sentences(400)):
        Path(f"stories/{number}.txt").write_text(text)

    # These settings keep the commands short and Ray out of them.
    small = ["data.seq_len=16", "data.validation_fraction=0.1", "train.steps=5", "cluster.workers=0"]
    for line in shell_commands(TUTORIAL):
        program, *words = shlex.split(line, comments=True)
        if program != "raylm":
            continue
        if words[0] in ("prepare", "plan", "pretrain"):
            words += small
        result = cli(*words)
        assert result.status == 0, result.err

    exec(code_blocks(TUTORIAL, "python")[0], {})
    assert capsys.readouterr().out.startswith("Once upon a time")


def test_the_idea_of_the_comparison_tutorial_is_causal_and_its_study_can_be_planned(cli, workshop):
    Path("mine.py").write_text(code_blocks(COMPARING, "python")[0])
    Path("mixers.py").write_text(code_blocks(COMPARING, "python")[1])
    Path("study.yaml").write_text(code_blocks(COMPARING, "yaml")[0])
    small = [f"data.path={workshop.corpus}", "data.tokenizer=char", "data.seq_len=8", "--dry-run"]
    for words in (["gpt-tiny", "mine.py:Net", "compare.flops=1e10"], ["study.yaml"]):
        result = cli("compare", *words, *small)
        assert result.status == 0, result.err
        assert "refused" not in result.err and "cannot be built" not in result.err


@pytest.mark.slow
def test_the_python_examples_run(capsys):
    for example in code_blocks(ROOT / "docs/results.md", "python"):
        exec(example, {})
    assert "torch.Size([" in capsys.readouterr().out

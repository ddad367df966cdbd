"""Every command in the README and the manual is run or parsed, and every link leads somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from raylm import cli as command_line
from raylm.settings import recipe, space
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands():
    for page in PAGES:
        for block in blocks(page, "sh"):
            yield from block.replace("\\\n", "").splitlines()
        for block in blocks(page, "yaml"):
            if entrypoint := yaml.safe_load(block).get("spec", {}).get("entrypoint"):
                yield entrypoint.strip()
        # In running text, a command with a setting or a flag is meant to be typed.
        yield from re.findall(r"`((?:raylm|make) [^`]*[=-][^`]*|make \w+)`", page.read_text(encoding="utf-8"))


def parse(command, words):
    """The arguments of a click command, or of the subcommand that the words name."""
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context("command", list(words)).params


def check(words):
    match words:
        case ["raylm" | ".venv/bin/raylm", name, *_]:
            arguments = parse(typer.main.get_command(command_line.app), words[1:])
            if name in ("pretrain", "prepare", "plan"):
                recipe.load(*command_line._recipe_first(list(arguments["settings"])))
            elif name == "sweep":
                space.load(arguments["space"], *arguments["settings"])
            elif name == "evaluate":
                recipe.load("gpt-tiny", *arguments["settings"])
            elif name == "recipes" and arguments["name"]:
                recipe.load(arguments["name"])
        case ["python", "-m", "benchmarks", *rest]:
            from benchmarks.__main__ import NAMES, main

            app = typer.Typer()
            app.command()(main)
            assert set(parse(typer.main.get_command(app), rest)["names"] or ()) <= set(NAMES)
        case ["python", script, *rest]:
            assert (ROOT / script).is_file()
            check(["raylm", Path(script).stem, *rest])
        case ["ray", *rest]:
            from ray.scripts.scripts import cli as ray

            if entrypoint := parse(ray, rest).get("entrypoint"):
                check(list(entrypoint))
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *wanted]:
            extras = re.findall(r"\[(.*?)\]", " ".join(wanted))
            assert all(
                f"\n{it} = [" in (ROOT / "pyproject.toml").read_text() for it in ",".join(extras).split(",") if it
            )
        case ["source", script]:
            assert script == ".venv/bin/activate"
        case _:
            pytest.fail(f"Teach this test to check {words}")


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_a_command_parses(line):
    for name in ("mine.yaml", "runs/first/config.yaml", "runs/search/best.yaml"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(recipe.load("gpt-tiny").to_yaml())
    Path("space.yaml").write_text(blocks(ROOT / "docs/sweeps.md", "yaml")[0])
    check(shlex.split(line.partition(" > ")[0], comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)(.*?)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link


def test_the_settings_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert page == (ROOT / "docs/settings.md").read_text(encoding="utf-8"), "Run `make docs`."


def test_the_example_of_an_own_family_learns(cli, workshop):
    page = ROOT / "docs/own-family.md"
    Path("mine.py").write_text(blocks(page, "python")[0])
    small = [f"data.path={workshop.corpus}", "data.tokenizer=char", "data.seq_len=24", "train.steps=30"]
    result = cli(*shlex.split(blocks(page, "sh")[0])[1:], *small, "cluster.workers=0", "run.dir=run")
    assert result.status == 0, result.err
    val = yaml.safe_load(Path("run/report.json").read_text())["val"]
    assert val["loss"] < val["unigram_loss"] - 1


@pytest.mark.slow
def test_the_python_example_runs(capsys):
    exec(blocks(ROOT / "docs/results.md", "python")[0], {})
    assert "torch.Size([" in capsys.readouterr().out

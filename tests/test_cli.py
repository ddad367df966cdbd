"""The command line as a user meets it, without Ray."""

import json
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import yaml

import raylm
from raylm.data.loader import BatchLoader
from raylm.settings import recipe
from raylm.settings.families import BUILT_IN_FAMILIES
from tests.support import ROOT, write_jsonl

QUICK = ["cluster.workers=0", "train.steps=2", "data.tokenizer=byte"]
BAD_FILES = {
    "empty.txt": "",
    "short.txt": "abcdefghij",
    "broken.jsonl": '{"text": "a"}\n{"te',
    "broken.yaml": "a: [",
}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["train.stepz=3"], "Unknown setting train.stepz. Did you mean train.steps?"),
        (["trian.steps=3"], "Did you mean train?"),
        (["model.widht=3"], "Did you mean model.width?"),
        (["train.steps=many"], "train.steps=many is not valid: it should be a valid integer"),
        (["train.steps=0"], "should be greater than 0"),
        (["optim.lr=nan"], "optim.lr=nan is not valid"),
        (["optim.name=adam"], "should be 'adamw'"),
        (["train.steps=2", "train.epochs=1"], "train.steps and train.epochs"),
        (["train.checkpoint_every=soon"], "such as 90s"),
        (["model.width=129"], "model.width=129 is not divisible by model.heads=2"),
        (["model.family=gtp"], "Did you mean gpt?"),
        (["model.family=moe"], "moe-tiny"),
        (["cluster.workers=[3,1]"], "smaller number first"),
        (["data.encoding=klingon"], "should name a text encoding"),
        (["data.tokenizer=none", "data.vocab_size=null"], "needs data.vocab_size"),
        (["data.tokenizer=./nowhere.json"], "nowhere.json does not exist"),
        (["data.path=nowhere.txt"], "nowhere.txt does not exist"),
        (["data.path=empty.txt"], "no document for the train split in"),
        (["data.path=broken.jsonl"], "broken.jsonl, line 2: this is not valid JSON"),
        (["data.path=short.txt", "data.tokenizer=byte"], "has 10 tokens, and one sequence of data.seq_len=64 needs 65"),
        (["train.init_from=./nowhere"], "nowhere does not exist"),
        (["train.resume_from=nowhere"], "no whole checkpoint"),
        (["run.dir=."], "is no run"),
        (["gpt-tniy"], "Did you mean gpt-tiny?"),
        (["gpt-tiny", "steps"], "Write key=value"),
        (["broken.yaml"], "cannot be read"),
        (["gpt-llama"], "names no corpus"),
        pytest.param(
            ["cluster.device=cuda"], "no GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_a_mistake_gets_one_message_before_ray_starts(cli, words, expected):
    for name, content in BAD_FILES.items():
        Path(name).write_text(content)

    result = cli("pretrain", *words)

    assert result.status == 2
    assert result.out == ""
    assert expected in result.err.splitlines()[-1]
    assert result.err.count("Error") == 1
    assert "Starting Ray" not in result.err
    assert {name: Path(name).read_text() for name in BAD_FILES} == BAD_FILES
    assert not Path("runs").exists()


@pytest.mark.parametrize("words", [["--help"], ["pretrain", "train.stepz=1"], ["recipes"]])
def test_help_and_settings_errors_import_nothing_heavy(words):
    # `-X importtime` prints a line for each import, which ends with "| module".
    command = [sys.executable, "-X", "importtime", "-m", "raylm", *words]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "raylm.cli" in imported
    assert imported.isdisjoint({"torch", "ray", "pyarrow", "pandas", "numpy"})


def test_a_run_from_start_to_sample(cli, workshop):
    words = ["pretrain", f"data.path={workshop.corpus}", *QUICK]
    first = cli(*words)
    (run,) = Path("runs").absolute().iterdir()
    assert first.status == 0
    assert first.err.startswith(f"Output      {run.parent}")
    assert "Starting the run" in first.err
    assert f"raylm generate {run}" in first.out
    assert "\x1b" not in first.err  # Output that is not a terminal gets no escape codes.
    modified_at = {file: file.stat().st_mtime_ns for file in run.rglob("*") if file.is_file()}

    # The same command, or the recipe that the run saved, finds the finished run.
    assert "is finished; there is nothing to train" in cli(*words).err
    assert "is finished" in cli("pretrain", run / "config.yaml", f"run.dir={run}").err

    # Other settings or other data are refused in the same folder.
    other_settings = cli(*words, f"run.dir={run}", "optim.lr=0.5")
    assert other_settings.status == 2
    assert "optim.lr was 0.005 and is now 0.5" in other_settings.err
    other_data = cli(*words, f"run.dir={run}", "data.min_length=30")
    assert other_data.status == 2
    assert "the data differs" in other_data.err

    # None of those commands wrote to the run.
    assert {file: file.stat().st_mtime_ns for file in modified_at} == modified_at

    # Without run.dir, other settings start a new run, which says how it differs.
    assert f"nearest earlier run, {run.name}: train.seed was 0 and is now 1" in cli(*words, "train.seed=1").err

    prompt = "[red]the"  # Rich would take this for markup.
    sample = cli("generate", run, "--prompt", prompt, "--max-tokens", 5, "--seed", 1)
    assert sample.out.startswith(prompt)
    assert len(sample.out) > len(prompt + "\n")
    assert sample.out == raylm.load(run).generate(prompt, max_tokens=5, seed=1) + "\n"
    assert cli("generate", run, "--top-p", 2).status == 2
    assert cli("generate", run, "--suffix", "x").status == 2


@pytest.mark.slow
def test_in_process_training_never_imports_ray(workshop):
    code = f"import raylm, sys; raylm.pretrain({workshop.recipe_file()!r}); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_prepare_shows_counts_and_sequences(cli):
    corpus = write_jsonl("a.jsonl", ["one", "two"])
    words = ["prepare", f"data.path={corpus}", "data.validation_fraction=0", *QUICK]

    summary = json.loads(cli(*words, "--json").out)

    assert summary["splits"] == {"train": {"documents": 2, "tokens": 8, "bytes": 6}}
    assert summary["end_id"] == 256
    assert Path(summary["path"], "manifest.json").exists()
    assert "one<|endoftext|>two<|endoftext|>" in cli(*words, "--show", 1).out


def test_prepare_shows_what_a_step_trained_on(cli, workshop, monkeypatch):
    trained_on = {}
    batch = BatchLoader.batch

    def remember(loader, step):
        sequences = batch(loader, step)
        trained_on[step + 1] = [ids.tolist() for ids in sequences]  # The log counts steps from 1.
        return sequences

    with monkeypatch.context() as patch:
        patch.setattr(BatchLoader, "batch", remember)
        run = workshop.train()

    for source, step in ((run.path, 1), (run.config_file, 12)):
        shown = json.loads(cli("prepare", source, "--step", step, "--json").out)
        assert shown["ids"] == trained_on[step]
    assert [sequence.text for sequence in raylm.batch(run, step=12)] == shown["rows"]
    assert shown["rows"][-1] in cli("prepare", run.path, "--step", 12).out

    assert "numbered from 1 to 12" in cli("prepare", run.path, "--step", 13).err
    assert "data.seed was 1337" in cli("prepare", run.path, "--step", 1, "data.seed=1").err
    assert cli("prepare", run.path, "--step", 1, "--show", 1).status == 2


def test_settings_can_be_written_as_flags(cli):
    expected = cli("plan", "moe-tiny", "train.steps=7", "train.sample_prompt=-a=b", "--json").out
    assert json.loads(expected)["steps"] == 7
    assert cli("plan", "--train.steps", 7, "--json", "moe-tiny", "--train.sample_prompt", "-a=b").out == expected
    assert cli("plan", "moe-tiny", "--json", "--train.steps=7").out == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("pretrain --train.stepz 3", "Did you mean train.steps?"),
        ("prepare --train.stepz=3", "Did you mean train.steps?"),
        ("check --train.stepz=3", "Did you mean train.steps?"),
        ("sweep --sweep.trialz 3 gpt", "Did you mean sweep.trials?"),
        ("sweep gpt --recipe gpt-tniy", "Did you mean gpt-tiny?"),
        ("evaluate --data.path a.txt ./nowhere", "nowhere does not exist"),
        ("pretrain --train.compile", "--train.compile needs a value"),
        ("pretrain --train.compile train.steps=3", "--train.compile needs a value"),
        ("pretrain --batch-size 3", "Did you mean --train.batch_size?"),
        ("pretrain --recipe gpt-tiny", "as the first argument"),
        ("pretrain --gpu H100", "It is a flag of plan."),
        ("--json plan", "as in `raylm plan --json`"),
        ("--train.steps=3 pretrain", "belongs after the command"),
        ("plan gpu=H100", "Write --gpu=H100."),
        ("generate run max_tokens=3", "Write --max-tokens=3."),
        ("generate run --train.seed 3", "takes no settings"),
        ("generate ./nowhere --prompt --train.seed", "nowhere does not exist"),
    ],
)
def test_flags_are_read_as_settings_or_explained(cli, words, expected):
    result = cli(*words.split())
    assert result.status == 2
    assert expected in result.err


def test_the_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == (0, f"raylm {version}\n", "")
    assert raylm.__version__ == version


def test_the_quiet_mode_keeps_results_warnings_and_errors(cli, workshop, capsys):
    Path("corpus").mkdir()
    shutil.copy(workshop.corpus, "corpus")
    Path("corpus/picture.png").write_text("")
    recipe_file = workshop.recipe_file(changes={"data.path": "corpus", "train.steps": 1})

    result = cli("pretrain", recipe_file, "-q")
    assert "picture.png" in result.err
    assert all(line.startswith("Warning: ") for line in result.err.splitlines())
    assert "Trained" in result.out
    assert "Unknown setting" in cli("--quiet", "pretrain", "train.stepz=1").err

    with raylm.quiet():
        raylm.pretrain(workshop.config(changes={"train.steps": 1}))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(line.startswith("Warning: ") for line in printed.err.splitlines())
    assert "is finished" in cli("pretrain", recipe_file).err


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    corpus = write_jsonl("a.jsonl", ["çağ"] * 9)
    words = ["prepare", f"data.path={corpus}", "data.validation_fraction=0", *QUICK, "--show", "1"]
    shown = subprocess.run([sys.executable, "-m", "raylm", *words], capture_output=True, check=True)
    assert rb"\xe7a\u011f" in shown.stdout


def test_plan_agrees_with_the_run_and_writes_nothing(cli, workshop):
    report = workshop.trained().report
    planned = json.loads(cli("plan", workshop.recipe_file(), "--json").out)
    assert planned["parameters"] == report["parameters"]
    assert planned["tokens"] == report["tokens"]
    assert planned["epochs"][""] == report["epochs"]  # A single corpus is the source with the name "".
    assert "decayed matrices" in cli("plan").out
    assert [file.name for file in Path().iterdir()] == ["recipe.yaml"]


@pytest.mark.parametrize("name", recipe.packaged("recipes"))
def test_each_recipe_is_listed_and_survives_printing(cli, name):
    assert name in cli("recipes").out

    Path("mine.yaml").write_text(cli("recipes", name).out)
    config = recipe.load("mine.yaml")
    assert config == recipe.load(name)

    Path("mine.json").write_text(json.dumps(yaml.safe_load(config.to_yaml())))
    assert recipe.load("mine.json").model_dump() == config.model_dump()


@pytest.mark.parametrize("name", BUILT_IN_FAMILIES)
def test_each_registered_family_has_its_settings_model_and_tiny_recipe(name):
    family = BUILT_IN_FAMILIES[name]
    assert family.settings.model_fields["family"].default == name
    assert issubclass(pkgutil.resolve_name(family.model), raylm.Family)
    # An error message sends users to this recipe.
    assert type(recipe.load(f"{name}-tiny").model) is family.settings


def test_overrides_are_typed_by_their_key():
    config = recipe.load(
        "gpt-tiny",
        "model.bias=False",
        "train.tokens=1e6",
        "optim.lr=3e-4",
        "optim.betas=[0.8, 0.9]",
        "cluster.workers=[1,4]",
        "wandb.name=007",
        "data.field=2024",
        "train.sample_prompt=[a: b] = no",
        "data.path=[a.txt, 1.0]",
    )
    assert config.model.bias is False
    assert config.train.tokens == 10**6
    assert config.train.steps is None  # `train.tokens` replaces the recipe's length.
    assert config.optim.lr == 3e-4
    assert config.optim.betas == (0.8, 0.9)
    assert config.cluster.workers == (1, 4)

    # Text stays text, even where it looks like a number or a list.
    assert config.wandb.name == "007"
    assert config.data.field == "2024"
    assert config.train.sample_prompt == "[a: b] = no"
    assert config.data.path == [str(Path("a.txt").absolute()), str(Path("1.0").absolute())]


def test_a_cluster_sets_defaults_through_the_environment(monkeypatch):
    monkeypatch.setenv("RAYLM_WORKERS", "[1,4]")
    monkeypatch.setenv("RAYLM_DEVICE", "cuda")
    assert recipe.load().cluster.workers == (1, 4)
    assert recipe.load().cluster.device == "cuda"
    assert recipe.load("gpt-tiny", "cluster.workers=2").cluster.workers == 2


def test_all_public_names_resolve():
    for name in raylm.__all__:
        assert getattr(raylm, name).__name__ == name

"""The command line as a user meets it, without Ray."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import raylm
from raylm.settings import recipe
from tests.support import write_jsonl

QUICK = ["cluster.workers=0", "train.steps=2", "data.tokenizer=byte"]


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
        (["data.path=short.txt", "data.tokenizer=byte"], "has 10 tokens, and one row of data.seq_len=64 needs 65"),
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
    files = {"empty.txt": "", "short.txt": "abcdefghij", "broken.jsonl": '{"text": "a"}\n{"te', "broken.yaml": "a: ["}
    for name, content in files.items():
        Path(name).write_text(content)
    status, out, err = cli("pretrain", *words)
    assert (status, out) == (2, "")
    assert expected in err.splitlines()[-1] and err.count("Error") == 1 and "Starting Ray" not in err
    assert {name: Path(name).read_text() for name in files} == files and not Path("runs").exists()


@pytest.mark.parametrize("words", [["--help"], ["pretrain", "train.stepz=1"], ["recipes"]])
def test_help_and_settings_errors_import_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "raylm", *words]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "raylm.cli" in imported and not imported & {"torch", "ray", "pyarrow", "pandas", "numpy"}


def test_a_run_from_start_to_sample(cli, workshop):
    words = ["pretrain", f"data.path={workshop.corpus}", *QUICK]
    first = cli(*words)
    (run,) = Path("runs").absolute().iterdir()
    assert first.status == 0 and first.err.startswith(f"Output      {run.parent}") and "Starting the run" in first.err
    assert f"raylm generate {run}" in first.out and "\x1b" not in first.err
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*") if file.is_file()}

    assert "is finished; there is nothing to train" in cli(*words).err
    assert "is finished" in cli("pretrain", run / "config.yaml", f"run.dir={run}").err
    refused = cli(*words, f"run.dir={run}", "optim.lr=0.5")
    assert refused.status == 2 and "optim.lr was 0.005 and is now 0.5" in refused.err
    refused = cli(*words, f"run.dir={run}", "data.min_length=30")
    assert refused.status == 2 and "the data differs" in refused.err
    assert before == {file: file.stat().st_mtime_ns for file in before}
    assert f"nearest earlier run, {run.name}: train.seed was 0 and is now 1" in cli(*words, "train.seed=1").err

    sample = cli("generate", run, "--prompt", "[red]the", "--max-tokens", 5, "--seed", 1)
    assert sample.out.startswith("[red]the") and len(sample.out) > 9
    assert sample.out == raylm.load(run).generate("[red]the", max_tokens=5, seed=1) + "\n"
    assert cli("generate", run, "--top-p", 2).status == cli("generate", run, "--suffix", "x").status == 2


def test_in_process_training_never_imports_ray(workshop):
    code = f"import raylm, sys; raylm.pretrain({workshop.recipe_file()!r}); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_prepare_shows_counts_and_rows(cli):
    words = ["prepare", f"data.path={write_jsonl('a.jsonl', ['one', 'two'])}", "data.validation_fraction=0", *QUICK]
    summary = json.loads(cli(*words, "--json").out)
    assert summary["splits"] == {"train": {"documents": 2, "tokens": 8, "bytes": 6}} and summary["end_id"] == 256
    assert Path(summary["path"], "manifest.json").exists()
    assert "one<|endoftext|>two<|endoftext|>" in cli(*words, "--show", 1).out


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    words = [f"data.path={write_jsonl('a.jsonl', ['çağ'] * 9)}", "data.validation_fraction=0", *QUICK, "--show", "1"]
    shown = subprocess.run([sys.executable, "-m", "raylm", "prepare", *words], capture_output=True, check=True)
    assert rb"\xe7a\u011f" in shown.stdout


def test_plan_agrees_with_the_run_and_writes_nothing(cli, workshop):
    report = workshop.trained().report
    planned = json.loads(cli("plan", workshop.recipe_file(), "--json").out)
    assert (planned["parameters"], planned["tokens"]) == (report["parameters"], report["tokens"])
    assert planned["epochs"][""] == report["epochs"]
    assert "decayed matrices" in cli("plan").out
    assert [file.name for file in Path().iterdir()] == ["recipe.yaml"]


@pytest.mark.parametrize("name", recipe.packaged("recipes"))
def test_each_recipe_is_listed_and_prints_as_a_start(cli, name):
    assert name in cli("recipes").out
    Path("mine.yaml").write_text(cli("recipes", name).out)
    config = recipe.load("mine.yaml")
    assert config == recipe.load(name)
    Path("mine.json").write_text(json.dumps(yaml.safe_load(config.to_yaml())))
    assert recipe.load("mine.json").model_dump() == config.model_dump()


def test_overrides_are_typed_by_their_key():
    config = recipe.load(
        "gpt-tiny",
        *["model.bias=False", "train.tokens=1e6", "optim.lr=3e-4", "optim.betas=[0.8, 0.9]", "cluster.workers=[1,4]"],
        *["wandb.name=007", "data.field=2024", "train.sample_prompt=[a: b] = no", "data.path=[a.txt, 1.0]"],
    )
    assert config.model.bias is False and (config.train.tokens, config.train.steps) == (10**6, None)
    assert (config.optim.lr, config.optim.betas, config.cluster.workers) == (3e-4, (0.8, 0.9), (1, 4))
    assert (config.wandb.name, config.data.field, config.train.sample_prompt) == ("007", "2024", "[a: b] = no")
    assert config.data.path == [str(Path("a.txt").absolute()), str(Path("1.0").absolute())]


def test_a_cluster_sets_defaults_through_the_environment(monkeypatch):
    monkeypatch.setenv("RAYLM_WORKERS", "[1,4]")
    monkeypatch.setenv("RAYLM_DEVICE", "cuda")
    assert (recipe.load().cluster.workers, recipe.load().cluster.device) == ((1, 4), "cuda")
    assert recipe.load("gpt-tiny", "cluster.workers=2").cluster.workers == 2


def test_all_public_names_resolve():
    assert all(getattr(raylm, name).__name__ == name for name in raylm.__all__)

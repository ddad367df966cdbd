"""What a release stored opens in every later one. The samples are never rewritten: new versions go beside them."""

import json
import shutil
from pathlib import Path

import pytest

import raylm
from tests.stored.write import PROMPT
from tests.support import ROOT, column, documents, sentences

FAMILIES = ["gpt", "moe", "denoiser", "rwkv7", "srcn"]  # Those of the first release. A new family has no old samples.
HERE = {"data.path": "dataset", "data.cache_dir": "cache"}


@pytest.fixture(params=sorted(folder.name for folder in (ROOT / "tests/stored").glob("v[0-9]*")))
def expected(request):
    shutil.copytree(ROOT / "tests/stored" / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_data_set_opens_whole_and_its_corpus_still_gives_the_same(expected):
    stored = raylm.prepare("gpt/config.yaml", HERE)
    assert sorted(documents(stored) + documents(stored, "validation")) == sorted(sentences(30))
    again = raylm.prepare("gpt/config.yaml", HERE | {"data.path": "corpus.jsonl"})
    assert again.path != stored.path and again.identity == stored.identity


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_folder_gives_the_same_logits(expected, family):
    shutil.copytree(f"{family}/best", "alone")
    assert raylm.load("alone").logits(PROMPT)[-1, :8].tolist() == pytest.approx(expected[family]["logits"], abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stopped_run_goes_on_from_its_checkpoint(expected, cli, family):
    here = [f"{key}={value}" for key, value in HERE.items()]
    result = cli("pretrain", f"{family}/config.yaml", *here, f"run.dir={family}")
    assert result.status == 0 and "step 4" in result.err, result.err
    lines = Path(family, "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["train/loss"] for line in lines] == pytest.approx(expected[family]["losses"], abs=1e-4)


@pytest.mark.parametrize("name", ["mixture", "continued", "own"])
def test_the_command_that_began_a_run_resumes_it(expected, cli, name):
    """A mixture, a run begun with `train.init_from`, and a user's own `Family`."""
    sample = json.loads(Path("commands.json").read_text())[name]
    assert raylm.load(name).logits(PROMPT)[-1, :8].tolist() == pytest.approx(sample["logits"], abs=1e-4)
    result = cli("pretrain", *sample["command"], f"run.dir={name}")
    assert result.status == 0 and "step 4" in result.err, result.err
    lines = Path(name, "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["train/loss"] for line in lines] == pytest.approx(sample["losses"], abs=1e-4)


def test_a_users_family_generates_from_its_model_folder_alone(expected):
    Path("own_family.py").unlink()
    model = raylm.load("own")
    ids = model.encode(PROMPT)
    generated = model.generate(ids, max_tokens=5, temperature=0, stop_at_end=False)
    assert generated[len(ids) :] == model.logits(generated[:-1])[len(ids) - 1 :].argmax(1).tolist()


@pytest.mark.parametrize("family", ["gpt", "srcn"])
def test_a_checkpoint_of_format_2_opens_and_resumes(cli, family):
    """Two workers wrote each: gpt's under FSDP, and srcn's under DDP."""
    shutil.copytree(ROOT / "tests/stored/checkpoint-v2", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/v1/dataset", "dataset")
    sample = json.loads(Path("expected.json").read_text())[family]
    logits = raylm.load(f"{family}/checkpoints/step-4").logits(PROMPT)
    assert logits[-1, :8].tolist() == pytest.approx(sample["logits"], abs=1e-4)

    result = cli(
        "pretrain", f"{family}/config.yaml", *(f"{key}={value}" for key, value in HERE.items()), f"run.dir={family}"
    )
    assert result.status == 0 and "step 4" in result.err, result.err
    lines = Path(family, "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["train/loss"] for line in lines] == pytest.approx(sample["losses"], abs=1e-4)


def test_a_run_with_own_parts_an_average_and_a_leak_opens_and_resumes():
    shutil.copytree(ROOT / "tests/stored/own-parts-v1", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/v1/dataset", "dataset")
    sample = json.loads(Path("expected.json").read_text())
    assert raylm.load("run").logits(PROMPT)[-1, :8].tolist() == pytest.approx(sample["logits"], abs=1e-4)
    assert "sees later tokens" in raylm.status("run")[0]["leak"]

    first_records = Path("run/metrics.jsonl").read_text()
    run = raylm.pretrain(*sample["command"], "run.dir=run")
    assert Path("run/metrics.jsonl").read_text().startswith(first_records)
    assert column(run) == pytest.approx(sample["losses"], abs=1e-4)
    assert column(run, "average/val/loss") == pytest.approx(sample["averaged losses"], abs=1e-4)


def test_a_checkpoint_starts_a_branch(expected):
    run = raylm.pretrain("gpt/config.yaml", HERE, "train.resume_from=gpt/checkpoints/step-4", "run.dir=branch")
    assert column(run)[-2:] == pytest.approx(expected["gpt"]["losses"][-2:], abs=1e-4)


def test_runs_and_a_sweep_are_reported(expected):
    page = Path(raylm.report("sweep", *FAMILIES)).read_text(encoding="utf-8")
    assert "trial-000" in page and "srcn" in page


@pytest.mark.ray
def test_a_sweep_goes_on_and_repeats_nothing(expected, capsys):
    before = Path("sweep/trial-000/report.json").read_bytes()
    trials = raylm.sweep("space.yaml", HERE, "run.dir=sweep", "sweep.trials=2")
    assert list(trials["status"]) == ["completed"] * 2 and sorted(trials["optim.lr"]) == [0.001, 0.01]
    assert Path("sweep/trial-000/report.json").read_bytes() == before
    assert "experiment" not in capsys.readouterr().out  # Tune's banner.

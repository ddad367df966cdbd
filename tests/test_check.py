"""`raylm check` in this process. test_joined_cluster.py runs it on a cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raylm
from raylm.ops import dispatch, squared_relu
from raylm.ops.trials import TrialSetup
from raylm.training import speed
from tests.support import FAMILIES, ROOT

HERE = "cluster.workers=0"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Use the small trials and few timed steps, and forget all verdicts afterwards."""
    monkeypatch.setattr(TrialSetup, "size", lambda self, *, small, cpu, gpu: small)
    monkeypatch.setattr(speed, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(dispatch, "_state", dispatch._State())


def rows_by_name(output):
    return {row["name"]: row for row in json.loads(output)["checks"]}


@pytest.mark.slow
def test_it_checks_every_path_measures_each_recipe_and_leaves_nothing(workshop, cli, tmp_path):
    files = [workshop.recipe_file(family, name=f"{family}.yaml") for family in FAMILIES]
    result = cli("check", *files, "data.vocab_size=60", "--json")
    assert result.status == 0 and json.loads(result.out)["ok"]
    rows = rows_by_name(result.out)

    for name, path in dispatch.FAST_PATHS.items():
        assert (name in rows) == ("cpu" in path.devices)
    assert rows["wkv"]["error"] <= rows["wkv"]["tolerance"] and rows["wkv"]["speedup"] > 0
    assert rows["compile"]["status"] == "skipped"
    assert rows["all-reduce"]["backend"] == "gloo"
    for family, file in zip(FAMILIES, files, strict=True):
        plan = raylm.plan(file, "data.vocab_size=60")
        assert rows[family]["tokens_per_s"] > 0 and rows[family]["mfu"] > 0
        assert rows[family]["peak_memory_bytes"] > 0.9 * plan.memory_bytes
    assert "wkv" in rows["rwkv7"]["fast_paths"] and "wkv" not in rows["gpt"]["fast_paths"]
    assert sorted(map(str, tmp_path.iterdir())) == sorted(files)


def test_speed_and_mfu_follow_from_the_time_of_a_whole_step(workshop, monkeypatch):
    monkeypatch.setattr(speed.RandomSteps, "median_seconds", lambda self: 0.5)
    monkeypatch.setattr("raylm.training.hardware.peak_flops", lambda *_: 1e9)
    config = workshop.config(changes={"data.tokenizer": "byte"})
    figures = raylm.check(config).findings[-1].figures
    assert figures["tokens_per_s"] == 7 * 24 / 0.5
    assert figures["mfu"] == pytest.approx(figures["tokens_per_s"] * raylm.plan(config).flops_per_token / 1e9)


def test_a_wrong_fast_path_fails_the_check(cli, monkeypatch):
    monkeypatch.setattr(squared_relu._SquaredReLU, "backward", staticmethod(lambda ctx, gradient: gradient))
    result = cli("check", HERE)
    assert result.status == 1 and "1 check failed: squared_relu" in result.err
    (line,) = (line for line in result.out.splitlines() if "failed" in line)
    assert "squared_relu" in line and "relative error" in line


def test_storage_that_cannot_be_written_fails_the_check(cli):
    Path("file").write_text("mine")
    result = cli("check", HERE, "run.dir=file/runs/first", "--json")
    rows = rows_by_name(result.out)
    assert result.status == 1 and rows[str(Path("file/runs").absolute())]["status"] == "failed"
    assert rows["all-reduce"]["status"] == "ok" and Path("file").read_text() == "mine"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("how", ["asked for", "on the machine"])
def test_a_gpu_that_torch_cannot_use_fails_the_check(cli, monkeypatch, how):
    monkeypatch.setattr("raylm.cluster.session.NVIDIA_DEVICE_FILE", os.devnull)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = cli("check", "gpt-tiny", HERE, f"cluster.device={'cuda' if how == 'asked for' else 'auto'}", "--json")
    rows = rows_by_name(result.out)
    assert result.status == 1 and rows["cuda"]["status"] == "failed" and "torch" in rows["cuda"]["detail"]
    assert rows["gpt-tiny"]["status"] == "skipped"


@pytest.mark.slow
def test_a_recipe_that_cannot_run_fails_alone(workshop, cli, monkeypatch):
    monkeypatch.setattr("raylm.models.moe.MoE.objective", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    files = [workshop.recipe_file(family, name=f"{family}.yaml") for family in ("moe", "gpt")]
    result = cli("check", *files, "gpt-1b", HERE, "--json")
    rows = rows_by_name(result.out)
    assert result.status == 1 and rows["gpt"]["status"] == "ok"
    assert "Lower train.micro_batch_size" in rows["moe"]["detail"]
    assert "Lower train.batch_size" in rows["gpt-1b"]["detail"]


@pytest.mark.parametrize("words", [["gpt-tinny"], ["train.stepz=3"], ["model.family=missing.py:Net"]])
def test_a_mistake_is_reported_before_anything_runs(cli, words):
    result = cli("check", *words, HERE)
    assert result.status == 2 and not result.out and "Checking" not in result.err


WITHOUT_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["ray", "wandb", "optuna", "bitsandbytes", "ijson", "fla", "moto", "datasets"]))
"""


@pytest.mark.slow
def test_check_training_and_the_gpu_tests_need_no_ray_wandb_or_optuna(workshop):
    """An entry of None in `sys.modules` makes the import of that package fail."""
    recipe = workshop.recipe_file(changes={"train.steps": 2})
    code = f"""
import pytest, raylm
assert raylm.check({recipe!r}).ok
assert raylm.pretrain({recipe!r}).is_completed
sys.exit(pytest.main([{str(ROOT / "tests")!r}, "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", WITHOUT_PACKAGES + code], env=environment, check=True)

"""Figures that are counted on fake tensors, and `raylm plan`'s answers that follow from them."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

import raylm
from benchmarks import counts
from raylm.settings import gpus
from raylm.training import simulation
from raylm.training.distributed import ProcessGroup
from raylm.training.speed import RandomSteps
from tests.support import FAMILIES

LARGER = {"data.seq_len": 64, "train.batch_size": 32, "train.micro_batch_size": 16}


def test_the_loss_of_gpt_124m_moves_less_than_30_gb():
    assert 3 * 32 * 1024 * 50304 * 2 < counts.loss_bytes("gpt-124m") <= 30e9


def test_no_worker_of_eight_has_more_than_a_sixth_of_muon():
    assert 1 / 8 <= counts.busiest_muon_fraction("gpt-1b", workers=8) <= 1 / 6


@pytest.mark.slow
def test_rwkv7_full_fits_24_gb():
    assert counts.step_counts("rwkv7-full").peak_memory_bytes <= 0.9 * 24e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("moe", {"model.rotation_steps": 0}), ("gpt", {"optim.name": "muon"})],
)
def test_an_update_on_a_gpu_has_one_host_read(workshop, family, changes):
    job = workshop.job(family, changes | {"train.precision": "bf16"})
    found = simulation.count_step(job.config, job.blueprint, gpus.named("H100"), micro_batch_size=2, sequences=2)
    assert found.host_reads == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"), [*((family, {}) for family in FAMILIES), ("gpt", {"train.recompute": True})]
)
def test_the_planned_peak_is_within_a_fifth_of_what_the_allocator_sees(workshop, family, changes):
    job = workshop.job(family, LARGER | changes | {"data.seq_len": 16 if family == "srcn" else 64})
    steps = RandomSteps(job.config, job.blueprint, ProcessGroup())
    steps.step()
    assert raylm.plan(job.config).peak_memory_bytes == pytest.approx(steps.peak_memory_bytes(), rel=0.2)


WIDE = ["gpt-124m", "model.layers=1", "model.width=3072", "data.seq_len=8192"]


@pytest.mark.slow
def test_plan_says_whether_a_run_fits_and_which_micro_batch_would(cli):
    def plan(*words):
        return json.loads(cli("plan", *WIDE, *words, "--gpu", "l4", "--json").out)

    too_large = plan()
    assert not too_large["fits"] and too_large["peak_memory_bytes"] > 24e9
    largest = too_large["largest_micro_batch"]
    assert plan(f"train.micro_batch_size={largest}")["fits"]
    assert not plan(f"train.micro_batch_size={largest + 1}")["fits"]
    assert f"set train.micro_batch_size={largest} or less" in " ".join(cli("plan", *WIDE, "--gpu", "L4").out.split())


def test_hours_follow_from_the_stated_mfu_and_the_workers_that_get_work():
    plan = raylm.plan("gpt-tiny", "cluster.workers=64", gpu="H100", mfu=0.25)
    assert (plan.workers, plan.idle_workers) == (16, 48) and "train.batch_size=16" in plan.idle_reason
    assert plan.hours == pytest.approx(plan.flops_per_token * plan.tokens / (16 * 0.25 * 989e12) / 3600)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu", "H9000"], "Unknown GPU H9000. Choose from H200, H100"),
        (["--gpu", "H100", "--mfu", "40"], "between 0 and 1"),
        (["--mfu", "0.4"], "needs a GPU"),
        (["--gpu", "T4", "train.precision=bf16"], "the T4 lacks it"),
    ],
)
def test_a_mistake_in_planning_is_explained(cli, words, message):
    result = cli("plan", *words)
    assert result.status == 2 and message in " ".join(result.err.split())


def test_a_model_that_reads_its_values_gets_no_guess(cli):
    Path("own.py").write_text("""
from torch import nn
class Net(nn.Embedding):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, vocab_size)
    def forward(self, ids):
        logits = super().forward(ids)
        return logits if logits.sum() > 0 else -logits
""")
    plan = raylm.plan("gpt-tiny", "model.family=own.py:Net", gpu="H100")
    assert plan.peak_memory_bytes is None and plan.fits is None and plan.gpu == "H100"


@pytest.mark.slow
def test_a_sharded_step_of_gpt_7b_on_64_fake_ranks_needs_what_plan_says():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        counted = pool.submit(counts.sharded_peak_bytes, "gpt-7b", workers=64)
        plan = raylm.plan("gpt-7b", "cluster.workers=64", gpu="H100")
    assert plan.fits and plan.fitting_kinds == ["fsdp"]
    assert plan.peak_memory_bytes == pytest.approx(counted.result(), rel=0.2)

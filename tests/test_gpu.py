"""Each family on a GPU against its result on the CPU. The fast paths are compared in test_ops.py."""

import pytest
import torch

import raylm
from raylm.training.events import Notice
from tests.support import FAMILIES, assert_same_weights, column

pytestmark = pytest.mark.gpu
CUDA = {"cluster.device": "cuda"}
# Kernels are chosen by the size of a head, so these are the sizes of the GPU recipes.
REAL_HEADS = {
    "gpt": {"model.width": 256, "model.heads": 2, "model.kv_heads": 1},
    "moe": {"model.plain_head_size": 128, "model.rotary_head_size": 64, "model.value_head_size": 128},
    "denoiser": {"model.width": 80, "model.heads": 2},
    "rwkv7": {"model.width": 128, "model.head_size": 64},
    "srcn": {},
}


def without_dropout(family):
    return {"model.dropout": 0} if family == "gpt" else {}  # A GPU draws other numbers.


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resumed_run_on_a_gpu_equals_one_on_the_cpu(workshop, family):
    changes = without_dropout(family) | {"train.precision": "fp64", "train.sample_every": 1}
    run = workshop.train(family, changes | CUDA, run=workshop.train(family, changes | CUDA, stop_at=5))
    on_cpu = workshop.train(family, changes)
    assert_same_weights(run.final, on_cpu.final, 1e-6)
    assert run.report["val"] == pytest.approx(on_cpu.report["val"], abs=1e-6)
    greedy = [raylm.load(run, device).generate("the", temperature=0, max_tokens=8) for device in ("cuda", "cpu")]
    assert greedy[0] == greedy[1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "tuning",
    [
        {"train.precision": "fp32"},
        {"train.precision": "fp16"},
        {"train.precision": "auto", "train.compile": True, "train.recompute": True},
        {"optim.name": "muon"},
        {"optim.name": "adamw8bit"},
    ],
    ids=str,
)
def test_the_tuned_paths_stay_near_the_cpus_losses(workshop, family, tuning):
    if tuning.get("optim.name") == "adamw8bit":
        pytest.importorskip("bitsandbytes")
    changes = without_dropout(family) | REAL_HEADS[family] | {"optim.name": tuning.get("optim.name", "adamw")}
    run = workshop.train(family, changes | tuning | CUDA)
    assert not [event for event in workshop.events if isinstance(event, Notice) and "fast path" in event.text]
    on_cpu = workshop.train(family, changes)
    assert run.report["val"]["loss"] == pytest.approx(on_cpu.report["val"]["loss"], abs=0.15)
    assert min(column(run, "perf/peak_memory_bytes")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_two_gpus_under_nccl_equal_one(workshop, family):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    changes = CUDA | {"train.precision": "fp64", "optim.name": "muon"}
    assert_same_weights(workshop.train(family, changes, workers=2).final, workshop.train(family, changes).final, 1e-6)


def test_check_passes_with_nccl():
    result = raylm.check("gpt-tiny", "cluster.workers=0", CUDA)
    assert not result.failures
    assert [finding.figures["backend"] for finding in result.findings if finding.kind == "collectives"] == ["nccl"]

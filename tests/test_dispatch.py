"""A fast path that has not run on a kind of device must prove itself there, or give way to its twin with a notice."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from raylm.models.rwkv7_step import fastest_features
from raylm.ops import cuda_graph, dispatch, rms_norm, squared_relu
from raylm.ops.trials import TrialSetup
from raylm.training.events import Notice
from tests.support import assert_same_weights, random_model

MODERN = {"model.style": "modern", "model.dropout": 0, "train.steps": 3}
COMPILING = ("compile", "softmax_compiled")


@pytest.fixture
def untested_cpu(monkeypatch):
    """Treat the CPU as a GPU is treated: as a device on which no path has run yet."""
    monkeypatch.setattr(dispatch, "TESTED_DEVICES", ())
    monkeypatch.setattr(dispatch, "_state", dispatch._State())


def fast_paths_of(run):
    return json.loads(Path(run.final, "provenance.json").read_text())["fast_paths"]


def warnings_in(events):
    """All warnings but the one that a run of three steps has learned too little."""
    texts = [event.text for event in events if isinstance(event, Notice) and event.is_warning]
    return [text for text in texts if "unigram baseline" not in text]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", [name for name, path in dispatch.FAST_PATHS.items() if "cpu" in path.devices and name not in COMPILING]
)
def test_each_trial_passes_on_the_cpu(untested_cpu, name, dtype):
    verdict = dispatch.try_path(name, TrialSetup(torch.device("cpu"), dtype))
    assert verdict.failure is None and verdict.error <= verdict.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", dispatch.FAST_PATHS)
def test_each_trial_passes_on_a_gpu(name, dtype):
    reason = dispatch.why_unavailable(name, "cuda", dtype)
    if reason:
        pytest.skip(reason)
    assert dispatch.try_path(name, TrialSetup(torch.device("cuda", 0), dtype)).failure is None


def test_trials_change_nothing_in_a_run_and_provenance_names_the_paths(workshop, request):
    trusted = workshop.train(changes=MODERN | {"optim.name": "muon"})
    request.getfixturevalue("untested_cpu")
    tried = workshop.train(changes=MODERN | {"optim.name": "muon", "train.recompute": True})
    assert_same_weights(tried.final, trusted.final)
    assert not warnings_in(workshop.events)
    assert fast_paths_of(tried) == ["head_loss", "orthogonalize", "rms_norm", "rotary", "squared_relu"]


def test_the_step_of_rwkv7_gives_way_like_any_other_path():
    model = random_model("rwkv7")
    assert fastest_features(model) != model.features
    with dispatch.twins_only():
        assert fastest_features(model) == model.features


def wrong_gradient(ctx, gradient):
    return gradient * ctx.saved_tensors[0] * 2.01


def not_a_number(ctx, gradient):
    return gradient * torch.nan


def unsupported(ctx, gradient):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("backward", "reason"),
    [(wrong_gradient, "is 0.005, above the limit"), (not_a_number, "is nan"), (unsupported, "no kernel image")],
)
def test_a_faulty_path_gives_way_with_one_notice(workshop, untested_cpu, monkeypatch, backward, reason):
    with dispatch.twins_only(["squared_relu"]):
        expected = workshop.train(changes=MODERN)
    monkeypatch.setattr(squared_relu._SquaredReLU, "backward", staticmethod(backward))
    run = workshop.train(changes=MODERN)
    (warning,) = warnings_in(workshop.events)
    assert "squared_relu" in warning and reason in warning
    assert_same_weights(run.final, expected.final)
    assert "squared_relu" not in fast_paths_of(run) and "rotary" in fast_paths_of(run)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)], ids=range(3)
)
def test_a_first_use_in_any_context_still_tests_the_backward_pass(untested_cpu, monkeypatch, context):
    monkeypatch.setattr(squared_relu._SquaredReLU, "backward", staticmethod(not_a_number))
    notices = []
    with dispatch.watching(notices.append), context():
        squared_relu.squared_relu(torch.ones(3))
    assert len(notices) == 1 and "is nan" in notices[0]


def test_a_first_use_inside_activation_checkpointing(untested_cpu):
    x = torch.randn(4, 8, requires_grad=True)
    (found,) = torch.autograd.grad(checkpoint(rms_norm.rms_norm, x, 0.1, use_reentrant=False).sum(), x)
    (expected,) = torch.autograd.grad(rms_norm.rms_norm_plain(x, 0.1).sum(), x)
    torch.testing.assert_close(found, expected)


def test_a_run_goes_on_without_a_compiler_that_works(workshop, untested_cpu, monkeypatch):
    def broken_compile(function, **options):
        def call(*arguments):
            raise RuntimeError("Failed to find C compiler")

        return call

    expected = workshop.train(changes=MODERN)
    monkeypatch.setattr(torch, "compile", broken_compile)
    run = workshop.train(changes=MODERN | {"train.compile": True})
    assert "Failed to find C compiler" in warnings_in(workshop.events)[0]
    assert_same_weights(run.final, expected.final)


def test_compile_auto_does_not_compile_on_a_cpu(workshop):
    assert "compile" not in fast_paths_of(workshop.train(changes=MODERN | {"train.compile": "auto"}))


@pytest.mark.parametrize(
    ("fault", "notice", "replays"), [(None, "", 3), ("stale", "differs from a plain call", 1), ("raises", "capture", 0)]
)
def test_each_cuda_graph_is_compared_with_its_function_before_it_is_used(monkeypatch, fault, notice, replays):
    """Capturing needs a GPU, so a stand-in plays the graph."""
    replayed = []

    class Graph:
        def __init__(self, function, options, signature):
            if fault == "raises":
                raise RuntimeError("operation not permitted during capture")
            self.inputs = [torch.zeros(shape) for shape, _, _ in signature]
            self.call = lambda: function(options, *self.inputs)
            self.captured = self.call()

        def run(self, tensors):
            replayed.append(tensors)
            torch._foreach_copy_(self.inputs, list(tensors))
            return self.captured if fault == "stale" else self.call()

    def scale(factor, x):
        return [factor * x]

    monkeypatch.setattr(cuda_graph, "_Graph", Graph)
    notices = []
    with dispatch.watching(notices.append):
        outputs = [cuda_graph.replay(scale, 2, torch.full((1,), value))[0].item() for value in (1.0, 5.0)]
    assert outputs == [2, 10]
    assert len(replayed) == replays
    assert len(notices) == bool(fault) and notice in "".join(notices)

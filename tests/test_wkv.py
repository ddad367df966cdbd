"""The forms of RWKV-7's recurrence: the adapter to the GPU kernel, the choice among them, and their cost."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from raylm.ops import dispatch, wkv, wkv_fla
from raylm.ops.trials import TrialSetup, relative_error, run_trial
from tests.support import random_model

CPU = torch.device("cpu")
HALF_PRECISION = [torch.bfloat16, torch.float16]


@pytest.fixture
def kernel_calls(monkeypatch):
    """Replaces the kernel by its library's plain reference, and lists the arguments of each call."""
    with warnings.catch_warnings(action="ignore"):  # The library warns that there is no GPU.
        chunk_rwkv7 = pytest.importorskip("fla.ops.rwkv7").chunk_rwkv7
    from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence

    assert wkv_fla._import_kernel() is chunk_rwkv7
    calls = []

    def reference(*arguments, **keywords):
        bound = inspect.signature(chunk_rwkv7).bind(*arguments, **keywords)
        bound.apply_defaults()
        call = bound.arguments
        calls.append(call)
        # The reference takes heads before tokens, and always divides the query by √head_size.
        r, k, v, a, b, w = (call[name].transpose(1, 2).float() for name in "rkvabw")
        query = r * call["scale"] * r.shape[-1] ** 0.5
        with torch.autocast("cpu", enabled=False):
            y, state = dplr_recurrence(query, k, v, a, b, w, call["initial_state"], call["output_final_state"])
        return y.transpose(1, 2).to(call["r"].dtype), state

    monkeypatch.setattr(wkv_fla, "_import_kernel", lambda: reference)
    return calls


def small_inputs():
    return wkv.trial(TrialSetup(CPU, torch.float32)).inputs


@pytest.mark.slow
@pytest.mark.parametrize("has_state", [True, False])
def test_the_adapter_agrees_with_the_librarys_reference(kernel_calls, has_state):
    def trial(setup):
        inputs = small_inputs() if has_state else small_inputs()[:-1]
        return wkv.trial(setup)._replace(fast=wkv_fla.wkv_fla, inputs=inputs)

    verdict = run_trial(trial, TrialSetup(CPU, torch.float32))
    assert verdict.failure is None
    assert verdict.error < 1e-5
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("dtype", HALF_PRECISION)
def test_the_kernel_gets_half_precision_vectors_and_inverts_in_float32(kernel_calls, dtype):
    def trial(setup):
        return wkv.fla_trial(setup)._replace(inputs=small_inputs())

    assert run_trial(trial, TrialSetup(CPU, dtype)).failure is None
    (call,) = kernel_calls
    assert {call[name].dtype for name in "rkvab"} == {dtype}
    assert call["w"].dtype == call["initial_state"].dtype == torch.float32
    assert not call["safe_gate"]
    assert call["lower_bound"] is None


def test_a_model_trains_alike_through_the_adapter(kernel_calls, monkeypatch):
    model = random_model("rwkv7", width=128, head_size=64)
    ids = torch.arange(40).view(2, 20)

    def gradients():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(ids)
        return torch.cat(
            [it.flatten() for it in torch.autograd.grad(logits.float().square().sum(), model.parameters())]
        )

    expected = gradients()
    assert not kernel_calls
    monkeypatch.setitem(dispatch.FAST_PATHS, "wkv_fla", dispatch.FAST_PATHS["wkv_fla"]._replace(devices=dispatch.ANY))
    assert relative_error(gradients(), expected) < 0.05
    assert len(kernel_calls) == len(model.blocks)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_chunked_form_passes_its_trial(dtype):
    assert run_trial(wkv.trial, TrialSetup(CPU, dtype)).failure is None


def test_on_a_gpu_the_chunked_form_keeps_only_its_inputs():
    saved = []

    def keep(tensor):
        saved.append(tensor.numel())
        return tensor

    inputs = [tensor.clone().requires_grad_() for tensor in small_inputs()]
    with dispatch.simulating("cuda"):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            wkv.wkv(*inputs)
        verdict = run_trial(lambda setup: wkv.trial(setup)._replace(fast=wkv.wkv), TrialSetup(CPU, torch.float32))
    assert sum(saved) == sum(tensor.numel() for tensor in inputs)
    assert verdict.failure is None


@pytest.mark.parametrize(
    ("dtype", "length", "head_size", "paths"),
    [
        (torch.bfloat16, 70, 64, ["wkv_fla"]),
        (torch.float32, 70, 64, ["wkv"]),
        (torch.bfloat16, 70, 8, ["wkv"]),
        (torch.bfloat16, 1, 64, []),
    ],
)
def test_the_path_that_a_gpu_takes(dtype, length, head_size, paths):
    with FakeTensorMode(), dispatch.simulating("cuda"):
        inputs = [torch.empty(2, length, 3, head_size, dtype=dtype, requires_grad=True) for _ in range(6)]
        y, state = wkv.wkv(*inputs)
        y.sum().backward()
        assert dispatch.used_paths() == paths
    assert y.shape == inputs[0].shape
    assert state.dtype == torch.float32


@pytest.mark.slow
def test_compiled_blocks_have_three_graphs_and_serve_every_length(monkeypatch):
    graphs = []

    def count(graph, _inputs, options=None):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count))
    model = random_model("rwkv7", layers=3).train()
    model.accelerate(compile=True, recompute=False)

    counts = []
    for length in (40, 45, 64, 7, 33, 32):
        model.features(torch.zeros(2, length, dtype=torch.long))
        counts.append(len(graphs))
    torch.compiler.reset()
    # At the second length, the compiler makes the length a variable.
    assert counts == [3, 6, 6, 6, 6, 6]


@pytest.mark.gpu
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("dtype", HALF_PRECISION)
@pytest.mark.parametrize("name", ["wkv", "wkv_fla"])
def test_each_form_passes_its_trial_on_a_gpu(name, dtype, is_large):
    reason = dispatch.why_unavailable(name, "cuda", dtype)
    if reason:
        pytest.skip(reason)
    assert dispatch.try_path(name, TrialSetup(torch.device("cuda", 0), dtype, is_large)).failure is None

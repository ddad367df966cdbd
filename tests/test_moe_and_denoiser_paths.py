"""The GPU paths of `moe` and `denoiser`: their results, their compiled graphs and their host reads.

Under `dispatch.simulating`, real CPU tensors take those paths too, so most of these tests need no GPU.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from raylm.models import family
from raylm.models.blueprint import Blueprint
from raylm.ops import dispatch, experts, value_padding
from raylm.ops.trials import TrialSetup, relative_error, run_trial
from tests.support import random_ids, random_model

CPU = torch.device("cpu")

# The settings and the precision under which a GPU mixes the experts in each way.
MIXERS = {
    "rotation": ({"rotation_steps": 1}, torch.float32),
    "grouped": ({"rotation_steps": 0}, torch.bfloat16),
    "masked, as the width is unaligned": ({"rotation_steps": 0, "expert_width": 12}, torch.bfloat16),
}
every_mixer = pytest.mark.parametrize(("changes", "dtype"), MIXERS.values(), ids=MIXERS)


def autocast(dtype, device="cpu"):
    return torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16)


def compile_and_count(model, *, fullgraph, backend="eager"):
    """Compile the model's blocks without Inductor, and return what counts their graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    model.compiled = torch.compile(family._call_block, backend=counter, fullgraph=fullgraph)
    return counter


def features_and_gradients(model, dtype):
    """Return the features and, by name, the gradients that exist."""
    model.zero_grad()
    with autocast(dtype, model.device.type):
        features, _ = model.trunk(random_ids(2, 24).to(model.device), only=model.active)
    features.sin().sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return gradients | {"features": features.detach()}


def assert_agree(found, expected, dtype):
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], expected[name]) < (0.05 if dtype == torch.bfloat16 else 1e-4), name


def on_fake_tensors(model):
    """Build the model again inside a `FakeTensorMode`, in which any host read raises."""
    return Blueprint(model.settings, model.vocabulary, model.seq_len).build()


@pytest.fixture
def fake_gpu():
    from raylm.ops.rotary import _cached_table

    _cached_table.cache_clear()
    with FakeTensorMode(allow_non_fake_inputs=True), dispatch.simulating("cuda"):
        yield
    _cached_table.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trial", [experts.trial, experts.grouped_trial, value_padding.trial])
def test_trials_pass(trial, dtype):
    assert run_trial(trial, TrialSetup(CPU, dtype)).failure is None


def test_no_group_is_empty_and_an_idle_expert_gets_a_zero_gradient(monkeypatch):
    grouped_mm = torch.nn.functional.grouped_mm

    def checked(rows, matrices, offs):
        assert offs[0] > 0
        assert (offs.diff() > 0).all()
        assert offs[-1] == len(rows)  # The kernel leaves any later rows uninitialised.
        return grouped_mm(rows, matrices, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", checked)
    x, chosen, weights, gate_up, down = experts.grouped_trial(TrialSetup(CPU, torch.float32)).inputs
    experts.mix_experts_grouped(x, chosen, weights, gate_up.requires_grad_(), down.requires_grad_()).sum().backward()
    for matrices in (gate_up, down):
        assert matrices.grad.flatten(1).any(1).tolist() == [True, False, True, True, True, True]


@pytest.mark.slow
@every_mixer
def test_a_gpu_block_is_one_graph_and_agrees_with_the_cpu(changes, dtype):
    model = random_model("moe", **changes).train()
    model.begin_step(1)
    expected = features_and_gradients(model, dtype)

    counter = compile_and_count(model, fullgraph=True)
    model.recompute = True
    with dispatch.simulating("cuda"):
        assert_agree(features_and_gradients(model, dtype), expected, dtype)
        assert ("grouped_experts" in dispatch.used_paths()) == ((changes, dtype) == MIXERS["grouped"])
    assert counter.frame_count == 2  # The dense block, and the one with experts.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_rotation_compiles_nothing_and_frozen_experts_get_no_gradient(device):
    model = random_model("moe", layers=3, experts=10, rotation_steps=1).train()
    counter = compile_and_count(model, fullgraph=device == "cuda")
    graph_counts = set()
    for step in range(10):
        model.begin_step(step)
        with dispatch.simulating(device) if device == "cuda" else nullcontext():
            found = features_and_gradients(model, torch.float32)
        graph_counts.add(counter.frame_count)
        assert {name.split(".")[4] for name in found if ".routed." in name} == {str(step)}

        with torch.compiler.set_stance("force_eager"):
            assert_agree(found, features_and_gradients(model, torch.float32), torch.float32)
    assert len(graph_counts) == 1


@every_mixer
def test_moe_reads_nothing_from_a_gpu(changes, dtype, request):
    real_model = random_model("moe", **changes)
    batch = family.Batch(random_ids(2, 24), random_ids(2, 24))
    request.getfixturevalue("fake_gpu")
    model = on_fake_tensors(real_model)
    model.begin_step(1)
    with autocast(dtype):
        outcome = model.objective(batch, {})
    outcome.objective.backward()
    model.after_update(outcome.sums)
    assert "mix_experts" not in dispatch.used_paths()


def test_many_experts_without_grouped_products_are_sorted(request):
    real_model = random_model("moe", experts=9, rotation_steps=0)
    request.getfixturevalue("fake_gpu")
    features_and_gradients(on_fake_tensors(real_model), torch.float32)
    assert "mix_experts" in dispatch.used_paths()


def test_values_are_padded_only_for_a_kernel_that_needs_it(monkeypatch):
    assert value_padding._padding_gains_a_kernel(CPU, torch.float32, 192, 128)
    model = random_model("moe")
    expected = features_and_gradients(model, torch.float32)

    monkeypatch.setattr("raylm.models.moe.should_pad_values", lambda *_: False)
    monkeypatch.delattr("raylm.models.latent_attention.pad_values")
    assert_agree(features_and_gradients(model, torch.float32), expected, torch.float32)


def denoiser_batch(model, longest):
    rows = [np.arange(length) % 50 for length in (longest, 3)]
    return model.updates(rows, np.random.default_rng(longest))[0]


def test_a_gpu_pads_the_denoiser_to_few_lengths_with_the_same_loss():
    model = random_model("denoiser", seq_len=150)
    with dispatch.simulating("cuda"):
        assert {denoiser_batch(model, longest).inputs.shape[1] for longest in range(3, 150)} == {64, 128, 150}
        padded = denoiser_batch(model, 20)
    torch.testing.assert_close(model.objective(padded, {}), model.objective(denoiser_batch(model, 20), {}))


@pytest.mark.slow
def test_the_denoiser_compiles_twice_for_any_number_of_lengths():
    model = random_model("denoiser").train()
    counter = compile_and_count(model, fullgraph=True)
    for longest in range(3, 24):
        model.objective(denoiser_batch(model, longest), {})
    assert counter.frame_count == 2  # One graph for the first length, and one for all others.


def test_the_denoiser_reads_nothing_from_a_gpu(request):
    real_model = random_model("denoiser")
    batch = denoiser_batch(real_model, 20)
    request.getfixturevalue("fake_gpu")
    with autocast(torch.bfloat16):
        outcome = on_fake_tensors(real_model).objective(batch, {})
    outcome.objective.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mix_experts", "grouped_experts", "unpadded_values"])
def test_paths_agree_with_their_twins_on_a_gpu(name):
    setup = TrialSetup(torch.device("cuda", 0), torch.bfloat16, is_large=True)
    assert dispatch.try_path(name, setup).failure is None


@pytest.mark.gpu
@pytest.mark.parametrize("rotation_steps", [0, 1])
def test_compiled_moe_on_a_gpu(rotation_steps):
    # Every token takes all three experts, so that rounding cannot change the routing.
    sizes = {"plain_head_size": 128, "rotary_head_size": 64, "value_head_size": 128, "experts_per_token": 3}
    model = random_model("moe", rotation_steps=rotation_steps, **sizes).cuda().train()
    model.begin_step(1)
    with dispatch.twins_only():
        expected = features_and_gradients(model, torch.float32)

    counter = compile_and_count(model, fullgraph=True, backend="inductor")
    assert_agree(features_and_gradients(model, torch.bfloat16), expected, torch.bfloat16)
    model.begin_step(2)
    features_and_gradients(model, torch.bfloat16)
    assert counter.frame_count == 2

"""Each fast path against its plain twin: outputs and gradients, on the CPU and on a GPU."""

import math
import operator

import pytest
import torch

from raylm.models import dropout
from raylm.ops import cross_entropy, experts, orthogonalize, rms_norm, rotary, spiking, squared_relu, wkv
from raylm.training import hardware


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def agree(request):
    """Checks a fast path on the device against its twin on the CPU."""
    torch.manual_seed(0)

    def outcome(function, inputs, device, dtype):
        inputs = [it.to(device, dtype).requires_grad_() if it.is_floating_point() else it.to(device) for it in inputs]
        outputs = [it.cpu().double() for it in torch.utils._pytree.tree_leaves(function(*inputs))]
        total = sum((it * torch.arange(1, it.numel() + 1).sin().view(it.shape)).sum() for it in outputs)
        wanted = [it for it in inputs if it.requires_grad]
        return outputs + [it.cpu().double() for it in torch.autograd.grad(total, wanted, materialize_grads=True)]

    def check(fast, plain, *inputs, dtype=torch.float64, tolerance=1e-10):
        expected = outcome(plain, [it.clone() for it in inputs], "cpu", torch.float64)
        found = outcome(fast, [it.clone() for it in inputs], request.param, dtype)
        for ours, theirs in zip(found, expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(1.0, theirs.abs().max().item()))

    return check


@pytest.mark.parametrize("options", [{}, {"cap": 3.0}, {"penalty": 0.1}, {"cap": 3.0, "penalty": 0.1}], ids=str)
def test_head_loss(agree, options, monkeypatch):
    monkeypatch.setattr(cross_entropy, "tokens_per_chunk", lambda *_: 4)
    agree(
        lambda *inputs: cross_entropy.head_loss(*inputs, **options),
        lambda *inputs: cross_entropy.head_loss_plain(*inputs, **options),
        *(torch.randn(3, 7, 5), torch.randn(11, 5), torch.randint(-1, 11, (3, 7))),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_head_loss_under_autocast(agree, dtype):
    def mixed(*inputs):
        with torch.autocast(inputs[0].device.type, dtype):
            return cross_entropy.head_loss(*inputs)

    inputs = torch.randn(3, 7, 8), torch.randn(11, 8), torch.randint(11, (3, 7))
    agree(mixed, cross_entropy.head_loss_plain, *inputs, dtype=torch.float32, tolerance=0.02)


def test_rms_norm(agree):
    agree(lambda x: rms_norm.rms_norm(x, 0.1), lambda x: rms_norm.rms_norm_plain(x, 0.1), torch.randn(3, 4, 6))


def test_a_constructor_may_call_an_op_on_the_meta_device():
    assert rms_norm.rms_norm(torch.ones(2, 3, device="meta"), 0.1).shape == (2, 3)


def test_tf32_is_off_in_cudnn_too_and_the_callers_newer_switch_is_restored():
    operations = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with hardware.torch_settings(torch.device("cpu"), threads=None):
            assert [operation.fp32_precision for operation in operations] == ["ieee"] * 3
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        assert [operation.fp32_precision for operation in operations] == ["tf32"] * 3
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def test_dropouts_hash_multiplies_no_bare_index():
    """Compiled for a GPU, that product would be one of 32 bits, and Triton would refuse its constant."""
    graph = torch.fx.symbolic_trace(lambda seeds: dropout._random_integers(seeds, 8)).graph
    (indices,) = graph.find_nodes(op="call_function", target=torch.arange)
    assert [user.target for user in indices.users] == [operator.and_]


def test_squared_relu(agree):
    agree(squared_relu.squared_relu, squared_relu.squared_relu_plain, torch.randn(5, 6))


@pytest.mark.parametrize("offset", [0, 1])
def test_rotary(agree, offset):
    def rotated(function):
        return lambda x: function(x[..., offset:], rotary.rotary_table(rotary.rotary_frequencies(6, 100.0), 3, 5, x))

    agree(rotated(rotary.apply_rotary), rotated(rotary.apply_rotary_plain), torch.randn(2, 5, 3, 6 + offset))


@pytest.mark.parametrize("taking_part", [[0, 1, 2, 3, 4], [1], [4]], ids=["all", "one", "one without tokens"])
def test_experts(agree, taking_part):
    def mixed(function):
        return lambda x, chosen, weights, matrices: function(
            x, chosen, weights, {index: lambda z, index=index: (z @ matrices[index]).tanh() for index in taking_part}
        )

    inputs = torch.randn(9, 4), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2), torch.randn(5, 4, 4)
    agree(mixed(experts.mix_experts), mixed(experts.mix_experts_plain), *inputs)


@pytest.mark.parametrize("length", [1, 5, 32, 70])
@pytest.mark.parametrize("fastest_decay", [False, True])
def test_wkv_in_float32_against_a_float64_loop(agree, length, fastest_decay):
    r, w, k, v, key, rate = torch.randn(6, 2, length, 3, 8)
    log_decay = -math.exp(-0.5) * (torch.ones_like(w) if fastest_decay else w.sigmoid())
    key = torch.nn.functional.normalize(key, dim=-1)
    inputs = r, log_decay, k, v, -key, key * rate.sigmoid()
    agree(wkv.wkv, wkv.wkv_plain, *inputs, dtype=torch.float32, tolerance=2e-5)
    agree(wkv.wkv, wkv.wkv_plain, *inputs, torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(("columns", "partners"), [(5, 1), (5, 4), (3, 3)])
@pytest.mark.parametrize("strength", [1, 600], ids=["usual", "clipped"])
def test_spiking(agree, columns, partners, strength):
    def simulated(function):
        return lambda synapses, phases, threshold, *state: function(
            spiking.Neurons(*state, threshold.detach()), synapses, phases, 7, 3
        )

    shape = (2, columns, 4)
    state = torch.rand(shape).round(), torch.randn(shape), torch.rand(shape), torch.rand(shape) * 2 * strength
    inputs = torch.randn(columns, 4, partners, 4) * strength, torch.randn(4, *shape), torch.rand(shape) + 1, *state
    agree(simulated(spiking.simulate), simulated(spiking.simulate_plain), *inputs)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_orthogonalize(agree, shape):
    def one_by_one(stack):
        return torch.stack([orthogonalize.orthogonalize_plain(matrix) for matrix in stack])

    agree(orthogonalize.orthogonalize, one_by_one, torch.randn(3, *shape))


def test_muon_is_torchs_but_for_its_bfloat16():
    from raylm.training.muon import Muon

    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(8, 24), (8, 24), (24, 8)]]
    theirs = [torch.nn.Parameter(matrix.detach().clone()) for matrix in ours]
    optimizers = Muon([{"params": ours, "weight_decay": 0.1}], 0.1, 0.9), torch.optim.Muon(theirs, 0.1, 0.1, 0.9)
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01)

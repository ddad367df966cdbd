"""The fused loss in each of its forms, against autograd through the plain twin."""

import importlib.util
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from raylm.ops import cross_entropy, dispatch, softmax_gradient
from raylm.ops.cross_entropy import head_loss, head_loss_plain
from raylm.ops.trials import relative_error
from tests.support import ROOT

OPTIONS = [{}, {"cap": 3.0}, {"penalty": 0.1}, {"cap": 3.0, "penalty": 0.1}]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def outputs_and_gradients(function, vocab_size, *, device="cpu", half=None, **options):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 5, 16), torch.randn(vocab_size, 16) / 2, torch.randn(vocab_size)]
    features, weight, bias = (tensor.to(device).requires_grad_() for tensor in inputs)
    targets = torch.randint(vocab_size, (2, 5), device="cpu").to(device)
    targets[0, :3] = torch.tensor([0, vocab_size - 1, cross_entropy.IGNORED])
    with torch.autocast(device, half, enabled=half is not None):
        objective, loss = function(features, weight, targets, bias=bias, **options)
    return [objective, loss, *torch.autograd.grad(0.7 * objective, [features, weight, bias])]


def assert_agrees(function, vocab_size, tolerance, options, **where):
    expected = outputs_and_gradients(head_loss_plain, vocab_size, **options)
    found = outputs_and_gradients(function, vocab_size, **where, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and relative_error(ours.detach().cpu(), theirs.detach()) < tolerance


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", ["plain", "fusable"])
def test_with_a_bias_in_several_chunks(options, form, monkeypatch):
    """The form for the compiler runs uncompiled here. test_conformance.py trains with it compiled."""
    monkeypatch.setattr(cross_entropy, "tokens_per_chunk", lambda *_: 4)
    monkeypatch.setattr(cross_entropy, "compiled_softmax_gradient", lambda: softmax_gradient._fusable)
    assert_agrees(partial(head_loss, compile=form == "fusable"), 11, 1e-5, options)


def test_the_heads_gradient_cannot_overflow_in_fp16():
    """All tokens have the same target, so their gradients add up to more than fp16's largest value."""
    features = torch.full((40_000, 2), 4.0)
    targets = torch.zeros(40_000, dtype=torch.long)
    weight = torch.zeros(4, 2, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        objective, _ = head_loss(features, weight, targets)
    (gradient,) = torch.autograd.grad(objective, weight)
    torch.testing.assert_close(gradient[:, 0], torch.tensor([-120e3, 40e3, 40e3, 40e3]), rtol=2e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("vocab_size", [11, 8193, 50304])
def test_the_kernel_on_a_gpu(options, vocab_size):
    with dispatch.watching(notify=pytest.fail):
        assert_agrees(head_loss, vocab_size, 0.02, options, device="cuda", half=torch.float16)
        assert "softmax_kernel" in dispatch.used_paths()


def check_the_kernel_in_the_interpreter():
    """Triton's interpreter runs the real kernel on CPU tensors, through the whole of the GPU's path."""
    for options in OPTIONS:
        for vocab_size in (11, 4096, 8193):  # Less than a block, exactly one, and several with padding.
            with dispatch.simulating("cuda"):
                assert_agrees(head_loss, vocab_size, 3e-3, options, half=torch.float16)
                assert "softmax_kernel" in dispatch.used_paths()

    # In float32, nothing hides behind the rounding of half precision.
    verdict = dispatch.try_path("softmax_kernel", dispatch.TrialSetup(torch.device("cpu"), torch.float32))
    assert verdict.failure is None and verdict.error < 1e-5, verdict


@pytest.mark.slow
@needs_triton
def test_the_kernel_in_tritons_interpreter():
    # Triton reads this variable when it is imported, so the check needs a process of its own.
    code = "from tests.test_loss import *; check_the_kernel_in_the_interpreter()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@needs_triton
def test_the_kernel_compiles_for_an_h100_with_wide_loads():
    import triton
    from triton.backends.compiler import GPUTarget

    from raylm.ops import softmax_kernel

    pointers = {"logits": "*bf16", "targets": "*i64", "losses": "*fp32", "largest": "*fp32"}
    constants = {"vocab_size": 50257, "padded_size": 50304, "has_cap": True, "has_penalty": True}
    constants["block_size"] = softmax_kernel.BLOCK_SIZE
    signature = {f"{name}_pointer": kind for name, kind in pointers.items()} | {"cap": "fp32", "penalty": "fp32"}
    source = triton.compiler.ASTSource(
        softmax_kernel.softmax_gradient,
        signature | dict.fromkeys(constants, "constexpr"),
        constants,
        attrs={(0,): [["tt.divisibility", 16]]},  # Torch aligns its allocations.
    )
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": softmax_kernel.WARPS})
    assert kernel.asm["cubin"]
    assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]

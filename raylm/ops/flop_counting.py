"""Counting the FLOPs of the products that a piece of code runs, with `torch.utils.flop_counter`.

Torch counts matrix products and convolutions, at 2 FLOPs for a multiply-add. This module adds what it misses: attention
on a CPU, the fused kernels of `nn.LSTM` and its relatives, products with a vector, grouped products and FFTs. As is the
custom, element-wise operations, norms and table lookups count as nothing.

Attention and recurrent layers are counted where they are called, and not by the kernel that torch then picks. So a
count is the same on every device, and with or without dropout.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FLOPS_PER_MULTIPLY_ADD = 2
COMPLEX_FFT_FLOPS = 5  # Times N·log₂N, which is FFTW's convention. A real transform takes half as many.

_RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

Shape = Sequence[int]


class FlopCounter:
    """What `counting_flops` yields."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import FlopCounterMode  # It imports Triton if that is installed, which is slow.

        self.kernels = FlopCounterMode(display=False, custom_mapping=_missing_formulas())
        self.correction = 0.0  # What the blocks under `counted_as` declared, less what their kernels counted.

    @property
    def total(self) -> float:
        return self.kernels.get_total_flops() + self.correction


_active_counter: ContextVar[FlopCounter | None] = ContextVar("flop_counter", default=None)


@contextmanager
def counting_flops() -> Iterator[FlopCounter]:
    """A block whose FLOPs are counted. It is meant for forward passes."""
    counter = FlopCounter()
    token = _active_counter.set(counter)
    try:
        with counter.kernels, _WholeLayers():
            yield counter
    finally:
        _active_counter.reset(token)


@contextmanager
def counted_as(flops: float) -> Iterator[None]:
    """A block that counts as this many forward FLOPs, whatever it runs. Unless FLOPs are being counted, it is idle."""
    counter = _active_counter.get()
    if counter is None:
        yield
        return
    before = counter.total
    yield
    counter.correction += flops - (counter.total - before)


class _WholeLayers(TorchFunctionMode):
    """Counts attention and recurrent layers from their arguments."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:  # A mode is off inside the call that it handles, and this one calls attention.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is F.scaled_dot_product_attention:
            flops = _attention_flops(*args, **kwargs)
        elif func in _RECURRENT_LAYERS:
            flops = _recurrent_flops(*args)
        else:
            return func(*args, **kwargs)
        with counted_as(flops):
            return func(*args, **kwargs)


def _attention_flops(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> float:
    """With `is_causal`, the kernels skip half of the scores. With an explicit mask, they compute all of them."""
    scores = math.prod(query.shape[:-1]) * key.shape[-2] / (2 if is_causal else 1)
    return FLOPS_PER_MULTIPLY_ADD * scores * (query.shape[-1] + value.shape[-1])


def _recurrent_flops(inputs: Tensor, *arguments: Any) -> float:
    """Each matrix, of any layer and direction, multiplies one vector at each position."""
    weights = [argument for argument in arguments if isinstance(argument, list | tuple)][-1]
    positions = math.prod(inputs.shape[:-1])
    return FLOPS_PER_MULTIPLY_ADD * positions * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _missing_formulas() -> dict[Any, Callable[..., float]]:
    """Torch calls each formula with an op's arguments, in which every tensor is replaced by its shape."""
    aten = torch.ops.aten
    return {
        aten.dot: _vector_product,
        aten.mv: _vector_product,
        aten.addmv: lambda _bias, matrix, *_, **__: _vector_product(matrix),
        aten.addmm_: _added_product,
        aten.addbmm: _added_product,
        aten.baddbmm_: _added_product,
        aten._grouped_mm: _grouped_product,
        aten._trilinear: _bilinear,
        aten._fft_c2c: lambda signal, dims, *_, **__: _fft(signal, dims),
        aten._fft_r2c: lambda signal, dims, *_, **__: _fft(signal, dims) / 2,
        aten._fft_c2r: lambda _spectrum, dims, *_, out_shape: _fft(out_shape, dims) / 2,
    }


def _vector_product(left: Shape, *_: Any, **__: Any) -> float:
    return FLOPS_PER_MULTIPLY_ADD * math.prod(left)


def _added_product(_total: Shape, left: Shape, right: Shape, **_: Any) -> float:
    return FLOPS_PER_MULTIPLY_ADD * math.prod(left) * right[-1]


def _grouped_product(left: Shape, right: Shape, *_: Any, **__: Any) -> float:
    """Each row of `left` meets one group's matrix."""
    return FLOPS_PER_MULTIPLY_ADD * math.prod(left) * right[-1]


def _bilinear(left: Shape, weight: Shape, *_: Any, **__: Any) -> float:
    return FLOPS_PER_MULTIPLY_ADD * left[0] * math.prod(weight)


def _fft(signal: Shape, dims: Sequence[int]) -> float:
    points = math.prod(signal[dim] for dim in dims)
    return COMPLEX_FFT_FLOPS * math.prod(signal) * math.log2(points)

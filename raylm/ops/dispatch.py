"""The one place that chooses between a fast path and the simpler code that it replaces.

Ops and models never look at the device type or ask whether they are being compiled. They call `use_fast_path` with a
name from `FAST_PATHS`. To add a fast path, add a row to that table and a test against its plain twin.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Sets of device types. "other" stands for every type but "cpu" and "cuda".
ALL = ("cpu", "cuda", "other")
CPU = ("cpu",)
CUDA = ("cuda",)
NOT_CUDA = ("cpu", "other")


class FastPath(NamedTuple):
    replaces: str  # What runs wherever the fast path is not used.
    devices: tuple[str, ...]  # The device types on which it is used.
    under_compile: bool  # Whether it is also used in code that torch.compile traces.


FAST_PATHS = {
    # The compiler fuses the plain forms of these three by itself, and it does not support the complex numbers that
    # `rotary` uses. PyTorch lacks a fused RMS norm only on the CPU.
    "rms_norm": FastPath("torch.nn.functional.rms_norm", CPU, under_compile=False),
    "rotary": FastPath("apply_rotary_plain", ALL, under_compile=False),
    "squared_relu": FastPath("squared_relu_plain", ALL, under_compile=False),
    # These use a better algorithm than their plain twins, which pays on every device.
    "head_loss": FastPath("head_loss_plain", ALL, under_compile=True),
    "mix_experts": FastPath("mix_experts_plain", ALL, under_compile=True),
    "orthogonalize": FastPath("orthogonalize_plain", ALL, under_compile=True),
    "spiking": FastPath("simulate_plain", ALL, under_compile=True),
    "wkv": FastPath("wkv_plain", ALL, under_compile=True),
    # These make tensors whose size depends on the data. On a GPU, the host would have to wait for the device.
    "drop_ignored_targets": FastPath("computing logits for ignored targets too", NOT_CUDA, under_compile=True),
    "project_distinct_tokens": FastPath("projecting every token's embedding in srcn", NOT_CUDA, under_compile=True),
    # On the CPU, NumPy's argmax is vectorised and PyTorch's is not.
    "numpy_argmax": FastPath("torch.max", CPU, under_compile=True),
    # A GPU multiplies faster in bfloat16, and Muon needs only a rough result.
    "orthogonalize_bfloat16": FastPath("iterating in float32", CUDA, under_compile=True),
}

# How many logits the chunked loss holds at a time. On a CPU they should fit in the cache, and on a GPU larger chunks
# mean fewer kernel launches.
CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**28, "other": 2**24}


def use_fast_path(name: str, tensor: Tensor) -> bool:
    """Say whether the fast path `name` should be used on this input.

    torch.compile traces this function without a graph break, because the answer is a constant for each graph.
    """
    path = FAST_PATHS[name]
    if torch.compiler.is_compiling() and not path.under_compile:
        return False
    return _device_type(tensor.device) in path.devices


def logits_per_chunk(device: torch.device) -> int:
    return CHUNK_LOGITS[_device_type(device)]


def compile_function(function: Callable[..., Any], *, dynamic: bool | None = None) -> Callable[..., Any]:
    """Compile a function. All of raylm's compilation goes through here; `dynamic` is `torch.compile`'s argument."""
    return torch.compile(function, dynamic=dynamic)


def _device_type(device: torch.device) -> str:
    return device.type if device.type in ("cpu", "cuda") else "other"

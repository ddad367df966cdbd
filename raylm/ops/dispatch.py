"""The one place that chooses between a fast path and its plain twin.

Ops and models call `use_fast_path` with a name from `FAST_PATHS`. If a size or a type must depend on the device, they
ask `device_type` and not the tensor, so that `simulating` can stand in for a GPU.

The test suite has run every CPU path. On any other device, a path must first pass a small trial against its twin, once
in each process and precision. If it fails or raises, the twin is used and the user gets a notice.

To add a fast path, write its trial (see `raylm.ops.trials`), add a row to `FAST_PATHS`, and add a test.
"""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raylm import terminal
from raylm.ops import matmul_dtype
from raylm.ops.trials import TrialSetup, Verdict, run_trial

CPU = ("cpu",)
CUDA = ("cuda",)
ANY = ("cpu", "cuda")

# The device types on which the test suite runs every fast path. On "meta", nothing is computed.
TESTED_DEVICES = ("cpu", "meta")

H100_GENERATION = 9


class FastPath(NamedTuple):
    devices: tuple[str, ...]  # The device types on which it is used.
    trial: str  # "module:function". It is text, because the ops import this module.
    requires: str | None = None  # An optional package, without which the twin is used.
    half_precision_only: bool = False


FAST_PATHS = {
    "compile": FastPath(ANY, "raylm.ops.compiling:trial"),
    "cuda_graph": FastPath(CUDA, "raylm.ops.cuda_graph:trial"),
    "grouped_experts": FastPath(CUDA, "raylm.ops.experts:grouped_trial", half_precision_only=True),
    "head_loss": FastPath(ANY, "raylm.ops.cross_entropy:trial"),
    "mix_experts": FastPath(ANY, "raylm.ops.experts:trial"),
    "onednn": FastPath(CPU, "raylm.ops.onednn:trial"),
    "orthogonalize": FastPath(ANY, "raylm.ops.orthogonalize:trial"),
    "rms_norm": FastPath(CPU, "raylm.ops.rms_norm:trial"),  # On a GPU, PyTorch has a fused kernel of its own.
    "rotary": FastPath(ANY, "raylm.ops.rotary:trial"),
    "rwkv7_step": FastPath(CPU, "raylm.models.rwkv7_step:trial"),
    "softmax_compiled": FastPath(CPU, "raylm.ops.softmax_gradient:compiled_trial"),
    "softmax_kernel": FastPath(
        CUDA, "raylm.ops.softmax_gradient:kernel_trial", requires="triton", half_precision_only=True
    ),
    "spiking": FastPath(ANY, "raylm.ops.spiking:trial"),
    "squared_relu": FastPath(ANY, "raylm.ops.squared_relu:trial"),
    "unpadded_values": FastPath(CUDA, "raylm.ops.value_padding:trial"),
    "wkv": FastPath(ANY, "raylm.ops.wkv:trial"),
    "wkv_fla": FastPath(CUDA, "raylm.ops.wkv:fla_trial", requires="fla", half_precision_only=True),
}


@dataclass
class _State:
    """What this process has found out, and what the context managers below have set."""

    verdicts: dict[tuple[str, str, torch.dtype], Verdict] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    notify: Callable[[str], None] = terminal.warn
    disabled: frozenset[str] = frozenset()
    simulated_device: str | None = None
    simulated_generation: int = H100_GENERATION


_state = _State()


def use_fast_path(name: str, tensor: Tensor) -> bool:
    """Say whether to use the fast path `name` on this input, under the current autocast setting.

    The answer is False in code that `torch.compile` traces, because the compiler fuses a plain twin by itself. An op
    whose fast path is a better algorithm is marked with `torch.compiler.disable`, or is chosen outside compiled code.
    """
    if torch.compiler.is_compiling():
        return False
    dtype = matmul_dtype(tensor) if tensor.is_floating_point() else torch.float32
    if name in _state.disabled or why_unavailable(name, device_type(tensor), dtype):
        return False

    needs_trial = tensor.device.type not in TESTED_DEVICES and _state.simulated_device is None
    if needs_trial and not _passes_trial(name, tensor.device, dtype):
        return False
    _state.used.add(name)
    return True


def device_type(where: Tensor | torch.device) -> str:
    """Return the type of device for which to choose. The "meta" device takes the CPU's paths."""
    device = where.device if isinstance(where, Tensor) else where
    if _state.simulated_device:
        return _state.simulated_device
    return "cpu" if device.type == "meta" else device.type


def is_simulating() -> bool:
    """Say whether the tensors are fake ones under `simulating`, on which a foreign kernel cannot run."""
    return _state.simulated_device is not None


def can_read_values(tensor: Tensor) -> bool:
    """Say whether control flow and shapes may depend on this tensor's values. A GPU would stall the host for them."""
    return tensor.is_cpu and _state.simulated_device is None


def gpu_generation(tensor: Tensor) -> int | None:
    """Return the major compute capability of the NVIDIA GPU that holds this tensor, or None on any other device."""
    if _state.simulated_device == "cuda":
        return _state.simulated_generation
    if not tensor.is_cuda or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(tensor.device)[0]


def why_unavailable(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    """Return the reason why a path is not even tried on this device and in this precision, if there is one."""
    path = FAST_PATHS[name]
    if device_type not in path.devices:
        return f"it is for {' and '.join(path.devices)} only"
    if path.half_precision_only and dtype not in (torch.bfloat16, torch.float16):
        return "it is for bf16 and fp16 only"
    # A simulation describes a machine that has the extras installed.
    if path.requires and _state.simulated_device is None and not _is_installed(path.requires):
        return f"{path.requires} is not installed"
    return None


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def try_path(name: str, setup: TrialSetup) -> Verdict:
    """Run a path's trial. From then on, this process uses the path only if it passed."""
    key = (name, setup.device.type, setup.dtype)
    # The trial calls the op, which asks `use_fast_path` again. This provisional verdict lets it through.
    _state.verdicts[key] = Verdict()
    used_before = set(_state.used)
    verdict = Verdict(failure="its trial was interrupted")
    try:
        verdict = run_trial(pkgutil.resolve_name(FAST_PATHS[name].trial), setup)
    finally:
        _state.verdicts[key] = verdict
        _state.used.intersection_update(used_before)
    return verdict


def _passes_trial(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    verdict = _state.verdicts.get((name, device.type, dtype))
    if verdict is None:
        verdict = try_path(name, TrialSetup(device, dtype))
        if verdict.failure:
            give_notice(name, verdict.failure)
    return verdict.failure is None


def give_notice(name: str, failure: str) -> None:
    """Tell the user that a path gives way to its twin."""
    _state.notify(
        f"The fast path {name} is not used on this device, because {failure}. "
        "Its slower plain twin runs instead. `raylm check` tests every path."
    )


def used_paths() -> list[str]:
    """Return the names of the fast paths that have been used since `watching` began."""
    return sorted(_state.used)


@contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    previous = {name: getattr(_state, name) for name in changes}
    vars(_state).update(changes)
    try:
        yield
    finally:
        vars(_state).update(previous)


@contextmanager
def watching(notify: Callable[[str], None]) -> Iterator[None]:
    """A block, such as one run, that has its own record of used paths and sends its notices to `notify`."""
    with _changed(used=set(), notify=notify):
        yield


@contextmanager
def twins_only(names: Iterable[str] = FAST_PATHS) -> Iterator[None]:
    """A block in which these fast paths, or all of them, give way to their twins."""
    with _changed(disabled=_state.disabled | set(names)):
        yield


@contextmanager
def simulating(device_type: str, gpu_generation: int = H100_GENERATION) -> Iterator[None]:
    """A block in which fake tensors take the paths of this device type, so that their work can be counted anywhere."""
    with _changed(simulated_device=device_type, simulated_generation=gpu_generation, used=set()):
        yield

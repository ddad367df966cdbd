"""What a device can do: its precisions and its peak speed."""

import time
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from raylm.errors import UserError

DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}
# The makers' dense 16-bit TFLOP/s, by the device's whole name: variants of one chip differ widely.
GPU_TFLOPS = {
    "NVIDIA H200": 989.0,
    "NVIDIA H100 80GB HBM3": 989.0,
    "NVIDIA H100 PCIe": 756.0,
    "NVIDIA A100-SXM4-40GB": 312.0,
    "NVIDIA A100-SXM4-80GB": 312.0,
    "NVIDIA A100-PCIE-40GB": 312.0,
    "NVIDIA A100 80GB PCIe": 312.0,
    "NVIDIA L40S": 362.0,
    "NVIDIA L4": 121.0,
    "Tesla T4": 65.0,
}


def local_device(wanted: str) -> torch.device:
    """The device for work in this process."""
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UserError("cluster.device=cuda, but torch finds no GPU on this machine. Use cluster.device=cpu.")
    return torch.device("cuda", 0) if wanted != "cpu" and torch.cuda.is_available() else torch.device("cpu")


def precision_on(device: torch.device, wanted: str) -> str:
    """The precision that is really used."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError(f"train.precision=bf16, but the {device_name(device)} lacks it. Use train.precision=fp16.")
    return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    is_mixed = precision in ("bf16", "fp16")
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device, precision: str) -> float:
    """From the table for a known GPU; otherwise the fastest of repeated large products, with this worker's threads."""
    if precision in ("bf16", "fp16") and device_name(device) in GPU_TFLOPS:
        return GPU_TFLOPS[device_name(device)] * 1e12
    return _measured_flops(device, precision, torch.get_num_threads())


@cache
def _measured_flops(device: torch.device, precision: str, threads: int) -> float:
    """`threads` only keys the cache: one process may train several runs, each with its own number."""
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.rand(size, size, generator=torch.Generator()).to(device, DTYPES[precision])
    result, times = torch.empty_like(matrix), list[float]()
    while len(times) < 2 or sum(times) < 0.3:  # Long enough to outlast a warm-up or a moment on a busy core.
        began = time.perf_counter()
        torch.mm(matrix, matrix, out=result)[0, 0].item()  # The read waits for a GPU.
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)

"""The device that a process trains on: choosing it, its precisions, torch's settings for it, and its peak speed."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from raylm.errors import UserError
from raylm.settings import gpus
from raylm.settings.config import Config
from raylm.training.distributed import ProcessGroup

DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}
MIXED_PRECISIONS = ("bf16", "fp16")

# The peak speed of a device that `raylm.settings.gpus` lacks is measured on square matrices that saturate it.
PROBE_MATRIX_SIZE = {"cuda": 8192, "cpu": 768}
PROBE_SECONDS = 0.3  # Long enough to outlast a warm-up or a moment on a busy core.

# Only torch's own GPU allocator raises OutOfMemoryError. The CPU allocator, the CUDA runtime, cuBLAS, cuDNN, cuSOLVER,
# NCCL and Triton raise errors that only their messages identify.
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED")


def local_device(requested: str) -> torch.device:
    """The device for work in this process. `requested` is "cpu", "cuda" or "auto"."""
    if requested != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", 0)
    if requested == "cuda":
        raise UserError("cluster.device=cuda, but torch finds no GPU on this machine. Use cluster.device=cpu.")
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def precision_on(device: torch.device, requested: str) -> str:
    """Resolve `train.precision` for a device."""
    is_gpu = device.type == "cuda"
    has_native_bf16 = is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if requested == "auto":
        return "bf16" if has_native_bf16 else "fp32"
    if requested == "bf16" and is_gpu and not has_native_bf16:
        raise UserError(f"train.precision=bf16, but the {device_name(device)} lacks it. Use train.precision=fp16.")
    return requested


def autocast(device: torch.device, precision: str, *, cache_weights: bool = True) -> AbstractContextManager[Any]:
    if precision in MIXED_PRECISIONS:
        return torch.autocast(device.type, DTYPES[precision], cache_enabled=cache_weights)
    return torch.autocast(device.type, enabled=False)


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to the device. From pinned memory, the copy to a GPU does not block the host."""
    if device.type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def default_generator(device: torch.device) -> torch.Generator:
    """The generator from which dropout draws on this device."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def torch_settings(device: torch.device, threads: int | None) -> Iterator[None]:
    """Set the thread count, and make float32 products exact, for the length of a block.

    These and the random state are global to the process, which may be the user's notebook, so all are restored.
    """
    previous_threads = torch.get_num_threads()
    is_gpu = device.type == "cuda"
    torch.set_num_threads(threads or previous_threads)
    try:
        with without_tf32(), torch.random.fork_rng([device] if is_gpu else []):
            yield
    finally:
        torch.set_num_threads(previous_threads)


@contextmanager
def without_tf32() -> Iterator[None]:
    """A block in which float32 products are exact. By default, cuDNN's convolutions and recurrent layers are not.

    The ops that leave autocast do so for float32's precision. Speed comes from bf16.

    Torch has older switches and, for each kind of operation, a newer one. Reading an older one raises an error if a
    newer one allows less precision than it does, or for cuDNN if they differ at all. So both are set and restored.
    """
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    previous = [operation.fp32_precision for operation in operations]
    cudnn_allowed_tf32 = backends.cudnn.conv.fp32_precision == "tf32"

    backends.cudnn.allow_tf32 = False
    for operation in operations:
        operation.fp32_precision = "ieee"
    previous_matmul_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allowed_tf32
        for operation, precision in zip(operations, previous, strict=True):
            operation.fp32_precision = precision


def peak_flops(device: torch.device, precision: str) -> float:
    """The device's peak FLOP/s, which is the denominator of MFU. On a CPU, it is the peak of this process's threads."""
    gpu = gpus.lookup(device_name(device))
    if gpu and precision in MIXED_PRECISIONS:
        return gpu.half_tflops * 1e12
    return _measure_peak_flops(device, precision, torch.get_num_threads())


def peak_flops_anew(device: torch.device, precision: str) -> float:
    """Like `peak_flops`, but without using an earlier measurement."""
    _measure_peak_flops.cache_clear()
    return peak_flops(device, precision)


@cache
def _measure_peak_flops(device: torch.device, precision: str, threads: int) -> float:
    """Time a large matrix multiplication repeatedly, and take the fastest.

    `threads` is only part of the cache key: one process may train several runs with different thread counts.
    """
    size = PROBE_MATRIX_SIZE[device.type]
    matrix = torch.rand(size, size, generator=torch.Generator()).to(device, DTYPES[precision])
    product = torch.empty_like(matrix)
    torch.mm(matrix, matrix, out=product)  # The first call may have to load its library from the disk.
    product[0, 0].item()
    times: list[float] = []
    while len(times) < 2 or sum(times) < PROBE_SECONDS:
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        product[0, 0].item()  # Reading an element waits until the GPU has finished.
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_out_of_memory(
    config: Config, process_group: ProcessGroup, depends_on_micro_batches: bool = False
) -> Iterator[None]:
    """A block in which running out of memory becomes a `UserError` that names the settings to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _out_of_memory_error(config, process_group, depends_on_micro_batches) from error
        raise


def _out_of_memory_error(config: Config, process_group: ProcessGroup, depends_on_micro_batches: bool) -> UserError:
    micro_batch_size = process_group.micro_batch_size(config.train.batch_size, config.train.micro_batch_size)
    if micro_batch_size > 1:
        effect = "but changes this model's result" if depends_on_micro_batches else "and the run"
        remedy = f"Lower train.micro_batch_size from {micro_batch_size}, which keeps the batch size {effect}"
    else:
        remedy = "Lower data.seq_len or the size of the model"
    device = device_name(process_group.device)
    remedies = [remedy]
    if not config.train.recompute:
        remedies.append("set train.recompute=true")
    if config.train.parallel == "ddp":
        remedies.append("shard the model over several workers with train.parallel=fsdp")
    else:
        remedies.append("give train.parallel=fsdp more workers")
    return UserError(f"The {device} ran out of memory. {'; or '.join(remedies)}. `raylm plan --gpu` says what fits.")

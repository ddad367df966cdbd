"""The checks themselves. They run in this process or on a Ray worker, and report a failure instead of raising it."""

import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from raylm.drivers.check.findings import Finding, Kind
from raylm.errors import RaylmError, UserError
from raylm.models.blueprint import Blueprint
from raylm.ops import dispatch
from raylm.ops.trials import TrialSetup, relative_error, synchronize
from raylm.settings.config import Config
from raylm.storage import Place
from raylm.terminal import duration, plural, short, size
from raylm.training import hardware, speed
from raylm.training.distributed import ProcessGroup

DRIVER_FILE = "driver"  # The driver writes this into each storage folder, and every node must be able to read it.
REPLY_FILE_KEY = "file"  # Under this key, a storage finding names the file that its node wrote for the driver to read.
PRODUCT_SIZE = 256
PRODUCT_TOLERANCE = 1e-5  # Float32 passes this, and TF32 does not.
ALL_REDUCE_BYTES = 25 * 2**20  # The size of DDP's gradient buckets.
ALL_REDUCE_REPEATS = 5
MAX_STEP_SECONDS = 60  # Six steps are run, so a recipe that is slower than this even at peak speed is not measured.

# The paths that compile. On a CPU they need a C++ compiler, which only matters to those who set train.compile=true.
COMPILING_PATHS = ("compile", "softmax_compiled")


class NamedRecipe(NamedTuple):
    name: str
    config: Config
    blueprint: Blueprint


@dataclass(frozen=True)
class Request:
    """What to check. It is pickled and sent to the nodes."""

    configs: list[Config]  # Their precisions and compilation decide how the fast paths are tried.
    recipes: list[NamedRecipe]  # The recipes to measure.
    folders: list[Place]  # Temporary folders, one in each storage location, that hold DRIVER_FILE.


def check_node(request: Request, device_type: str | None, threads: int | None) -> list[Finding]:
    """Check storage and, on a node that would train on a device of this type, that device and the fast paths."""
    findings = [attempt("storage", str(folder.parent), _check_storage, folder) for folder in request.folders]
    if device_type is None:
        return findings

    findings.append(attempt("device", device_type, _check_device, device_type))
    if findings[-1].status == "failed":
        return findings

    device = hardware.local_device(device_type)
    should_compile = device.type == "cuda" or any(config.train.compile is True for config in request.configs)
    precisions = set()
    for requested in sorted({config.train.precision for config in request.configs}):
        try:
            precisions.add(hardware.precision_on(device, requested))
        except UserError as error:
            findings.append(Finding("device", requested, "failed", str(error)))

    with hardware.torch_settings(device, threads):
        for precision in sorted(precisions):
            for name, path in dispatch.FAST_PATHS.items():
                if device.type in path.devices:
                    findings.append(_check_fast_path(name, device, precision, should_compile=should_compile))
    return findings


def check_group(request: Request, threads: int | None, process_group: ProcessGroup) -> list[Finding]:
    """Check the collectives, and measure each recipe. All ranks must call this together."""
    with hardware.torch_settings(process_group.device, threads):
        findings = [attempt("collectives", "all-reduce", _check_collectives, process_group)]
        if findings[0].status == "ok":
            findings += [attempt("recipe", it.name, _measure_recipe, it, process_group) for it in request.recipes]
    return findings


def attempt(kind: Kind, name: str, check: Callable[..., Finding], *arguments: object) -> Finding:
    """Return the check's finding. Any exception becomes a failed finding, so that the other checks still run."""
    try:
        return check(*arguments)
    except RaylmError as error:
        return Finding(kind, name, "failed", str(error))
    except Exception as error:
        return Finding(kind, name, "failed", f"{type(error).__name__}: {' '.join(str(error).split())}")


def _check_storage(folder: Place) -> Finding:
    if not (folder / DRIVER_FILE).exists():
        raise UserError(
            f"The node {socket.gethostname()} cannot see a file that the driver wrote there. "
            "Set RAYLM_STORAGE to an object store or to a folder that all nodes share."
        )
    reply = uuid.uuid4().hex
    (folder / reply).write((folder / DRIVER_FILE).read())
    return Finding("storage", str(folder.parent), "ok", "It can be read and written.", {REPLY_FILE_KEY: reply})


def _check_device(device_type: str) -> Finding:
    if device_type == "cuda" and not torch.cuda.is_available():
        cause = "finds no usable GPU; check the driver" if torch.version.cuda else "is a build without CUDA"
        raise UserError(f"torch {torch.__version__} {cause}.")
    device = hardware.local_device(device_type)
    matrix = torch.randn(PRODUCT_SIZE, PRODUCT_SIZE, generator=torch.Generator().manual_seed(0))
    with hardware.torch_settings(device, threads=None):
        product = matrix.to(device) @ matrix.to(device)
    error = relative_error(product.cpu(), matrix.double() @ matrix.double())
    if not error <= PRODUCT_TOLERANCE:
        raise UserError(f"A float32 matrix product has a relative error of {error:.2g}.")

    name = hardware.device_name(device)
    figures: dict[str, object] = {"device": name, "torch": str(torch.__version__)}
    detail = f"{name}, with torch {torch.__version__}"
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        figures["memory_bytes"] = memory
        detail += f" and {size(memory)}"
    return Finding("device", device.type, "ok", detail, figures)


def _check_fast_path(name: str, device: torch.device, precision: str, *, should_compile: bool) -> Finding:
    dtype = hardware.DTYPES[precision]
    figures: dict[str, object] = {"precision": precision}
    reason = dispatch.why_unavailable(name, device.type, dtype)
    if name in COMPILING_PATHS and not should_compile:
        reason = "train.compile is not true"
    if reason:
        return Finding("fast_path", name, "skipped", f"Not used in {precision}: {reason}.", figures)

    # A path may call another. If that one gives way to its twin, this trial has not tested what training should use.
    notices: list[str] = []
    with dispatch.watching(notify=notices.append):
        verdict = dispatch.try_path(name, TrialSetup(device, dtype, is_large=True))
    if verdict.failure:
        return Finding("fast_path", name, "failed", f"Not used in {precision}: {verdict.failure}.", figures)
    if notices:
        return Finding("fast_path", name, "failed", notices[0], figures)

    figures |= {"error": verdict.error, "tolerance": verdict.tolerance, "speedup": verdict.speedup}
    detail = f"{verdict.speedup:.1f}× its twin's speed, error {verdict.error:.0e} in {precision} ({verdict.shape})"
    return Finding("fast_path", name, "ok", detail, figures | {"shape": verdict.shape})


def _check_collectives(process_group: ProcessGroup) -> Finding:
    """Call torch's collectives directly, so that the backend is exercised even with one worker."""
    device = process_group.device
    world_size = process_group.world_size
    buffer = torch.empty(ALL_REDUCE_BYTES // torch.float32.itemsize, device=device)

    times = []
    is_right = True
    for _ in range(ALL_REDUCE_REPEATS):
        buffer.fill_(process_group.rank + 1)
        synchronize(device)
        start = time.perf_counter()
        dist.all_reduce(buffer)
        synchronize(device)
        times.append(time.perf_counter() - start)
        is_right &= bool((buffer == world_size * (world_size + 1) / 2).all())

    buffer.fill_(process_group.rank)
    dist.broadcast(buffer, src=world_size - 1)
    is_right &= bool((buffer == world_size - 1).all())

    wrong_ranks = int(process_group.all_reduce(torch.tensor(int(not is_right), device=device)))
    if wrong_ranks or not is_right:
        raise RaylmError("An all-reduce or a broadcast gave wrong values.")

    figures: dict[str, object] = {"backend": str(dist.get_backend()), "workers": world_size}
    detail = f"{figures['backend']} on {plural(world_size, 'worker')}"
    if world_size > 1:
        bytes_per_s = ALL_REDUCE_BYTES / min(times)
        figures["bytes_per_s"] = bytes_per_s
        detail += f", {size(bytes_per_s)} of gradients a second"
    return Finding("collectives", "all-reduce", "ok", detail, figures)


def _measure_recipe(recipe: NamedRecipe, process_group: ProcessGroup) -> Finding:
    name, config, blueprint = recipe
    limit = config.worker_limit()
    if process_group.world_size > limit.workers:
        raise UserError(
            f"It can use only {limit.workers} of {process_group.world_size} workers, because {limit.reason}."
        )
    seconds = process_group.broadcast_object(speed.shortest_step_seconds(config, blueprint, process_group))
    if seconds > MAX_STEP_SECONDS:
        raise UserError(f"One step would take at least {duration(seconds)} here. Lower train.batch_size to measure it.")

    notices: list[str] = []
    with dispatch.watching(notify=notices.append), hardware.explaining_out_of_memory(config, process_group):
        measured = speed.measure_speed(config, blueprint, process_group)
    detail = (
        f"{short(measured.tokens_per_s)} tokens/s, {measured.mfu:.0%} MFU, {size(measured.peak_memory_bytes)} "
        f"at most ({measured.precision}, {plural(measured.workers, 'worker')}, random ids)"
    )
    return Finding("recipe", name, "failed" if notices else "ok", ". ".join([detail, *notices]), asdict(measured))

"""Counts what a GPU would do, on fake tensors. The figures are exact and need no GPU, so the tests hold them too."""

from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raylm
from benchmarks.measure import Bench
from raylm.drivers.sizing import Sizing
from raylm.models.blueprint import Blueprint
from raylm.ops import dispatch
from raylm.ops.cross_entropy import head_loss
from raylm.settings import gpus, recipe
from raylm.settings.config import Config
from raylm.training import muon, simulation
from raylm.training.fsdp import FullySharded
from raylm.training.speed import random_sequences
from raylm.training.step import TrainStep
from raylm.vocabulary import Vocabulary

H100 = gpus.named("H100")
GPU_RECIPES = ["gpt-124m", "moe-128m-h100", "denoiser-full", "rwkv7-full", "srcn-full"]


def run(bench: Bench) -> None:
    print(f"gpt-124m, bytes that the loss moves for a micro-batch: {loss_bytes('gpt-124m') / 1e9:.1f} GB")
    with dispatch.twins_only(["head_loss"]):
        print(f"The same with the plain twin: {loss_bytes('gpt-124m') / 1e9:.1f} GB")
    print(f"gpt-1b on 8 workers, the busiest one's part of Muon: {busiest_muon_fraction('gpt-1b', 8):.1%}")
    for name in GPU_RECIPES:
        counts = step_counts(name)
        print(f"{name}: {counts.host_reads} host read in an update, {counts.peak_memory_bytes / 1e9:.1f} GB at most")
    with dispatch.twins_only(["wkv_fla"]):
        print(f"rwkv7-full without the kernel: {step_counts('rwkv7-full').peak_memory_bytes / 1e9:.1f} GB at most")
    planned = raylm.plan("gpt-7b", "cluster.workers=64", gpu="H100").peak_memory_bytes or 0
    print(f"gpt-7b on 64 fake ranks: {sharded_peak_bytes('gpt-7b', 64) / 1e9:.1f} GB, planned {planned / 1e9:.1f} GB")


def _load(name: str, *overrides: str) -> tuple[Config, Blueprint]:
    config = recipe.load(name, "cluster.workers=1", "train.precision=bf16", *overrides)
    assert config.data.vocab_size is not None
    vocabulary = Vocabulary(config.data.vocab_size, end_id=config.data.vocab_size - 1)
    return config, Blueprint(config.model, vocabulary, config.data.seq_len)


def step_counts(name: str, *overrides: str) -> simulation.StepCounts:
    config, blueprint = _load(name, *overrides)
    micro_batch_size = Sizing(config, blueprint, H100).micro_batch_size
    return simulation.count_step(
        config, blueprint, H100, micro_batch_size=micro_batch_size, sequences=config.train.batch_size
    )


class TrafficCounter(TorchDispatchMode):
    """Adds up the bytes of every kernel's inputs and outputs, as if none of them stayed in a cache."""

    bytes_moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.raylm.softmax_gradient_.default:
            self.bytes_moved += 3 * args[0].nbytes  # The kernel reads the logits twice, and overwrites them.
        elif func.namespace == "aten" and not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
            self.bytes_moved += sum(tensor.nbytes for tensor in tensors)
        return result


def loss_bytes(name: str) -> int:
    """Count a `gpt` recipe's output product, loss and their backward pass."""
    config, blueprint = _load(name)
    shape = (config.train.micro_batch_size or config.train.batch_size, config.data.seq_len)
    with simulation.simulating(H100), FakeTensorMode():
        model: Any = blueprint.build()
        features = torch.empty(*shape, model.settings.width, requires_grad=True)
        targets = torch.zeros(shape, dtype=torch.int64)
        with TrafficCounter() as counter:
            with torch.autocast("cpu", torch.bfloat16):
                objective, _ = head_loss(features, model.output_matrix, targets, cap=model.settings.logit_cap)
            objective.backward()
    return counter.bytes_moved


def busiest_muon_fraction(name: str, workers: int) -> float:
    """Return the fraction of Muon's FLOPs that falls to the worker who has the most."""
    matrices = _load(name)[1].build(device="meta").hidden_matrices()
    for matrix in matrices:
        matrix.grad = torch.empty_like(matrix)
    stacks = list(muon.stacks_of({"params": matrices}))

    flops_by_rank = [0] * workers
    for stack_by_owner in muon.assign_owners(stacks, workers):
        for owner, stack in stack_by_owner.items():
            flops_by_rank[owner] += stack.flops
    return max(flops_by_rank) / sum(flops_by_rank)


def sharded_peak_bytes(name: str, workers: int) -> int:
    """Run two real FSDP steps as rank 0 of a fake process group, whose collectives send nothing."""
    config, blueprint = _load(name, f"cluster.workers={workers}", "train.compile=false")
    shards = Sizing(config, blueprint, H100).shards
    # A third micro-batch would need no more memory than the second.
    config = recipe.load(config, {"train.batch_size": 2 * workers * (config.train.micro_batch_size or 1)})

    dist.init_process_group("fake", rank=0, world_size=workers, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (workers // shards, shards), mesh_dim_names=("replicate", "shard"))
        group = simulation.SimulatedGroup(world_size=workers)
        fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
            """FSDP frees and allocates its gathered weights in this way, which is no operation on a tensor."""
            resize(storage, size)
            group.memory.count(storage)

        with simulation.simulating(H100), patch.object(torch.UntypedStorage, "resize_", counted_resize):
            with fake_tensors, group.memory:
                train_step = TrainStep(FullySharded(blueprint.build(), config, group, mesh))
            updates = train_step.load(random_sequences(config, blueprint), step=0)
            with fake_tensors, group.memory:
                group.memory.peak = group.memory.current
                for step in range(2):
                    train_step.step(updates, step, lr_scale=1.0)
        return group.memory.peak
    finally:
        dist.destroy_process_group()

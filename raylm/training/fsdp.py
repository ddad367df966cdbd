"""`train.parallel=fsdp`: weights, gradients and optimizer state are sharded over the ranks with torch's FSDP2.

A block's weights are gathered just before it runs, and freed after it. Those outside the blocks, such as the embedding
and the output matrix, stay gathered for a whole pass. Weights travel in float32 and autocast does the rest, so the
result is the same as DDP's but for rounding.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Self, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch, Family, Outcome, State
from raylm.ops.dispatch import is_simulating
from raylm.settings.config import Config, seconds_in
from raylm.training import sharding_plan
from raylm.training.distributed import ProcessGroup
from raylm.training.file_backed import FileBackedTensors
from raylm.training.parallelize import Caller, Parallel

T = TypeVar("T")


class FullySharded(Parallel):
    needs_lockstep = True

    def __init__(self, model: Family, config: Config, process_group: ProcessGroup, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        super().__init__(model, config, process_group)

    @classmethod
    def build(cls, blueprint: Blueprint, config: Config, process_group: ProcessGroup, *, for_loading: bool) -> Self:
        """Rank 0 draws the same initial weights as DDP would, but into temporary files and not into memory."""
        with FileBackedTensors():
            model = blueprint.build(config.train.seed, for_loading=for_loading or not process_group.is_rank_zero)
        sharding_plan.check_shardable(model)
        mesh = make_mesh(model.parameter_count(), process_group)
        for group in mesh.get_all_groups():
            # A mesh takes no timeout, and its groups would give up after NCCL's default of ten minutes.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds_in(config.cluster.timeout)), group)
        return cls(model, config, process_group, mesh)

    def _place(self) -> None:
        """Give every rank rank 0's weights and shard them, one block at a time."""
        self.root: Any = Caller(self.model)
        placed: set[nn.Module] = set()
        for unit in [*sharding_plan.blocks_of(self.model), self.root]:
            for module in unit.modules():
                if module not in placed and not is_simulating():
                    placed.add(module)
                    self._place_module(module)
            fully_shard(unit, mesh=self.mesh)

    def _place_module(self, module: nn.Module) -> None:
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(tensor.data, src=0)

    def begin_step(self, step: int) -> None:
        self.model.begin_step(step)

    def objective(self, batch: Batch, state: State) -> Outcome:
        with _explaining_hidden_blocks():
            return self.root(self.model.objective, batch, state)

    def gradient_sync(self, *, enabled: bool) -> AbstractContextManager[None]:
        """Gradients are always reduced within a node, or they would stay whole. Across nodes, that can wait."""
        if self.mesh.ndim > 1:
            self.root.set_requires_all_reduce(enabled)
        return nullcontext()

    def total_norm(self, local_norm: Tensor) -> Tensor:
        squared = local_norm.square()
        dist.all_reduce(squared, group=self.mesh.get_group("shard"))
        return squared.sqrt()

    def infer(self, function: Callable[[], T]) -> T:
        with torch.no_grad(), _explaining_hidden_blocks():
            result = self.root(function)
        self.root.reshard()  # FSDP keeps the root gathered for a backward pass, which does not come.
        return result


def make_mesh(parameters: int, process_group: ProcessGroup) -> DeviceMesh:
    """Shard within each node and replicate across nodes if the model allows, since a node's links are faster."""
    device = process_group.device
    is_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if is_gpu else psutil.virtual_memory().total
    nodes, memories = zip(*process_group.all_gather_object((process_group.node, memory)), strict=True)

    ranks_per_node = nodes.count(nodes[0])
    has_equal_nodes = set(Counter(nodes).values()) == {ranks_per_node}
    is_ordered_by_node = all(node == nodes[rank - rank % ranks_per_node] for rank, node in enumerate(nodes))
    world_size = shards = process_group.world_size
    if has_equal_nodes and is_ordered_by_node:
        memory_per_rank = min(memories) if is_gpu else min(memories) // ranks_per_node
        shards = sharding_plan.shard_count(parameters, world_size, ranks_per_node, memory_per_rank)

    if shards == world_size:
        return init_device_mesh(device.type, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(device.type, (world_size // shards, shards), mesh_dim_names=("replicate", "shard"))


@contextmanager
def _explaining_hidden_blocks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise UserError(
            "train.parallel=fsdp gathers a block's weights when the block is called, but this model uses one of them "
            "elsewhere. Call each entry of its nn.ModuleList as block(...), or use train.parallel=ddp."
        ) from error

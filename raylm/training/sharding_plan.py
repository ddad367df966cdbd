"""How FSDP divides a model: into which blocks, and over how many ranks. `raylm plan` follows the same rules."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from raylm.errors import UserError

STATE_BYTES_PER_PARAMETER = 16  # A weight, its gradient and AdamW's two moments, in float32.
MAX_STATE_FRACTION = 0.3  # Of a device's memory. Activations and gathered weights need the rest.


def shard_count(parameters: int, world_size: int, ranks_per_node: int, memory_per_rank: float) -> int:
    """Return over how many ranks one copy of the model is sharded: those of a node if it fits there, or else all."""
    fits_a_node = STATE_BYTES_PER_PARAMETER * parameters / ranks_per_node <= MAX_STATE_FRACTION * memory_per_rank
    return ranks_per_node if fits_a_node and ranks_per_node > 1 and world_size % ranks_per_node == 0 else world_size


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules that are gathered one at a time: the entries of the outermost lists of modules.

    A block that shares a weight with the rest of the model is left out, and so stays gathered for a whole pass.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = []
    for block in _list_entries(model):
        own_uses = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        if own_uses and all(uses[parameter] == count for parameter, count in own_uses.items()):
            blocks.append(block)
    return blocks


def _list_entries(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        # A lone layer, such as a table or an output matrix, is often used through its weight and not called.
        is_composite = next(child.children(), None) is not None
        if isinstance(module, nn.ModuleList | nn.Sequential) and is_callable and is_composite:
            yield child
        else:
            yield from _list_entries(child)


def check_shardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise UserError(
                f"train.parallel=fsdp shards each parameter by its rows, and {name} is a scalar. "
                "Give it the shape [1], or use train.parallel=ddp."
            )

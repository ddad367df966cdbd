"""Translating `rwkv7` weights to and from the official checkpoint layout, which the rwkv package loads.

The names are the same on both sides, except that the official model keeps the input norm in its first block.
"""

from torch import Tensor

from raylm.errors import UserError
from raylm.models.rwkv7 import RWKV7
from raylm.settings.families import RWKV7Settings

_OUR_INPUT_NORM = "ln_in."
_THEIR_INPUT_NORM = "blocks.0.ln0."

# These mix the first block's values into a later block's. Official checkpoints may also hold them for the first.
_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")

# For each setting, the second factor of its low-rank projection, of shape [rank, width].
_LOW_RANK_FACTORS = {"decay_rank": "w2", "rate_rank": "a2", "value_rank": "v2", "gate_rank": "g2"}


def from_rwkv7(model: RWKV7) -> dict[str, Tensor]:
    weights = model.state_dict()
    return {name.replace(_OUR_INPUT_NORM, _THEIR_INPUT_NORM): tensor.float() for name, tensor in weights.items()}


def to_rwkv7(weights: dict[str, Tensor]) -> tuple[RWKV7Settings, dict[str, Tensor]]:
    """An official checkpoint's settings and weights. It has no config, so the sizes are read from the shapes."""
    ours = {
        name.replace(_THEIR_INPUT_NORM, _OUR_INPUT_NORM): tensor.float()
        for name, tensor in weights.items()
        if name not in _UNUSED
    }
    layers = len([name for name in ours if name.endswith(".att.r_k")])
    if not layers:
        raise UserError("the names of its weights are not those of RWKV-7")
    last_block = f"blocks.{layers - 1}.att"
    sizes = {
        "width": ours["emb.weight"].shape[1],
        "layers": layers,
        "head_size": ours[f"{last_block}.r_k"].shape[1],
    }
    for setting, factor in _LOW_RANK_FACTORS.items():
        name = f"{last_block}.{factor}"
        if name in ours:  # A model of one block has no v2.
            sizes[setting] = len(ours[name])
    return RWKV7Settings.checked(sizes), ours

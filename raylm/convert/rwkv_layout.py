"""The official RWKV-7 checkpoint layout, in both directions."""

from torch import Tensor

from raylm.models.rwkv7 import RWKV7
from raylm.settings.families import RWKV7Settings

_UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")


def from_rwkv7(model: RWKV7) -> dict[str, Tensor]:
    return {name.replace("ln_in.", "blocks.0.ln0."): tensor.float() for name, tensor in model.state_dict().items()}


def to_rwkv7(weights: dict[str, Tensor]) -> tuple[RWKV7Settings, dict[str, Tensor]]:
    """The sizes are read from the shapes."""
    ours = {name.replace("blocks.0.ln0.", "ln_in."): it.float() for name, it in weights.items() if name not in _UNUSED}
    layers = sum(name.endswith(".att.r_k") for name in ours)
    last = f"blocks.{layers - 1}.att"
    letters = {"decay_rank": "w", "rate_rank": "a", "value_rank": "v", "gate_rank": "g"}
    ranks = {key: len(ours[f"{last}.{letter}2"]) for key, letter in letters.items() if f"{last}.{letter}2" in ours}
    sizes = {"width": ours["emb.weight"].shape[1], "layers": layers, "head_size": ours[f"{last}.r_k"].shape[1]}
    return RWKV7Settings.checked(sizes | ranks), ours
